"""The steps that stand for qx's own operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor

from quant_methods.kernels import ops
from quant_methods.kernels.cpu.plan import ACTIVATIONS, plan_of
from quant_methods.kernels.cpu.replay.steps import FLOATS, NO_ACTIVATION, Kind, NotNative, Step, Steps, View
from quant_methods.weights.layout import Layout
from quant_methods.weights.packed import PackedWeight

EITHER = -1  # in place of `exact`, for a dense weight


def _values(view: View) -> Tensor:
    """The tensor of a view of a parameter."""
    base = view.buffer.fixed
    if base is None or base.dtype is not view.dtype:
        raise NotNative
    return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset // view.dtype.itemsize)


def _add_product(
    steps: Steps,
    out: View,
    x: View,
    key: str,
    data: Tensor,
    exact: int,
    bias: View | None = None,
    gates: View | None = None,
    activation: int = NO_ACTIVATION,
) -> View:
    plan = plan_of(key)
    if plan is None or x.dtype not in FLOATS or not out.is_contiguous:
        raise NotNative
    bias = None if bias is None else steps.contiguous(bias)
    operands = [steps.rows(out), steps.rows(x), bias, None if gates is None else steps.rows(gates)]
    steps.add(Step(Kind.PRODUCTS, list(operands), [exact, activation, 1.0], [(plan, data)]))
    return out


def add_dense_product(steps: Steps, out: View, x: View, weight: View, bias: View | None) -> None:
    weight = steps.before_widening(weight)
    if not weight.is_contiguous or weight.dtype not in FLOATS:
        raise NotNative
    dense = PackedWeight.from_dense(_values(weight))
    _add_product(steps, out, steps.before_widening(x), dense.layout.key, dense.data, EITHER, bias)


def _linear(steps: Steps, out: View, x: View, data: View, key: str, bias: View | None, exact: bool) -> None:
    _add_product(steps, out, x, key, _values(data), exact or ops.ALWAYS_EXACT, bias)


def _feed_forward(
    steps: Steps,
    out: View,
    x: View,
    gate: View,
    up: View,
    down: View,
    gate_key: str,
    up_key: str,
    down_key: str,
    activation: str,
    exact: bool,
) -> None:
    shape = (*x.shape[:-1], Layout.from_key(down_key).in_features)
    gates = _add_product(steps, View.new(shape, x.dtype), x, gate_key, _values(gate), exact)
    ups = _add_product(steps, View.new(shape, x.dtype), x, up_key, _values(up), exact)
    _add_product(steps, out, ups, down_key, _values(down), exact, None, gates, ACTIVATIONS[activation])


def add_routed_product(
    steps: Steps,
    out: View,
    x: View,
    ids: View,
    weights: list[tuple[object, Tensor]],
    pieces: int,
    exact: bool,
    activation: str | None,
) -> None:
    """Row i of `out` is from expert ids[i], which has `pieces` of the weights. x has a row an id, or a token."""
    ids = steps.contiguous(ids).reshaped(prod(ids.shape))
    numbers: list[float] = [exact, NO_ACTIVATION if activation is None else ACTIVATIONS[activation], pieces]
    steps.add(Step(Kind.ROUTED, [out, steps.rows(x), ids], numbers, weights))


def add_mixture(steps: Steps, out: View, rows: View, shares: View) -> None:
    steps.add(Step(Kind.MIX, [out, steps.rows(rows), steps.rows(shares)]))


def _normalize(steps: Steps, out: View, x: View, weight: View, epsilon: float, offset: float) -> None:
    steps.add(Step(Kind.NORM, [steps.rows(out), steps.rows(x), steps.contiguous(weight)], [epsilon, offset]))


def _rotate(steps: Steps, out: View, x: View, *tables: View) -> None:
    step = Step(Kind.ROTATE, [out, steps.with_contiguous_rows(x)])
    for table in map(steps.with_contiguous_rows, tables):
        step.operands.append(
            table.with_axes((table.shape[0], 1, *table.shape[1:]), (table.strides[0], 0, *table.strides[1:]))
        )
    steps.add(step)


def _damped_attention(
    steps: Steps,
    out: View,
    query: View,
    key: View,
    value: View,
    mask: View | None,
    scale: float,
    soft_cap: float = 0.0,
    sinks: View | None = None,
) -> None:
    batch, heads, queries, width = query.shape
    fits = width % 16 == 0 and key.shape == value.shape and heads % key.shape[1] == 0
    fits = fits and key.shape[0] == batch and query.dtype is key.dtype is value.dtype and query.dtype in FLOATS[1:]
    if mask is not None:
        fits = fits and mask.dtype in (torch.bool, query.dtype) and mask.shape[2:] == (queries, key.shape[2])
    if not fits:
        raise NotNative
    sinks = None if sinks is None else steps.contiguous(sinks)
    steps.add(Step(Kind.ATTEND, [out, steps.with_contiguous_rows(query), key, value, mask, sinks], [scale, soft_cap]))


def _attention(
    steps: Steps, out: View, query: View, key: View, value: View, mask: View | None, causal: bool, scale: float
) -> None:
    if causal:
        raise NotNative
    _damped_attention(steps, out, query, key, value, mask, scale)


def _convolve(
    steps: Steps, out: View, x: View, weight: View, bias: View | None, state: View | None, silu: bool
) -> None:
    bias = None if bias is None else steps.contiguous(bias)
    steps.add(Step(Kind.CONVOLVE, [out, state, x, steps.contiguous(weight), bias], [silu], outputs=2))


def _recur(
    steps: Steps,
    outs: Sequence[View],
    state: View,
    query: View,
    key: View,
    value: View,
    decay: View,
    rate: View,
    is_delta_rule: bool,
) -> None:
    vectors = map(steps.with_contiguous_rows, (query, key, value))
    steps.add(Step(Kind.RECUR, [*outs, steps.contiguous(state), *vectors, decay, rate], [is_delta_rule], outputs=2))


RULES: dict[str, Callable[..., object]] = {
    "qx::inference_linear": _linear,
    "qx::dense_linear": add_dense_product,
    "qx::feed_forward": _feed_forward,
    "qx::normalize": _normalize,
    "qx::rotate": _rotate,
    "qx::attention": _attention,
    "qx::damped_attention": _damped_attention,
    "qx::convolve": _convolve,
    "qx::recur": _recur,
}
