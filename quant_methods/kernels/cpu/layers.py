"""The rest of a 16-bit decoder block, for inference, with one call in place of each of torch's chains of small ones.

Each product flushes the interpreter from the caches, so those chains would take a third of a decoding step. A function
that can give None does so for tensors that its kernel does not take.
"""

from __future__ import annotations

from torch import Tensor, get_num_threads
from torch.nn.functional import scaled_dot_product_attention

from quant_methods.kernels import cpu
from quant_methods.kernels.cpu import _native
from quant_methods.kernels.cpu.plan import ACTIVATIONS, plan_of
from quant_methods.kernels.ops import declare
from quant_methods.weights.layout import Layout

FEW_QUERIES = 8  # with more, a CPU that multiplies bfloat16 does better in torch


def normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor | None:
    return _native.normalize(cpu.isa, get_num_threads(), x, weight, epsilon)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor | None:
    """x is [batch, heads, positions, width], and the tables are [batch or 1, positions, width]."""
    return _native.rotate(cpu.isa, get_num_threads(), x, cosines, sines)


def attention_is_faster(queries: int) -> bool:
    return cpu.isa > 0 and (queries <= FEW_QUERIES or not cpu.FAST_BFLOAT16)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """As `scaled_dot_product_attention`, but the result is [batch, positions, heads, width]."""
    if (out := _native.attention(cpu.isa, get_num_threads(), query, key, value, mask, causal, scale)) is not None:
        return out
    out = scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).contiguous()


def feed_forward(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    gate_key: str,
    up_key: str,
    down_key: str,
    activation: str,
    exact: bool,
) -> Tensor:
    """down(activation(gate(x)) * up(x)), from each weight's bytes and the key of its layout."""
    weights = plan_of(gate_key), gate, plan_of(up_key), up, plan_of(down_key), down
    return _native.feed_forward(cpu.isa, get_num_threads(), x, weights, ACTIVATIONS[activation], exact)


declare(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale) -> Tensor",
    attention,
    lambda query, key, value, *_: query.new_empty(*query.transpose(1, 2).shape[:3], value.shape[3]),
)
declare(
    "feed_forward(Tensor x, Tensor gate, Tensor up, Tensor down, str gate_layout, str up_layout, str down_layout,"
    " str activation, bool exact) -> Tensor",
    feed_forward,
    lambda x, *arguments: x.new_empty(*x.shape[:-1], Layout.from_key(arguments[5]).out_features),
)
