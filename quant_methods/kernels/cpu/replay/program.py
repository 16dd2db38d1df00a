"""A finished recording, and the queue that runs many of them in one call."""

from __future__ import annotations

from itertools import groupby, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from quant_methods.kernels import cpu
from quant_methods.kernels.cpu import _native
from quant_methods.kernels.cpu.replay import passes
from quant_methods.kernels.cpu.replay.steps import AXES, DTYPE_CODES, Kind, NotRecordable, Operand, Shape, Step, View

UINT8, UNUSED = 16, 19  # beside the codes of the dtypes
FIXED = -1  # in place of a slot
SCRATCH = 0  # the slot of the memory for intermediate results
DOES_NOT_GROW = -1


class Slot(NamedTuple):
    """What an input must be like. One that grows may have any length on that axis, and any gaps between its rows."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    growing_axis: int = DOES_NOT_GROW


class Program:
    """Runs of steps for the interpreter, and between them the steps for torch."""

    def __init__(self, steps: list[Step], slots: list[Slot | None]) -> None:
        """`slots` has None for the scratch memory, and for inputs that no step uses."""
        steps = passes.optimize(steps)
        self.scratch_bytes = passes.place_intermediates(steps)
        self.steps = steps  # they hold the tensors that the interpreter has the addresses of
        self.slots = slots
        described = ((UINT8, 0, (self.scratch_bytes,), (1,)), *map(_describe_slot, slots[1:]))
        self.segments: list[Any] = []
        self._natives = []
        for is_torch, run in groupby(steps, lambda step: step.kind is Kind.TORCH):
            if is_torch:
                self.segments += run
            else:
                self._natives.append(_native.program(described, tuple(map(_describe_step, run))))
                self.segments.append(self._natives[-1])

    def bind(self, tensors: list[Any]) -> bool:
        """Whether the tensors fit the slots. If so, the next run is on them."""
        return all(map(_native.bind, self._natives, repeat(tensors)))

    def run_in_torch(self, step: Step, tensors: list[Any]) -> None:
        assert step.call is not None
        operands = [self._tensor(operand, tensors) for operand in step.operands if isinstance(operand, View)]
        results = step.call(*operands[step.outputs :])
        for out, result in zip(operands, results, strict=False):
            out.copy_(result)

    def _tensor(self, view: View, tensors: list[Any]) -> Tensor:
        buffer = view.buffer
        if passes.is_intermediate(buffer):
            base = tensors[SCRATCH][buffer.place : buffer.place + buffer.nbytes].view(view.dtype)
        elif buffer.slot is None:
            base = buffer.fixed
        else:
            base, slot = tensors[buffer.slot], self.slots[buffer.slot]
            if slot is not None and slot.growing_axis != DOES_NOT_GROW:
                return base
        return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset // view.dtype.itemsize)


class Queue:
    """Programs that are bound and have not run yet. They share one scratch memory."""

    def __init__(self) -> None:
        self.scratch = _new_scratch(0)
        self._waiting: list[object] = []
        self._held: list[object] = []

    def make_room(self, program: Program) -> None:
        if program.scratch_bytes > len(self.scratch):
            self.scratch = _new_scratch(program.scratch_bytes)

    def add(self, program: Program, tensors: list[Any]) -> None:
        for segment in program.segments:
            if type(segment) is Step:
                self.run()
                program.run_in_torch(segment, tensors)
            else:
                self._waiting.append(segment)
                self._held.append((program, tensors))

    def run(self) -> None:
        if not self._waiting:
            return
        try:
            _native.run(cpu.isa, get_num_threads(), self._waiting)
        finally:
            self._waiting.clear()
            self._held.clear()


def _new_scratch(nbytes: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(nbytes, dtype=torch.uint8, device="cpu")


def _describe_slot(slot: Slot | None) -> tuple[Any, ...]:
    if slot is None:
        return UNUSED, DOES_NOT_GROW, (), ()
    if slot.dtype not in DTYPE_CODES:
        raise NotRecordable(f"it has an input of {slot.dtype}")
    return DTYPE_CODES[slot.dtype], slot.growing_axis, slot.shape, slot.strides


def _describe_step(step: Step) -> tuple[Any, ...]:
    return step.kind, tuple(map(_describe_operand, step.operands)), tuple(step.numbers), tuple(step.weights)


def _describe_operand(operand: Operand) -> Any:
    if operand is None:
        return FIXED, 0, 0, (1,) * AXES, (0,) * AXES
    if not isinstance(operand, View):
        return operand
    buffer, offset, dtype, shape, strides = operand
    if buffer.fixed is not None:
        slot, offset = FIXED, buffer.fixed.data_ptr() + offset
    elif buffer.slot is not None:
        slot = buffer.slot
    else:
        slot, offset = SCRATCH, buffer.place + offset
    missing, size = AXES - len(shape), dtype.itemsize
    return slot, offset, DTYPE_CODES[dtype], (1,) * missing + shape, (0,) * missing + tuple([size * s for s in strides])
