"""Before a kernel's first use on a device, its result on random inputs is compared with the reference's."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from quant_methods.kernels import reference
from quant_methods.kernels.triton.resident import is_capturing
from quant_methods.weights.layout import Layout

# Relative L2 errors. The reference's own float32 products may be rounded to TF32.
TOLERANCES = {torch.float32: 3e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}

_passed: dict[Hashable, bool] = {}
may_fall_back = True


class KernelError(RuntimeError):
    """A GPU kernel failed its check where the reference cannot run in its place."""


class KernelWarning(RuntimeWarning):
    """A GPU kernel failed its check, and the reference runs in its place."""


def checked(
    kernel: Callable[..., Tensor],
    device: torch.device,
    layout: Layout,
    variant: Hashable,
    sample: Callable[[], tuple[Any, ...]],
) -> Callable[..., Tensor]:
    """The kernel, or the reference's function of that name if they disagree on the arguments that `sample` makes."""
    key, oracle = (kernel, device, layout.key, variant), getattr(reference, kernel.__name__)
    if key not in _passed:
        if is_capturing(device):
            return kernel  # nothing runs during a capture, so there is no result to compare
        with torch.no_grad():
            fault = _fault(kernel, oracle, sample())
        if fault:
            name = f"the Triton kernel `{kernel.__name__}` for {layout.key}"
            if not may_fall_back:
                raise KernelError(f"qx: {name} {fault} on {device}. Please report it, with `qx doctor --gpu`'s output")
            warnings.warn(f"qx: {name} {fault} on {device}; using the slow reference", KernelWarning, stacklevel=2)
        _passed[key] = not fault
    return kernel if _passed[key] else oracle


def random_rows(count: int, like: Tensor) -> Tensor:
    """Leaves the state of torch's own generators alone."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, like.shape[-1], generator=generator, device="cpu", dtype=torch.float32).to(like)


def _fault(kernel: Callable[..., Tensor], oracle: Callable[..., Tensor], arguments: tuple[Any, ...]) -> str | None:
    wanted = oracle(*arguments)
    try:
        actual = kernel(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"could not run ({type(error).__name__}: {error})"
    # A server may warm up on random bytes, whose values need not be finite.
    finite = wanted.isfinite()
    size, distance = (values.where(finite, 0).double().norm().item() for values in (wanted, actual - wanted))
    if distance <= TOLERANCES.get(wanted.dtype, TOLERANCES[torch.float32]) * size:
        return None
    return f"is off by {distance:.3g} in {wanted.dtype} values of norm {size:.3g}"
