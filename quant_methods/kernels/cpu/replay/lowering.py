"""The steps that stand for each torch operation. A rule gets the steps so far, the result and the arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch

from quant_methods.kernels.cpu.replay.products import add_dense_product
from quant_methods.kernels.cpu.replay.steps import FLOATS, Kind, NotNative, Step, Steps, View

Rule = Callable[..., object]
Value = View | float
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """For every overload of these operations of aten, and for their forms that work in place."""

    def register(function: Rule) -> Rule:
        RULES.update({f"aten::{name}{suffix}": function for name in names for suffix in ("", "_")})
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise NotNative


def _map(function: str, count: int, steps: Steps, out: View, *inputs: Value, **options: Any) -> None:
    require(len(inputs) == count and not any(options.values()))
    steps.map(function, out, *inputs)


for _name in "exp", "log", "log1p", "sqrt", "rsqrt", "abs", "floor", "tanh", "sigmoid", "silu":
    rule(_name)(partial(_map, _name, 1))
rule("mul")(partial(_map, "multiply", 2))
rule("div")(partial(_map, "divide", 2))
rule("maximum", "clamp_min")(partial(_map, "maximum", 2))
rule("minimum", "clamp_max")(partial(_map, "minimum", 2))
rule("where")(partial(_map, "where", 3))
rule("neg")(lambda steps, out, x: steps.map("multiply", out, x, -1))
rule("reciprocal")(lambda steps, out, x: steps.map("divide", out, 1, x))
rule("relu")(lambda steps, out, x: steps.map("maximum", out, x, 0))
rule("masked_fill")(lambda steps, out, x, mask, value: steps.map("where", out, mask, value, x))
rule("gelu")(
    lambda steps, out, x, approximate="none": steps.map("gelu_tanh" if approximate == "tanh" else "gelu", out, x)
)
rule("zeros", "zeros_like", "new_zeros", "zero")(lambda steps, out, *_, **__: steps.map("copy", out, 0))
rule("ones", "ones_like", "new_ones")(lambda steps, out, *_, **__: steps.map("copy", out, 1))
rule("full", "full_like", "new_full", "fill", "scalar_tensor")(
    lambda steps, out, *it, **_: steps.map("copy", out, it[-1])
)
rule("empty", "empty_like", "new_empty", "empty_strided")(lambda *_, **__: None)
rule("clone", "_to_copy", "lift_fresh_copy")(lambda steps, out, x, **_: steps.assign(out, x))
rule("copy")(lambda steps, out, _, x, *__: steps.assign(out, x))
rule("mm")(lambda steps, out, x, weight: add_dense_product(steps, out, x, weight.with_last_axis(0), None))


@rule("addmm")
def _addmm(steps: Steps, out: View, bias: View, x: View, weight: View, beta: float = 1, alpha: float = 1) -> None:
    require(beta == alpha == 1 and bias.shape == out.shape[-1:])
    add_dense_product(steps, out, x, weight.with_last_axis(0), bias)


@rule("add")
def _add(steps: Steps, out: View, a: Value, b: Value, alpha: float = 1) -> None:
    require(alpha == 1)
    if out.dtype is torch.int64 and out == a and prod(out.shape) == 1 and type(b) is int:
        steps.add(Step(Kind.COUNT, [out], [b]))
    else:
        steps.map("add", out, a, b)


@rule("sub")
def _subtract(steps: Steps, out: View, a: Value, b: Value, alpha: float = 1) -> None:
    require(alpha == 1)
    steps.map("subtract", out, a, b)


rule("rsub")(lambda steps, out, a, b, alpha=1: _subtract(steps, out, b, a, alpha))


def _compare(function: str, steps: Steps, out: View, a: Value, b: Value) -> None:
    dtypes = {each.dtype for each in (a, b) if isinstance(each, View)}
    require(len(dtypes) == 1 and torch.int64 not in dtypes)
    dtype = dtypes.pop()
    # torch rounds a number to the tensor's dtype first.
    rounded = [
        torch.tensor(each, dtype=dtype).item() if dtype in FLOATS and not isinstance(each, View) else each
        for each in (a, b)
    ]
    steps.map(function, out, *rounded)


rule("eq")(partial(_compare, "equal"))
rule("lt")(partial(_compare, "less"))
rule("gt")(lambda steps, out, a, b: _compare("less", steps, out, b, a))


@rule("bitwise_not", "logical_not")
def _not(steps: Steps, out: View, x: View) -> None:
    require(out.dtype is torch.bool)
    steps.map("equal", out, x, 0)


@rule("pow")
def _power(steps: Steps, out: View, x: Value, exponent: Value) -> None:
    if exponent == 2:
        steps.map("multiply", out, x, x)
    elif exponent == 3:
        steps.map("multiply", out, steps.computed("multiply", x, x), x)
    else:
        steps.map("power", out, x, exponent)


@rule("clamp")
def _clamp(steps: Steps, out: View, x: View, min: Value | None = None, max: Value | None = None) -> None:
    require(x.shape == out.shape)
    if min is not None:
        x = steps.map("maximum", out, x, min)
    if max is not None:
        steps.map("minimum", out, x, max)


@rule("softplus")
def _softplus(steps: Steps, out: View, x: View, beta: float = 1, threshold: float = 20) -> None:
    require(beta == 1 and threshold == 20)
    steps.map("softplus", out, x)


def _reduce(
    name: str, steps: Steps, out: View, x: View, axes: Sequence[int] | None = None, keepdim: bool = False, **_: Any
) -> None:
    require(axes is not None and len(axes) == 1 and x.shape)
    assert axes is not None
    axis = axes[0] % len(x.shape)
    if not keepdim:
        out = out.with_axes((*out.shape[:axis], 1, *out.shape[axis:]), (*out.strides[:axis], 0, *out.strides[axis:]))
    steps.reduce(out, x, axis, name == "amax", 1 / x.shape[axis] if name == "mean" else 1)


for _name in "sum", "mean", "amax":
    rule(_name)(partial(_reduce, _name))


@rule("_softmax")
def _softmax(steps: Steps, out: View, x: View, axis: int, _: bool) -> None:
    require(x.shape)
    shifted = steps.computed("subtract", x, steps.reduced(x, axis, takes_maximum=True))
    weights = steps.map("exp", shifted, shifted)
    steps.map("divide", out, weights, steps.reduced(weights, axis))


@rule("native_layer_norm")
def _layer_norm(
    steps: Steps,
    outs: Sequence[View],
    x: View,
    shape: Sequence[int],
    weight: View | None,
    bias: View | None,
    eps: float,
) -> None:
    require(len(shape) == 1)
    mean = steps.reduced(x, -1, factor=1 / shape[0])
    centred = steps.computed("subtract", x, mean)
    variance = steps.reduced(steps.computed("multiply", centred, centred), -1, factor=1 / shape[0])
    factor = steps.computed("rsqrt", steps.computed("add", variance, eps))
    result = steps.computed("multiply", centred, factor)
    if weight is not None:
        result = steps.computed("multiply", result, weight)
    steps.map("add", outs[0], result, 0 if bias is None else bias)
    steps.assign(outs[1], mean)
    steps.assign(outs[2], factor)


@rule("cat")
def _concatenate(steps: Steps, out: View, pieces: Sequence[View], axis: int = 0) -> None:
    start = 0
    for piece in pieces:
        if prod(piece.shape):
            steps.assign(out.narrowed(axis, start, piece.shape[axis]), piece)
            start += piece.shape[axis]


@rule("stack")
def _stack(steps: Steps, out: View, pieces: Sequence[View], axis: int = 0) -> None:
    by_piece = out.with_last_axis(axis)
    for index, piece in enumerate(pieces):
        place = by_piece.narrowed(-1, index, 1)
        steps.assign(place.with_axes(place.shape[:-1], place.strides[:-1]), piece)


@rule("repeat")
def _repeat(steps: Steps, out: View, x: View, repeats: Sequence[int]) -> None:
    require(len(repeats) == len(x.shape) and out.is_contiguous)
    shape = [size for pair in zip(repeats, x.shape, strict=True) for size in pair]
    strides = [step for stride in x.strides for step in (0, stride)]
    steps.assign(out.reshaped(*shape), x.with_axes(shape, strides))


def _move_indexed(kind: Kind, steps: Steps, out: View, source: View, axis: int, indices: View) -> None:
    """The three have one shape, but for the axis of the tensor that the indices choose from."""
    require(indices.dtype is torch.int64 and out.dtype is source.dtype and indices.shape)
    indexed = source if kind is Kind.GATHER else out
    numbers: list[float] = [indexed.strides[axis] * indexed.dtype.itemsize, indexed.shape[axis]]
    strides = list(indexed.strides)
    strides[axis] = 0
    indexed = indexed.with_axes(indexed.shape, strides)
    steps.add(Step(kind, [out, indexed, indices] if kind is Kind.GATHER else [indexed, source, indices], numbers))


rule("gather")(lambda steps, out, x, axis, indices, **_: _move_indexed(Kind.GATHER, steps, out, x, axis, indices))


@rule("scatter")
def _scatter(
    steps: Steps, out: View, x: View, axis: int, indices: View, source: Value, reduce: str | None = None
) -> None:
    require(reduce is None)
    if not isinstance(source, View):
        source = steps.map("copy", View.new(indices.shape, out.dtype), source)
    if out != x:
        steps.assign(out, x)
    _move_indexed(Kind.SCATTER, steps, out, source, axis, indices)


@rule("index")
def _index(steps: Steps, out: View, x: View, indices: Sequence[View | None]) -> None:
    """x[ids]"""
    ids = indices[0]
    if ids is None or len(indices) > 1:
        raise NotNative
    count = len(ids.shape)
    spread = ids.with_axes(out.shape, ids.strides + (0,) * (len(out.shape) - count))
    source = x.with_axes((x.shape[0], *out.shape[1:]), (x.strides[0], *(0,) * (count - 1), *x.strides[1:]))
    require(count > 0)
    _move_indexed(Kind.GATHER, steps, out, source, 0, spread)


@rule("topk")
def _top(
    steps: Steps, outs: Sequence[View], x: View, count: int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> None:
    require(largest and count > 0 and x.shape and x.dtype in FLOATS)
    values, indices = outs
    scores = x if x.dtype is torch.float32 else steps.computed("copy", x)
    steps.add(Step(Kind.TOP, [indices.with_last_axis(axis), scores.with_last_axis(axis)], [sorted]))
    _move_indexed(Kind.GATHER, steps, values, x, axis, indices)
