"""The back end in C++. Its callers have checked shapes, dtypes and devices; this makes inputs contiguous."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, get_num_threads

from quant_methods.kernels import reference
from quant_methods.kernels.cpu import _native
from quant_methods.kernels.cpu.plan import DTYPES, plan_of
from quant_methods.kernels.reference.decode import decode as reference_decode
from quant_methods.kernels.reference.experts import ACTIVATIONS
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import Grouped, Trellis, round_up
from quant_methods.weights.packed import PackedWeight, check_bytes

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


def name() -> str:
    return ISAS[isa]


def linear(x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None, exact: bool) -> Tensor:
    plan, width = plan_of(layout.key), layout.out_features
    if plan is None:
        return reference.linear(x, data, layout, bias)
    x = x.contiguous()
    shape = [*x.shape]
    shape[-1] = width
    out = x.new_empty(*shape)
    bias_dtype = bias_address = 0
    if bias is not None:
        bias = bias.contiguous()
        bias_dtype, bias_address = CODES[bias.dtype], bias.data_ptr()
    product = plan, data.data_ptr(), x.data_ptr(), out.numel() // width, bias_address, out.data_ptr(), width
    _native.multiply(isa, get_num_threads(), CODES[x.dtype], exact, bias_dtype, product)
    return out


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
    ids = ids.long().contiguous()
    out = data.new_empty((*ids.shape, layout.in_features), dtype=dtype)
    addresses = data.data_ptr(), ids.data_ptr(), ids.numel(), out.data_ptr()
    _native.lookup(isa, get_num_threads(), CODES[dtype], plan_of(layout.key), *addresses)
    return out


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Sequence[PackedWeight],
    down: Sequence[PackedWeight],
    activation: str,
    exact: bool,
) -> Tensor:
    """Tokens are sorted by expert, and all experts then share two calls."""
    slots_of: dict[int, list[int]] = {}
    for slot, expert in enumerate(expert_ids.reshape(-1).tolist()):
        if 0 <= expert < len(down):
            slots_of.setdefault(expert, []).append(slot)
    total = x.new_zeros((len(x), down[0].layout.out_features), dtype=torch.float32)
    if not slots_of:
        return total.to(x.dtype)
    slots = torch.tensor([slot for found in slots_of.values() for slot in found], device="cpu")
    tokens, counts = slots // expert_ids.shape[1], [len(found) for found in slots_of.values()]
    pieces, inner = len(gate_up) // len(down), down[0].layout.in_features

    chosen = [gate_up[pieces * expert : pieces * expert + pieces] for expert in slots_of]
    gate, up = _multiply_runs(x.index_select(0, tokens), counts, chosen, 2 * inner, exact).chunk(2, 1)
    chosen = [down[expert : expert + 1] for expert in slots_of]
    outputs = _multiply_runs(ACTIVATIONS[activation](gate) * up, counts, chosen, total.shape[1], exact)
    shares = expert_weights.reshape(-1, 1).index_select(0, slots).float()
    return total.index_add_(0, tokens, outputs * shares).to(x.dtype)


def _multiply_runs(
    x: Tensor, counts: list[int], weights: list[Sequence[PackedWeight]], width: int, exact: bool
) -> Tensor:
    """Multiply each run of rows by its own weights, whose outputs lie side by side."""
    x, products = x.contiguous(), []
    out = x.new_empty((len(x), width))
    x_address, out_address, columns, size = x.data_ptr(), out.data_ptr(), x.shape[1], x.itemsize
    for first, count, pieces in zip(accumulate(counts, initial=0), counts, weights, strict=False):
        for index, weight in enumerate(pieces):
            layout, data = weight.layout, weight.data
            if (layout.in_features, layout.out_features * len(pieces)) != (columns, width):
                raise ValueError(f"an expert of {layout.out_features} x {layout.in_features} differs from the first")
            check_bytes(data, layout, x)
            source, target = x_address + first * columns * size, first * width + index * layout.out_features
            products.append(
                (plan_of(layout.key), data.data_ptr(), source, count, 0, out_address + target * size, width)
            )
    _native.multiply(isa, get_num_threads(), CODES[x.dtype], exact, 0, *products)
    return out


def _decode(weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
    matrix = weight.part.matrix
    if not isinstance(matrix, Grouped | Trellis):
        return reference_decode(weight, rows, dtype)
    first = rows.start - rows.start % 32
    out = weight.data.new_empty((matrix.columns, round_up(rows.stop - first, 32)), dtype=dtype)
    place = weight.data.data_ptr(), first, rows.stop - first, out.data_ptr()
    _native.decode(isa, get_num_threads(), CODES[dtype], plan_of(weight.layout.key), *place)
    return out.T[rows.start - first : rows.stop - first]
