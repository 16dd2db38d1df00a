"""What a recording is made of: buffers, views of them, and steps that read and write the views."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
AXES = 4  # that the interpreter loops over
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int64: 17, torch.bool: 18}
FUNCTIONS = (
    *("copy", "add", "subtract", "multiply", "divide", "maximum", "minimum", "equal", "less", "where", "power", "exp"),
    *("log", "log1p", "sqrt", "rsqrt", "abs", "floor", "tanh", "sigmoid", "softplus", "silu", "gelu", "gelu_tanh"),
)
NO_ACTIVATION = -1


class NotRecordable(Exception):
    """The operations cannot be replayed at all."""


class NotNative(Exception):
    """The interpreter lacks this one operation, which torch will then run."""


class Kind(IntEnum):
    """Beside each are its operands, with the written ones first, and then its numbers."""

    MAP = 0  # out, inputs...; the function
    REDUCE = 1  # out, x; whether it takes the maximum, a factor
    PRODUCTS = 2  # out, x, bias and gates for each weight; exact, and each weight's activation and scale
    ROUTED = 3  # out, x, expert ids; exact, the activation of x's first half, the weights an expert
    MIX = 4  # out, rows, shares
    NORM = 5  # out, x, weight; epsilon, offset
    ROTATE = 6  # out, x, cosines, sines
    APPEND = 7  # a cache, the values of its last positions
    ATTEND = 8  # out, query, key, value, mask, sinks; scale, soft cap
    CONVOLVE = 9  # out, state, x, weight, bias; whether SiLU follows
    RECUR = 10  # out, next state, state, query, key, value, decay, rate; whether it is the delta rule
    TOP = 11  # indices, float32 scores; whether they are sorted
    GATHER = 12  # out, source, indices; the bytes between the entries that they choose from, and how many those are
    SCATTER = 13  # the same, with the indices choosing from out
    COUNT = 14  # an int64; what is added to it
    TORCH = 15  # not for the interpreter: the results, then the tensors among the arguments


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of an input, of a tensor that stays where it is, or else of an intermediate result."""

    nbytes: int = 0
    slot: int | None = None  # its place among the inputs
    fixed: Tensor | None = None
    is_writable: bool = True
    writes: int = 0  # so far
    place: int = 0  # of an intermediate result in the scratch memory


class View(NamedTuple):
    buffer: Buffer
    offset: int  # in bytes, from the first value of an input or a fixed tensor
    dtype: torch.dtype
    shape: Shape
    strides: Shape

    @staticmethod
    def new(shape: Sequence[int], dtype: torch.dtype) -> View:
        buffer = Buffer(prod(shape) * dtype.itemsize)
        return View(buffer, 0, dtype, tuple(shape), contiguous_strides(tuple(shape)))

    @property
    def is_contiguous(self) -> bool:
        return _is_contiguous(self.shape, self.strides)

    @property
    def has_contiguous_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1

    def with_axes(self, shape: Sequence[int], strides: Sequence[int]) -> View:
        return View(self.buffer, self.offset, self.dtype, tuple(shape), tuple(strides))

    def reshaped(self, *shape: int) -> View:
        """Of a contiguous view."""
        return self.with_axes(shape, contiguous_strides(shape))

    def narrowed(self, axis: int, start: int, length: int) -> View:
        shape = list(self.shape)
        shape[axis] = length
        offset = self.offset + start * self.strides[axis] * self.dtype.itemsize
        return View(self.buffer, offset, self.dtype, tuple(shape), self.strides)

    def with_last_axis(self, axis: int) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape.append(shape.pop(axis))
        strides.append(strides.pop(axis))
        return self.with_axes(shape, strides)

    def broadcast_strides(self, shape: Shape) -> Shape:
        own = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return (0,) * (len(shape) - len(own)) + tuple(own)


Operand = View | float | None


@dataclass(eq=False, slots=True)
class Step:
    kind: Kind
    operands: list[Operand]
    numbers: list[float] = field(default_factory=list)
    weights: list[tuple[object, Tensor]] = field(default_factory=list)  # each one's plan and bytes
    outputs: int = 1  # how many of the first operands are written
    call: Callable[..., Any] | None = None  # for torch: takes the other operands, and gives the outputs

    @property
    def written(self) -> Iterator[Buffer]:
        written = self.operands[::4] if self.kind is Kind.PRODUCTS else self.operands[: self.outputs]
        return (operand.buffer for operand in written if type(operand) is View)

    @property
    def buffers(self) -> list[Buffer]:
        return [operand.buffer for operand in self.operands if type(operand) is View]


@lru_cache(maxsize=1024)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=1024)
def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    wanted = contiguous_strides(shape)
    return all(
        size == 1 or stride == wanted[axis] for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )


@lru_cache(maxsize=1024)
def fewest_axes(shape: Shape, strides: tuple[Shape, ...]) -> tuple[Shape, list[Shape]]:
    """The same walk over several views of one shape, with rows as long as they can be, in the first one's order."""
    axes = [(size, [each[axis] for each in strides]) for axis, size in enumerate(shape) if size > 1]
    axes.sort(key=lambda axis: -axis[1][0])
    merged: list[tuple[int, list[int]]] = []
    for size, steps in axes:
        if merged and merged[-1][1] == [size * step for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, steps))
    if merged and merged[-1][0] < 8:  # the cost of starting such a short row exceeds that of a stride
        merged.sort(key=lambda axis: axis[0])
    new_strides = [tuple(steps[index] for _, steps in merged) for index in range(len(strides))]
    return tuple(size for size, _ in merged), new_strides


class Steps(list[Step]):
    """A recording as it grows, with ways to add the commonest steps."""

    def __init__(self) -> None:
        super().__init__()
        self._widenings: dict[Buffer, tuple[View, int]] = {}

    def add(self, step: Step) -> None:
        if step.kind is not Kind.TORCH:
            for operand in step.operands:
                if type(operand) is View and (operand.dtype not in DTYPE_CODES or len(operand.shape) > AXES):
                    raise NotNative
        for buffer in step.written:
            if not buffer.is_writable:
                raise NotRecordable("it writes to an argument or a parameter")
            buffer.writes += 1
        self.append(step)

    def map(self, function: str, out: View, *inputs: View | float) -> View:
        views = [out, *(each for each in inputs if isinstance(each, View))]
        is_exact_copy = function == "copy" and len(views) == 2 and views[1].dtype is out.dtype
        if out.dtype is torch.int64 and not is_exact_copy:  # float32 would round it
            raise NotNative
        shape, strides = fewest_axes(out.shape, tuple([view.broadcast_strides(out.shape) for view in views]))
        walks = iter(strides)
        operands: list[Operand] = [
            each.with_axes(shape, next(walks)) if isinstance(each, View) else float(each) for each in (out, *inputs)
        ]
        self.add(Step(Kind.MAP, operands, [FUNCTIONS.index(function)]))
        return out

    def computed(self, function: str, *inputs: View | float) -> View:
        """A new float32 result, shaped like the first input."""
        first = next(each for each in inputs if isinstance(each, View))
        return self.map(function, View.new(first.shape, torch.float32), *inputs)

    def assign(self, out: View, source: View) -> View:
        self.map("copy", out, source)
        widens = out.dtype is torch.float32 and source.dtype in FLOATS and source.shape == out.shape
        if widens and source.is_contiguous and out.is_contiguous and out.buffer.nbytes == 4 * prod(out.shape):
            self._widenings[out.buffer] = source, out.buffer.writes + source.buffer.writes
        return out

    def before_widening(self, view: View) -> View:
        """The same values in the tensor that they were cast to float32 from, if there is one."""
        if view.buffer not in self._widenings or view.dtype is not torch.float32:
            return view
        source, writes = self._widenings[view.buffer]
        if writes != view.buffer.writes + source.buffer.writes:
            return view
        offset = source.offset + view.offset // 4 * source.dtype.itemsize
        return View(source.buffer, offset, source.dtype, view.shape, view.strides)

    def contiguous(self, view: View) -> View:
        return view if view.is_contiguous else self.assign(View.new(view.shape, view.dtype), view)

    def with_contiguous_rows(self, view: View) -> View:
        return view if view.has_contiguous_rows else self.contiguous(view)

    def rows(self, view: View) -> View:
        """As a contiguous matrix."""
        return self.contiguous(view).reshaped(prod(view.shape[:-1]), view.shape[-1])

    def reduce(self, out: View, x: View, axis: int, takes_maximum: bool = False, factor: float = 1.0) -> View:
        """`out` keeps the axis, with one entry."""
        if out.dtype not in FLOATS:
            raise NotNative
        results, values = out.with_last_axis(axis), x.with_last_axis(axis)
        shape, (outer, inner) = fewest_axes(values.shape[:-1], (results.strides[:-1], values.strides[:-1]))
        results = results.with_axes((*shape, 1), (*outer, 0))
        values = values.with_axes((*shape, values.shape[-1]), (*inner, values.strides[-1]))
        self.add(Step(Kind.REDUCE, [results, values], [takes_maximum, factor]))
        return out

    def reduced(self, x: View, axis: int, takes_maximum: bool = False, factor: float = 1.0) -> View:
        shape = list(x.shape)
        shape[axis] = 1
        return self.reduce(View.new(shape, torch.float32), x, axis, takes_maximum, factor)
