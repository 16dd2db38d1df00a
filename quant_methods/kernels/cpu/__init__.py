"""The back end in C++."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch
from torch import Tensor, get_num_threads

from quant_methods.kernels import reference
from quant_methods.kernels.checks import check_operands
from quant_methods.kernels.cpu import _native
from quant_methods.kernels.cpu.plan import ACTIVATIONS, DTYPES, plan_of
from quant_methods.kernels.reference.decode import decode as reference_decode
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import Grouped, Trellis, round_up
from quant_methods.weights.packed import PackedWeight

__all__ = ["dequantize", "experts", "linear", "linear_transposed", "lookup", "name"]

ISAS = _native.isas()  # that this CPU runs, the fastest last
RANKS = {"portable": 0, "avx2": 1, "neon": 1, "avx512": 2}
CODES = {getattr(torch, name): code for code, name in enumerate(DTYPES[:3])}
# Elsewhere torch's bfloat16 product is several times slower than its float32 one.
FAST_BFLOAT16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def best_isa(cap: str) -> int:
    if cap and cap not in RANKS:
        raise ValueError(f"QX_CPU_ISA is {cap!r}; it must be one of {', '.join(RANKS)}")
    return max(index for index, name in enumerate(ISAS) if not cap or RANKS[name] <= RANKS[cap])


isa = best_isa(os.environ.get("QX_CPU_ISA", "").lower())
# For many rows, decoded blocks go to torch's bfloat16 product, which runs on AMX, unless QX_CPU_ISA is set.
HAS_AMX = torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx() and not os.environ.get("QX_CPU_ISA")
AMX_ROWS = 256


def name() -> str:
    return ISAS[isa]


def suits_amx(x: Tensor) -> bool:
    return x.dtype is torch.bfloat16 and x.ndim > 1 and x.numel() >= AMX_ROWS * x.shape[-1]


def linear(x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None, exact: bool) -> Tensor:
    plan = plan_of(layout.key)
    on_amx = HAS_AMX and suits_amx(x) and not exact
    if plan is None or on_amx:
        check_operands(x, layout.in_features, data, layout, bias)
        return reference.linear(x, data, layout, bias, exact, _decode, x.dtype if on_amx else torch.float32)
    try:
        return _native.linear(isa, get_num_threads(), plan, data, x, bias, exact)
    except ValueError:  # the C++ checks faster, and this explains better
        check_operands(x, layout.in_features, data, layout, bias)
        raise


def linear_transposed(grad: Tensor, data: Tensor, layout: Layout, exact: bool) -> Tensor:
    narrow = FAST_BFLOAT16 and grad.dtype is torch.bfloat16 and not exact
    return reference.linear_transposed(grad, data, layout, exact, _decode, grad.dtype if narrow else torch.float32)


def dequantize(data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    return reference.dequantize(data, layout, dtype, _decode)


def lookup(ids: Tensor, data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    part = layout.parts[0]
    bare = len(layout.parts) == 1 and not (part.transforms_input or part.transforms_output or part.permuted)
    if not bare or not isinstance(part.matrix, Grouped | Trellis) or dtype not in CODES:
        return reference.lookup(ids, data, layout, dtype, _decode)
    out = data.new_empty((*ids.shape, layout.in_features), dtype=dtype)
    _native.lookup(isa, get_num_threads(), plan_of(layout.key), data, ids.long(), out)
    return out


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Sequence[PackedWeight],
    down: Sequence[PackedWeight],
    activation: str,
    exact: bool,
    gate_up_bias: Tensor | None = None,
) -> Tensor:
    if activation not in ACTIVATIONS or gate_up_bias is not None:
        return reference.experts(x, expert_ids, expert_weights, gate_up, down, activation, exact, gate_up_bias, linear)
    pieces = len(gate_up) // len(down)

    def weights_of(expert: int) -> tuple[object, ...]:
        weights = *gate_up[pieces * expert : pieces * expert + pieces], down[expert]
        return tuple([each for weight in weights for each in (plan_of(weight.layout.key), weight.data)])

    routing = expert_ids.long(), expert_weights, len(down)
    return _native.experts(isa, get_num_threads(), x, *routing, weights_of, ACTIVATIONS[activation], exact)


def _decode(weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
    matrix = weight.part.matrix
    if not isinstance(matrix, Grouped | Trellis):
        return reference_decode(weight, rows, dtype)
    first = rows.start - rows.start % 32
    out = weight.data.new_empty((matrix.columns, round_up(rows.stop - first, 32)), dtype=dtype)
    _native.decode(isa, get_num_threads(), plan_of(weight.layout.key), weight.data, first, rows.stop - first, out)
    return out.T[rows.start - first : rows.stop - first]
