"""The operations on packed weights.

Each is declared once to torch, with its layout as a string, and chooses its kernel inside, so that a compiled graph
does not freeze the choice. An eager call that needs no gradient goes straight to the kernel.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling, is_dynamo_compiling

from quant_methods.kernels import reference
from quant_methods.kernels.backends import backend
from quant_methods.kernels.checks import FLOATS, check_operands
from quant_methods.kernels.reference.experts import GATES
from quant_methods.weights.layout import Layout
from quant_methods.weights.packed import PackedWeight, check_bytes

ALWAYS_EXACT = os.environ.get("QX_EXACT", "0").lower() not in ("", "0", "false", "no", "off")
DENSE_NATIVE_ROWS = 8  # beyond this, torch's own dense product is as fast


def linear(x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None = None, exact: bool = False) -> Tensor:
    """x @ weight.T + bias. Unless `exact`, 16-bit activations may be rounded to int8."""
    trains_bias = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    if is_direct(x) and not trains_bias and (kernels := backend("cpu")) is not reference:
        return kernels.linear(x, data, layout, bias, exact or ALWAYS_EXACT)
    device_type = x.device.type
    if device_type != "meta" and is_autocast_enabled(device_type):
        x = x.to(torch.get_autocast_dtype(device_type))
    if bias is not None and trains_bias:
        return linear(x, data, layout, None, exact) + bias.to(x.dtype)
    if not _needs_dispatcher(x):
        return _linear(x, data, layout.key, bias, exact)
    op = torch.ops.qx.linear if x.requires_grad and torch.is_grad_enabled() else torch.ops.qx.inference_linear
    return op(x, data, layout.key, bias, exact)


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, but at the speed of memory for a few 16-bit rows on a CPU, where torch's own is far from it."""
    wants_grad = torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad or bias is not None)
    plain = x.is_cpu and x.dtype is weight.dtype and x.dtype in FLOATS[:2] and not is_autocast_enabled("cpu")
    if wants_grad or not plain or type(weight) not in (Tensor, torch.nn.Parameter):
        return torch.nn.functional.linear(x, weight, bias)
    return torch.ops.qx.dense_linear(x, weight, bias) if _needs_dispatcher(x) else _dense_linear(x, weight, bias)


def linear_transposed(grad: Tensor, data: Tensor, layout: Layout, exact: bool = False) -> Tensor:
    """grad @ weight."""
    return torch.ops.qx.linear_transposed(grad, data, layout.key, exact)


def lookup(ids: Tensor, data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    """weight[ids]."""
    if _needs_dispatcher(ids):
        return torch.ops.qx.lookup(ids, data, layout.key, dtype)
    return _lookup(ids, data, layout.key, dtype)


def dequantize(data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    """The dense weight, [out_features, in_features], with its transforms folded in."""
    return torch.ops.qx.dequantize(data, layout.key, dtype)


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Sequence[PackedWeight],
    down: Sequence[PackedWeight],
    activation: str,
    exact: bool = False,
    gate_up_bias: Tensor | None = None,
) -> Tensor:
    """The weighted sum of down(activation(gate(x)) * up(x)) over each token's experts.

    x is [tokens, hidden], and ids and weights are [tokens, top_k]; an id out of range is skipped. `gate_up` has either
    one weight an expert, gate rows first, or two: gate, up, gate, up... `gate_up_bias` has a row for each expert.
    """
    options = activation, exact, gate_up_bias
    if torch.is_grad_enabled() and (x.requires_grad or expert_weights.requires_grad):
        return reference.experts(x, expert_ids, expert_weights, gate_up, down, *options, linear)
    if _needs_dispatcher(x):
        weights = [*gate_up, *down]
        data, keys = [weight.data for weight in weights], "\n".join([weight.layout.key for weight in weights])
        return torch.ops.qx.experts(x, expert_ids, expert_weights, data, keys, len(down), *options)
    return _run_experts(x, expert_ids, expert_weights, gate_up, down, *options)


def backend_name(device: torch.device | str) -> str:
    return backend(torch.device(device).type).name()


def is_direct(x: Tensor) -> bool:
    """Whether it is a plain CPU tensor that torch neither records nor casts."""
    if is_dynamo_compiling() or type(x) is not Tensor:
        return False
    return x.is_cpu and not (
        x.requires_grad or is_autocast_enabled("cpu") or _is_tracing() or _len_torch_dispatch_stack()
    )


def _needs_dispatcher(x: Tensor) -> bool:
    recorded = is_compiling() or _is_tracing() or (x.requires_grad and torch.is_grad_enabled())
    return recorded or type(x) is not Tensor or x.is_meta or _len_torch_dispatch_stack() > 0


def _linear(x: Tensor, data: Tensor, key: str, bias: Tensor | None, exact: bool) -> Tensor:
    layout = Layout.from_key(key)
    check_operands(x, layout.in_features, data, layout, bias)
    return backend(x.device.type).linear(x, data, layout, bias, exact or ALWAYS_EXACT)


def _inference_linear(x: Tensor, data: Tensor, key: str, bias: Tensor | None, exact: bool) -> Tensor:
    if x.is_cpu and (kernels := backend("cpu")) is not reference:
        return kernels.linear(x, data, Layout.from_key(key), bias, exact or ALWAYS_EXACT)
    return _linear(x, data, key, bias, exact)


def _dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    few = 0 < x.numel() <= DENSE_NATIVE_ROWS * weight.shape[1]
    if not few or not weight.is_contiguous() or backend("cpu") is reference:
        return torch.nn.functional.linear(x, weight, bias)
    packed = PackedWeight.from_dense(weight)
    return _linear(x, packed.data, packed.layout.key, bias, True)


def _linear_transposed(grad: Tensor, data: Tensor, key: str, exact: bool) -> Tensor:
    layout = Layout.from_key(key)
    check_operands(grad, layout.out_features, data, layout)
    return backend(grad.device.type).linear_transposed(grad, data, layout, exact or ALWAYS_EXACT)


def _lookup(ids: Tensor, data: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    layout = Layout.from_key(key)
    if ids.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"ids must be int64 or int32, not {ids.dtype}")
    check_bytes(data, layout, ids)
    return backend(ids.device.type).lookup(ids, data, layout, dtype)


def _dequantize(data: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    layout = Layout.from_key(key)
    check_bytes(data, layout, data)
    return backend(data.device.type).dequantize(data, layout, dtype)


@cache
def _layouts(keys: str) -> list[Layout]:
    return [Layout.from_key(key) for key in keys.split("\n")]


def _experts(x: Tensor, ids: Tensor, shares: Tensor, data: list[Tensor], keys: str, count: int, *rest: Any) -> Tensor:
    weights = list(map(PackedWeight, _layouts(keys), data))
    return _run_experts(x, ids, shares, weights[:-count], weights[-count:], *rest)


def _run_experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    gate_up: Sequence[PackedWeight],
    down: Sequence[PackedWeight],
    activation: str,
    exact: bool,
    gate_up_bias: Tensor | None,
) -> Tensor:
    if activation not in GATES or not down or len(gate_up) not in (len(down), 2 * len(down)):
        raise ValueError(f"cannot run {len(gate_up)} gate and up and {len(down)} down weights with {activation!r}")
    if x.ndim != 2 or ids.ndim != 2 or len(ids) != len(x) or shares.shape != ids.shape:
        raise ValueError(f"tokens {list(x.shape)}, ids {list(ids.shape)} and weights {list(shares.shape)} disagree")
    if gate_up_bias is not None and gate_up_bias.shape != (len(down), 2 * down[0].layout.in_features):
        raise ValueError(f"a bias of {list(gate_up_bias.shape)} does not fit the experts' gate and up rows")
    check_operands(x, gate_up[0].layout.in_features, gate_up[0].data, gate_up[0].layout)
    kernel = backend(x.device.type).experts
    return kernel(x, ids, shares, gate_up, down, activation, exact or ALWAYS_EXACT, gate_up_bias)


def declare(schema: str, kernel: Any, fake: Any = None) -> None:
    name, _, signature = schema.partition("(")
    torch.library.define(f"qx::{name}", f"({signature}")
    torch.library.impl(f"qx::{name}", "CompositeExplicitAutograd", kernel)
    if fake is not None:
        torch.library.register_fake(f"qx::{name}", fake)


def _rows_like(x: Tensor, width: int, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(*x.shape[:-1], width, dtype=dtype)


def _shape(key: str) -> tuple[int, int]:
    layout = Layout.from_key(key)
    return layout.out_features, layout.in_features


# The second has no backward, whose wrapper in Python would double the cost of a compiled call.
for _name, _kernel in ("linear", _linear), ("inference_linear", _inference_linear):
    declare(
        f"{_name}(Tensor x, Tensor data, str layout, Tensor? bias, bool exact) -> Tensor",
        _kernel,
        lambda x, data, key, bias, exact: _rows_like(x, _shape(key)[0]),
    )
declare(
    "dense_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    _dense_linear,
    lambda x, weight, bias: _rows_like(x, weight.shape[0]),
)
declare(
    "linear_transposed(Tensor grad, Tensor data, str layout, bool exact) -> Tensor",
    _linear_transposed,
    lambda grad, data, key, exact: _rows_like(grad, _shape(key)[1]),
)
declare(
    "lookup(Tensor ids, Tensor data, str layout, ScalarType dtype) -> Tensor",
    _lookup,
    lambda ids, data, key, dtype: ids.new_empty(*ids.shape, _shape(key)[1], dtype=dtype),
)
declare(
    "dequantize(Tensor data, str layout, ScalarType dtype) -> Tensor",
    _dequantize,
    lambda data, key, dtype: data.new_empty(_shape(key), dtype=dtype),
)
declare(
    "experts(Tensor x, Tensor ids, Tensor shares, Tensor[] data, str layouts, int count, str activation, bool exact,"
    " Tensor? gate_up_bias) -> Tensor",
    _experts,
    lambda x, ids, shares, data, keys, *_: _rows_like(x, _layouts(keys)[-1].out_features),
)


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # Not save_for_backward: offloading hooks would copy a weight that is resident anyway.
    ctx.data, ctx.key, ctx.exact = inputs[1], inputs[2], inputs[-1]


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[3] else None
    return torch.ops.qx.linear_transposed(grad, ctx.data, ctx.key, ctx.exact), None, None, bias_grad, None


def _transposed_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.qx.linear(grad, ctx.data, ctx.key, None, ctx.exact), None, None, None


torch.library.register_autograd("qx::linear", _linear_backward, setup_context=_keep_weight)
torch.library.register_autograd("qx::linear_transposed", _transposed_backward, setup_context=_keep_weight)
