"""The transforms around a matrix (see `Part`) and their transposes, in as few launches as they fit.

A source is [splits, rows, width], and its splits are added up. A target is [rows, width].
"""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple

import torch
import triton
from torch import Tensor

from quant_methods.kernels.triton.device import transforms as kernels
from quant_methods.kernels.triton.operands import Operand
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import ceil_div

BLOCK = 512  # columns of a program


class Step(NamedTuple):
    """Scale and then apply a Hadamard, or else permute. Backward, it is the transpose of that."""

    offset: int = 0  # of the scales or the order
    scale_dtype: str | None = None
    hadamard: int = 0
    permuted: bool = False


def changes_input(part: Part) -> bool:
    return part.transforms_input or part.permuted or part.in_features != part.matrix.columns


def changes_output(part: Part) -> bool:
    """Output scales alone do not: they are decoded with the matrix."""
    return bool(part.output_hadamard) or part.out_features != part.matrix.rows


def transform_input(operand: Operand, x: Tensor) -> Tensor:
    """[rows, in_features] to [rows or slots, the matrix's columns]."""
    count = len(operand.routing.ids) if operand.routing else len(x)
    target = x.new_empty(count, operand.part.matrix.columns)
    _run_stages(operand, x[None], target, True)
    return target


def transpose_input(operand: Operand, source: Tensor, target: Tensor) -> None:
    _run_stages(operand, source, target, False)


def transform_output(operand: Operand, source: Tensor, target: Tensor, bias: Tensor | None) -> None:
    part = operand.part
    _step(operand, _output_step(part), False, source, target, part.out_start, bias)


def transform_block(operand: Operand, block: Tensor, first_row: int) -> Tensor:
    """Fold the output transforms into whole Hadamard blocks of the matrix's rows."""
    step, target = _output_step(operand.part), torch.empty_like(block)
    if step.scale_dtype:
        step = step._replace(offset=step.offset + first_row * getattr(torch, step.scale_dtype).itemsize)
    _step(operand, step, False, block.T[None], target.T)
    return target


def transpose_output(operand: Operand, y: Tensor) -> Tensor:
    """[rows, out_features] to [rows, the matrix's rows]."""
    part = operand.part
    target = y.new_empty(len(y), part.matrix.rows)
    _step(operand, _output_step(part), True, y[None], target, part.out_start)
    return target


def _output_step(part: Part) -> Step:
    if part.output_hadamard and part.output_scale_dtype:
        return Step(part.sections["output_scales"].offset, part.output_scale_dtype, part.output_hadamard)
    return Step(hadamard=part.output_hadamard)


@cache
def _input_stages(part: Part) -> list[Step | Literal["rotate", "mix"]]:
    """The first and the last are steps, as only those read and write windows of any dtype."""
    scaling = Step(part.sections["input_scales"].offset, part.input_scale_dtype) if part.input_scale_dtype else Step()
    stages: list[Step | Literal["rotate", "mix"]]
    if part.rotation_rounds:
        stages = [scaling, "rotate", Step(hadamard=part.input_hadamard)]
    else:
        stages = [scaling._replace(hadamard=part.input_hadamard)]
    if part.mix_order:
        stages += ["mix", Step()]
    if part.permuted:
        if stages[-1] == Step():
            stages.pop()
        stages.append(Step(part.sections["order"].offset, permuted=True))
    return stages


def _run_stages(operand: Operand, source: Tensor, target: Tensor, forward: bool) -> None:
    part, routing = operand.part, operand.routing
    stages, width = _input_stages(part)[:: 1 if forward else -1], part.matrix.columns
    fields = operand.data, routing and routing.ids
    for index, stage in enumerate(stages):
        first, last = index == 0, index == len(stages) - 1
        if stage == "rotate":
            span, pairs, angles = part.rotation_span, part.sections["pairs"].offset, part.sections["angles"].offset
            kernels.rotate[(len(target), width // span)](
                *fields, pairs, angles, width, source, part.rotation_rounds, span,
                part.angle_dtype, forward, triton.next_power_of_2(span // 2), num_warps=2,
            )  # fmt: skip
            continue
        result = target if last else target.new_empty(len(target), width, dtype=torch.float32)
        if stage == "mix":
            grid, signs = (len(target), ceil_div(width, BLOCK)), part.sections["mix"].offset
            kernels.mix[grid](*fields, signs, width, source, result, part.mix_order, forward, BLOCK)
        else:
            windowed = first if forward else last
            _step(operand, stage, forward, source, result, part.in_start if windowed else 0)
        source = result[None]


def _step(
    operand: Operand,
    step: Step,
    forward: bool,
    source: Tensor,
    target: Tensor,
    start: int = 0,
    bias: Tensor | None = None,
) -> None:
    """Forward, the source is a window of the target's columns from `start` on; backward, it is the other way round."""
    (splits, source_rows, source_width), (rows, target_width) = source.shape, target.shape
    width, block = max(source_width, target_width), max(BLOCK if operand.routing else 128, step.hadamard)
    together = 1 if operand.routing else max((BLOCK if rows < 32 else 4096) // block, 1)
    kernels.step[(ceil_div(rows, together), ceil_div(width, block))](
        operand.data, operand.routing and operand.routing.ids, step.offset, rows, width,
        source, *source.stride()[1:], start if forward else 0, source_width, splits, source.stride(0),
        rows // source_rows,
        target, *target.stride(), 0 if forward else start, target_width, bias,
        step.scale_dtype, step.hadamard, step.permuted, forward, together, block,
        num_warps=min(max(together * block // 512, 4), 16),
    )  # fmt: skip
