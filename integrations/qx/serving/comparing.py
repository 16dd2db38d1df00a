"""Comparing an executor with the reference on random inputs, before it is trusted with a layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quant_methods.kernels import reference
from quant_methods.weights.packed import PackedWeight
from qx.serving.executors import ExpertsExecutor, LinearExecutor, Request

ROW_COUNTS = (1, 17, 200)  # kernels change with the size of the batch
# Relative L2 errors. The reference's own float32 products may be rounded to TF32.
TOLERANCES = {torch.float32: 3e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}
# By the bits of quantized activations. Rounding alone costs a product 0.03 and 0.1, and experts twice that.
QUANTIZED_TOLERANCES = {8: 0.1, 4: 0.3}
NVFP4_RANGE = 448 * 6  # the largest input, times its global scale


class MismatchError(RuntimeError):
    """A kernel's result is not the reference's."""


def random_inputs(width: int, dtype: torch.dtype, device: torch.device, divisor: Tensor | None = None) -> Tensor:
    """Rows for all of ROW_COUNTS. With NVFP4's `divisor`, they lie well within the range that it was calibrated on."""
    x = torch.randn(sum(ROW_COUNTS), width, generator=_generator(), device="cpu", dtype=torch.float32)
    return (x if divisor is None else x * NVFP4_RANGE / 32 / divisor.max().cpu()).to(device, dtype)


def random_routing(experts: int, top_k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    shape = sum(ROW_COUNTS), max(experts, top_k)
    weights, ids = torch.rand(shape, generator=_generator(), device="cpu", dtype=torch.float32).topk(top_k)
    return (ids % experts).to(device, torch.int32), (weights / weights.sum(1, keepdim=True)).to(device)


def linear(weight: PackedWeight, divisor: Tensor | None, executor: LinearExecutor) -> None:
    x = random_inputs(weight.layout.in_features, executor.request.dtype, weight.data.device, divisor)
    _compare(executor, [x], reference.linear(x.float(), weight.data, weight.layout), executor.request)


def experts(
    down: Sequence[PackedWeight],
    oracle: Callable[..., Tensor],
    divisor: Tensor | None,
    executor: ExpertsExecutor,
) -> None:
    device = down[0].data.device
    x = random_inputs(down[0].layout.out_features, executor.request.dtype, device, divisor)
    ids, weights = random_routing(len(down), executor.top_k, device)
    wanted = oracle(x.float(), ids, weights)
    _compare(executor, [x, executor.engine_ids(ids), weights], wanted, executor.request)


def _compare(run: Callable[..., Tensor], inputs: list[Tensor], wanted: Tensor, request: Request) -> None:
    limit = QUANTIZED_TOLERANCES[request.form.bits] if request.quantizes_activations else TOLERANCES[request.dtype]
    for expected, *arguments in zip(*(each.split(ROW_COUNTS) for each in (wanted, *inputs)), strict=True):
        with torch.no_grad():
            actual = run(*(argument.clone() for argument in arguments))
        if (actual.dtype, actual.shape) != (request.dtype, expected.shape):
            raise MismatchError(f"it gave {actual.dtype} {list(actual.shape)} for {list(expected.shape)}")
        distance, size = ((actual - expected).double().norm().item(), expected.double().norm().item())
        if not distance <= limit * size:
            raise MismatchError(f"it is off by {distance:.3g} in a norm of {size:.3g}, on {len(expected)} rows")


def _generator() -> torch.Generator:
    """The state of torch's own generators is left alone."""
    return torch.Generator().manual_seed(0)
