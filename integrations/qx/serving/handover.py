"""Deciding, layer by layer, whether the engine's kernels or qx's run it."""

from __future__ import annotations

import logging
import os
import textwrap
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.kernels import ops
from quant_methods.kernels.backends import forbid_reference
from quant_methods.weights.canonical import FP8_BLOCK, Canonical, Form, UnfitError, canonical, form_of, has_form
from quant_methods.weights.merging import merged_parts
from quant_methods.weights.packed import PackedWeight
from qx.serving import comparing
from qx.serving.activations import asks_for_quantized, input_divisor
from qx.serving.executors import Engine, ExpertsExecutor, LinearExecutor, NoKernelError, Request

SETTINGS = {"QX_KERNELS": ("auto", "engine", "qx"), "QX_ACTIVATIONS": ("model", "checkpoint")}  # the default first
SCALE_ERROR = 2.0**-8  # at most, in norm, from rounding to the activations' dtype
Modules = Sequence[str | None]  # of the checkpoint, that a weight was made from
Executor = TypeVar("Executor")


def setting(name: str) -> str:
    value = os.environ.get(name) or SETTINGS[name][0]
    if value not in SETTINGS[name]:
        raise ValueError(f"{name} must be one of {', '.join(SETTINGS[name])}, not {value!r}")
    return value


class Handover:
    """The ranks of a tensor-parallel group must offer it the same layers in the same order."""

    def __init__(
        self, engine: Engine, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, logger: logging.Logger
    ) -> None:
        self.engine, self.checkpoint, self.dtype, self.device, self.logger = engine, checkpoint, dtype, device, logger
        kernels = setting("QX_KERNELS")
        self.is_on = kernels == "engine" or (kernels == "auto" and device.type == "cuda" and dtype.itemsize == 2)
        self.may_quantize = setting("QX_ACTIVATIONS") == "checkpoint"
        if self.may_quantize and (ops.ALWAYS_EXACT or not self.is_on):
            raise ValueError(
                "QX_ACTIVATIONS=checkpoint needs the engine's kernels: a GPU, a 16-bit dtype, "
                "and neither QX_KERNELS=qx nor QX_EXACT"
            )
        if device.type == "cuda":
            forbid_reference()
        self.kernels: list[str] = []  # of each packed layer
        self.nbytes = 0  # that the engine's kernels hold
        self._passed: dict[Hashable, bool] = {}
        self._said: set[str] = set()

    def linear(self, weight: PackedWeight | None, modules: Modules) -> nn.ModuleList | None:
        """An executor for each part, or None if the layer stays with qx. A dense layer has no `weight`."""
        executors: Any = self._agreed(partial(self._linear, weight, modules))
        if executors is not None:
            self._count([executor.scheme for executor in executors], executors[0].request, executors)
        return executors

    def experts(
        self,
        layer: Any,
        weights: tuple[Sequence[PackedWeight], Sequence[PackedWeight]],
        modules: tuple[Sequence[Modules], Sequence[Modules]],
        oracle: Callable[..., Tensor],
    ) -> ExpertsExecutor | None:
        """`weights` and `modules` are each expert's gate and up, and each expert's down. `oracle` is the reference."""
        executor = self._agreed(partial(self._experts, layer, weights, modules, oracle))
        if executor is not None:
            self._count([executor.scheme], executor.request, executor)
        return executor

    def keep(self, key: Hashable, run: Callable[[], object]) -> None:
        """Note a layer that stays with qx. On a GPU, `run` makes the first of each kind check its kernels now."""
        self.kernels.append(ops.backend_name(self.device))
        if self.device.type != "cpu" and key not in self._passed:
            run()
            self._passed[key] = True

    def summary(self) -> str:
        return ", ".join(f"{count} on {name}" for name, count in Counter(self.kernels).most_common())

    def _agreed(self, attempt: Callable[[bool], Executor | None]) -> Executor | None:
        """The best that all ranks can do. Were they to differ, so would their compiled graphs and collectives."""
        if not self.is_on:
            return None
        for quantizing in (True, False) if self.may_quantize else (False,):
            executor = attempt(quantizing)
            votes = torch.tensor([executor is not None], dtype=torch.int32, device="cpu")
            torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN, self.engine.ranks())
            if votes.item():
                return executor
        return None

    def _linear(self, weight: PackedWeight | None, modules: Modules, quantizing: bool) -> nn.ModuleList | None:
        if weight is None:
            return None
        executors = nn.ModuleList()
        for piece in weight.parts:
            request = self._request(form_of(piece.part), quantizing)
            if request is None:
                return None
            needs_scale = quantizing and request.form.kind == "nvfp4"
            scale = input_divisor(self.checkpoint, modules) if needs_scale else None
            if needs_scale and scale is None:
                return None
            make = partial(self._make_linear, piece, request, scale)
            executor = self._checked(
                (piece.layout.key, request), request, make, partial(comparing.linear, piece, scale)
            )
            if executor is None:
                return None
            executors.append(executor)
        return executors

    def _make_linear(self, weight: PackedWeight, request: Request, scale: Tensor | None) -> LinearExecutor:
        with _choosing(), self.device:
            scheme = self.engine.linear_scheme(request)
            executor = LinearExecutor(scheme, request, weight.layout.out_features, weight.layout.in_features)
        executor.load(self._values(weight, request), scale)
        return executor

    def _experts(self, layer: Any, weights: Any, modules: Any, oracle: Callable[..., Tensor], quantizing: bool) -> Any:
        gate_up, down = weights
        request = self._request(form_of(gate_up[0].layout.parts[0]), quantizing)
        parts = {part for weight in (*gate_up, *down) for part in weight.layout.parts}
        if request is None or not all(has_form(part, request.form) for part in parts):
            return None
        scales = None
        if quantizing and request.form.kind == "nvfp4":
            found: Any = [[input_divisor(self.checkpoint, names) for names in stack] for stack in modules]
            if any(divisor is None for stack in found for divisor in stack):
                return None
            scales = torch.stack(found[0]), torch.stack(found[1])
        make = partial(self._make_experts, layer, weights, request, scales)
        compare = partial(comparing.experts, down, oracle, scales and scales[0])
        return self._checked((gate_up[0].layout.key, down[0].layout.key, request), request, make, compare)

    def _make_experts(self, layer: Any, weights: Any, request: Request, scales: Any) -> ExpertsExecutor:
        _, hidden, width = layer.w2_weight.shape
        if weights[1][0].layout.in_features != width:
            raise UnfitError("the engine has padded these experts")
        if request.form == Form("fp8", 8, FP8_BLOCK) and (hidden % FP8_BLOCK or width % FP8_BLOCK):
            raise UnfitError("an expert ends inside a block")
        with _choosing(), self.device:
            executor = self.engine.experts(request, layer)
        stacks = []
        for each in weights:
            stack, *others = merged_parts(*each)
            if others:
                raise UnfitError("the experts differ in act-order or in their layouts")
            stacks.append(self._values(stack, request))
        executor.load(stacks[0], stacks[1], scales)
        return executor

    def _request(self, form: Form | None, quantizing: bool) -> Request | None:
        if form is None or (quantizing and not asks_for_quantized(self.checkpoint.quantization, form)):
            return None
        return Request(form, self.dtype, quantizing)

    def _values(self, weight: PackedWeight, request: Request) -> Canonical:
        """Only a layout's first layer is compared, so what depends on a layer's own values is checked here."""
        values = canonical(weight, request.form)
        scales = values.scales.float()
        if request.form.kind == "nvfp4" and (scales < 0).any():
            raise UnfitError("a scale is negative")
        error = scales.to(self.dtype).float() - scales
        if not request.quantizes_activations and not error.double().norm() <= SCALE_ERROR * scales.double().norm():
            raise UnfitError(f"its scales are beyond the range of {self.dtype}")
        if values.row_scales is not None and not (1 / values.row_scales).isfinite().all():
            raise UnfitError("a global scale is zero")
        # Marlin flushes the smallest of NVFP4's scales to zero.
        if ops.ALWAYS_EXACT and (error.any() or request.form.kind == "nvfp4"):
            raise UnfitError("the engine would round its scales, and QX_EXACT is set")
        return values

    def _checked(
        self, key: Hashable, request: Request, make: Callable[[], Executor], compare: Callable[[Executor], None]
    ) -> Executor | None:
        if self._passed.get(key) is False:
            return None
        what = f"{request.form}{' on quantized activations' if request.quantizes_activations else ''}"
        try:
            executor = make()
            if key not in self._passed:
                compare(executor)
        except torch.OutOfMemoryError:
            raise
        except UnfitError as error:
            self._say(logging.INFO, f"{what} is not handed to the engine: {error}")
            return None
        except NoKernelError as error:
            self._say(logging.INFO, f"the engine has no kernel for {what}: {error}")
        except Exception as error:
            cause = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
            self._say(logging.WARNING, f"the engine's kernel for {what} failed its check and is not used: {cause}")
        else:
            self._passed[key] = True
            return executor
        self._passed[key] = False
        return None

    def _count(self, schemes: list[Any], request: Request, holder: nn.Module) -> None:
        name = " and ".join(sorted({self.engine.kernel_name(scheme) for scheme in schemes}))
        self.kernels.append(f"{name} with quantized activations" if request.quantizes_activations else name)
        storages = [parameter.untyped_storage() for parameter in holder.parameters()]
        self.nbytes += sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.logger.log(level, "qx: %s", message)


@contextmanager
def _choosing() -> Iterator[None]:
    """The engines refuse a form by these exceptions. Any other, such as a name that has moved, deserves a warning."""
    try:
        yield
    except (ValueError, NotImplementedError, AssertionError) as error:
        raise NoKernelError(" ".join(str(error).split())) from error
