"""What all shortcuts share: how they stand in for `forward`, when they apply, and how a trial's result is kept."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _disable_current_modes

from quant_methods.kernels.cpu import layers
from quant_methods.kernels.cpu.watch import Watch
from quant_methods.kernels.ops import is_direct
from qx.transformers.stock_code import is_stock, namespaces_of

HALVES = (torch.bfloat16, torch.float16)
SETTING_TYPES = (bool, int, float, str, type(None))
Verdicts = dict[tuple[Any, ...], tuple[Watch, Any]]


class Shortcut:
    """A module's own `forward`. It does not keep the module alive, as a bound method would until a collection."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.__name__ = "forward"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(),)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(type(self.module()).forward, self.module()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        vars(self.module()).setdefault("forward", self)


def tried(trial: Callable[[Any], Any], module: Any, verdicts: Verdicts) -> Any:
    """What the trial found for a module of this class and these settings. None if the class's code is patched."""
    kind: Any = type(module)
    attributes = vars(module)
    settings = [value for value in attributes.values() if type(value) in SETTING_TYPES]
    key = kind, *settings, *attributes["_modules"], id(attributes.get("config"))
    known = verdicts.get(key)
    if known is None or not known[0].is_unchanged():
        config = [vars(attributes["config"])] if "config" in attributes else []
        watch = Watch([*namespaces_of(kind), *config])
        known = verdicts[key] = watch, _run_trial(trial, module) if is_stock(kind) else None
    return known[1]


def _run_trial(trial: Callable[[Any], Any], module: nn.Module) -> Any:
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        try:
            return trial(module)
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):  # it takes other arguments or shapes
            return None


def sampler() -> Callable[..., Tensor]:
    """Gaussian tensors of given shapes, without touching torch's own generator."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def agree(found: Any, wanted: Any, tolerance: float) -> bool:
    """Whether tensors, or tuples of them, have the same shapes and dtypes, and rows within a relative distance."""
    if isinstance(wanted, tuple):
        pairs = zip(found, wanted, strict=True)
        return isinstance(found, tuple) and all(agree(ours, theirs, tolerance) for ours, theirs in pairs)
    if found is None or wanted is None:
        return found is wanted
    if found.shape != wanted.shape or found.dtype is not wanted.dtype:
        return False
    error = (found.float() - wanted.float()).norm(dim=-1)
    return bool((error <= tolerance * wanted.float().norm(dim=-1)).all())


def is_inference(x: Any) -> bool:
    """Whether it is 16-bit inference on a CPU, eager or compiled."""
    plain = type(x) is Tensor or (is_compiling() and isinstance(x, Tensor))
    return plain and x.is_cpu and x.dtype in HALVES and not (is_grad_enabled() or is_autocast_enabled("cpu"))


def kernels_for(x: Tensor) -> Any:
    """The kernels themselves, or their operators if torch is compiling or recording."""
    return layers if is_direct(x) else torch.ops.qx
