"""The rest of a 16-bit decoder block, for inference, with one call in place of each of torch's chains of small ones.

Each product flushes the interpreter from the caches, so those chains would take a third of a decoding step. A function
that can give None does so for tensors that its kernel does not take.
"""

from __future__ import annotations

import torch
from torch import Tensor, get_num_threads
from torch.nn.functional import scaled_dot_product_attention

from quant_methods.kernels import cpu
from quant_methods.kernels.cpu import _native
from quant_methods.kernels.cpu.plan import ACTIVATIONS, plan_of
from quant_methods.kernels.ops import declare
from quant_methods.weights.layout import Layout

FEW_QUERIES = 8  # with more, a CPU that multiplies bfloat16 does better in torch


def normalize(x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor | None:
    """Each row divided by its root mean square, times offset + weight."""
    return _native.normalize(cpu.isa, get_num_threads(), x, weight, epsilon, offset)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor | None:
    """x is [batch, heads, positions, width], and the tables are [batch or 1, positions, width]."""
    return _native.rotate(cpu.isa, get_num_threads(), x, cosines, sines)


def attention_is_faster(queries: int) -> bool:
    return cpu.isa > 0 and (queries <= FEW_QUERIES or not cpu.FAST_BFLOAT16)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """As `scaled_dot_product_attention`, but the result is [batch, positions, heads, width]."""
    out = _native.attention(cpu.isa, get_num_threads(), query, key, value, mask, causal, scale, 0.0, None)
    if out is not None:
        return out
    out = scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).contiguous()


def damped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, soft_cap: float, sinks: Tensor | None
) -> Tensor | None:
    """Attention with Gemma 2's cap on the scores, unless that is 0, and with gpt-oss's float32 sink for each head."""
    return _native.attention(cpu.isa, get_num_threads(), query, key, value, mask, False, scale, soft_cap, sinks)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, silu: bool) -> Tensor | None:
    """A causal convolution of each channel of x, [batch, positions, channels], with its row of the weight.

    The state, [batch, channels, taps], holds the latest inputs and is updated. Without it, zeros come first.
    """
    return _native.convolve(cpu.isa, get_num_threads(), x, weight, bias, state, silu)


def can_recur(state: Tensor, positions: int) -> bool:
    return state.dtype is torch.float32 and state.shape[2] % 4 == 0 and state.shape[3] % 16 == 0 and positions > 0


def recur(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, is_delta_rule: bool
) -> tuple[Tensor, Tensor]:
    """The outputs and the next state of the gated delta rule or of Mamba-2: see `Recurrence` in src/interface.h."""
    return _native.recur(cpu.isa, get_num_threads(), state, query, key, value, decay, rate, is_delta_rule)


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
# These are never compiled. They are declared so that a recording sees them.
for _schema, _kernel in (
    ("normalize(Tensor x, Tensor weight, float epsilon, float offset) -> Tensor?", normalize),
    ("rotate(Tensor x, Tensor cosines, Tensor sines) -> Tensor?", rotate),
    (
        "damped_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, float soft_cap,"
        " Tensor? sinks) -> Tensor?",
        damped_attention,
    ),
    ("convolve(Tensor x, Tensor weight, Tensor? bias, Tensor(a!)? state, bool silu) -> Tensor?", convolve),
    (
        "recur(Tensor state, Tensor query, Tensor key, Tensor value, Tensor decay, Tensor rate, bool is_delta_rule)"
        " -> (Tensor, Tensor)",
        recur,
    ),
):
    declare(_schema, _kernel)
