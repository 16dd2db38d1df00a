import random

import pytest
import torch
from torch.nn.functional import conv1d, rms_norm, scaled_dot_product_attention
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from quant_methods.kernels import cpu, ops
from quant_methods.kernels.cpu import _native
from quant_methods.kernels.cpu.layers import (
    attention,
    convolve,
    damped_attention,
    feed_forward,
    normalize,
    recur,
    rotate,
)
from quant_methods.kernels.reference.experts import ACTIVATIONS
from tests.corpus import relative_error
from tests.kernels.contract import HALVES
from tests.kernels.weights import kinds, random_weight


@pytest.mark.parametrize("seed", range(24))
def test_attention_matches_torch_in_float32(seed, isa):
    rng = random.Random(seed)
    batches, key_heads, group, width = rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 3, 4]), rng.choice([16, 80])
    queries, dtype = rng.choice([1, 1, 7, 33]), rng.choice([torch.bfloat16, torch.float16])
    keys = queries + rng.randrange(70)
    query = (torch.randn(batches, queries, key_heads * group, width) * 3).to(dtype).transpose(1, 2)
    key = torch.randn(batches, key_heads, keys + 5, width).to(dtype)[:, :, :keys]
    value = torch.randn(batches, key_heads, width, keys).to(dtype).transpose(2, 3)
    mask, causal = None, seed % 3 == 1
    if seed % 3 == 2:
        mask = torch.rand(batches, rng.choice([1, key_heads * group]), queries, keys) > 0.3
        mask[..., : keys // 4] = mask[..., keys - keys // 4 :] = mask[1:, :, 0] = False
    floats = query.float(), key.float(), value.float()
    wanted = scaled_dot_product_attention(*floats, mask, is_causal=causal, scale=0.2, enable_gqa=True).transpose(1, 2)
    assert relative_error(attention(query, key, value, mask, causal, 0.2), wanted) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("seed", range(6))
def test_sinks_caps_and_added_masks_follow_their_formulas(seed, isa):
    rng = random.Random(seed)
    keys, group, width, cap = rng.randint(1, 70), rng.choice([1, 5]), rng.choice([16, 144]), rng.choice([0.0, 2.0])
    query, (key, value) = torch.randn(2, 2 * group, 1, width).half(), torch.randn(2, 2, 2, keys, width).half()
    mask, sinks = torch.randn(2, 1, 1, keys).half(), torch.randn(2 * group)
    mask[..., ::3] = torch.finfo(torch.float16).min
    scores = query.float() @ key.float().repeat_interleave(group, 1).mT * 0.3
    scores = (cap * (scores / cap).tanh() if cap else scores) + mask
    weights = torch.cat([scores, sinks[:, None, None].expand(2, -1, 1, 1)], -1).softmax(-1)[..., :-1]
    wanted = (weights @ value.float().repeat_interleave(group, 1)).transpose(1, 2)
    torch.testing.assert_close(damped_attention(query, key, value, mask, 0.3, cap, sinks), wanted.half())


@pytest.mark.parametrize(("taps", "channels", "positions"), [(2, 5, 1), (3, 128, 2), (4, 300, 9), (8, 33, 20)])
def test_a_convolution_matches_torch_and_carries_its_state(taps, channels, positions, isa):
    x, state = torch.randn(2, positions, channels).half(), torch.randn(2, channels, taps).half()
    weight, bias = torch.randn(channels, taps), torch.randn(channels).half()
    for past in None, state:
        inputs = torch.cat([torch.zeros_like(state) if past is None else state, x.mT], -1)
        wanted = conv1d(inputs.float(), weight[:, None], bias.float(), groups=channels)[..., 1:].mT
        wanted = wanted if past is None else wanted * wanted.sigmoid()
        torch.testing.assert_close(convolve(x, weight, bias, past, past is not None), wanted.half())
    assert torch.equal(state, inputs[..., -taps:])


@pytest.mark.parametrize("is_delta_rule", [False, True])
@pytest.mark.parametrize(("rows", "width", "positions"), [(4, 16, 1), (20, 48, 7), (32, 128, 2), (8, 64, 30)])
def test_a_recurrence_follows_its_formula(is_delta_rule, rows, width, positions, isa):
    key_width, value_width = (rows, width) if is_delta_rule else (width, rows)
    queries, keys = torch.randn(2, 2, positions, 2, key_width).bfloat16()
    values, state = torch.randn(2, positions, 6, value_width), torch.randn(2, 6, rows, width)
    decays, rates = -torch.rand(2, positions, 6, 1), torch.rand(2, positions, 6, 1).half()
    found, next_state = recur(state, queries, keys, values, decays, rates, is_delta_rule)
    for at in range(positions):
        query, key = (each[:, at].float().repeat_interleave(3, 1) for each in (queries, keys))
        state = state * decays[:, at, :, None].exp()
        if is_delta_rule:
            query, key = (each / each.norm(dim=-1, keepdim=True) for each in (query, key))
            change = (values[:, at] - torch.einsum("bhk,bhkv->bhv", key, state)) * rates[:, at]
            state = state + key[..., None] * change[..., None, :]
            wanted = torch.einsum("bhk,bhkv->bhv", query, state) / rows**0.5
        else:
            state = state + (values[:, at] * rates[:, at])[..., None] * key[..., None, :]
            wanted = torch.einsum("bhvk,bhk->bhv", state, query)
        assert relative_error(found[:, at], wanted) < 1e-5
    assert relative_error(next_state, state) < 1e-5
    with pytest.raises(ValueError, match="do not fit"):
        recur(state, queries, keys[..., 1:], values, decays, rates, is_delta_rule)


def test_a_nan_in_a_key_reaches_the_queries_that_see_it(isa):
    query, key = torch.randn(2, 1, 1, 6, 16).bfloat16()
    key[0, 0, 3, 2] = torch.nan
    finite = attention(query, key, query, None, True, 1.0).isfinite()
    assert finite[0, :3].all() and not finite[0, 3:].any()


def test_attention_that_the_kernel_cannot_take_is_left_to_torch():
    query, key = torch.randn(2, 4, 1, 32).bfloat16(), torch.randn(2, 2, 6, 32).bfloat16()
    for tensors in [
        (query.float(), key.float(), key.float(), None),
        (query[..., :8], key[..., :8], key[..., :8], None),
        (query, key, key[..., :16], None),
        (query, key, key, torch.randn(2, 1, 1, 6)),
        (query, key, key, torch.rand(1, 6) > 0.2),
    ]:
        assert _native.attention(cpu.isa, 1, *tensors, False, 0.5, 0.0, None) is None
        wanted = scaled_dot_product_attention(*tensors, scale=0.5, enable_gqa=True).transpose(1, 2)
        assert torch.equal(attention(*tensors, False, 0.5), wanted)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", [1, 23, 64, 1000])
def test_a_norm_matches_torch(dtype, width, isa):
    x, weight = (
        (torch.randn(width, 3, 5) * torch.logspace(-3, 3, 5)).to(dtype).movedim(0, 2),
        torch.randn(width).to(dtype),
    )
    wanted = rms_norm(x.float(), [width], weight.float(), 1e-5)
    assert relative_error(normalize(x, weight, 1e-5), wanted) < torch.finfo(dtype).eps / 2
    assert relative_error(normalize(x, weight.float() - 1, 1e-5, 1.0), wanted) < torch.finfo(dtype).eps / 2
    assert normalize(x.float(), weight, 1e-5) is normalize(x, weight.repeat(2), 1e-5) is None


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("table_batches", "width"), [(1, 2), (3, 80), (1, 64)])
def test_a_rotation_matches_transformers(dtype, table_batches, width, isa):
    x = torch.randn(3, 5, 4, width).to(dtype).transpose(1, 2)
    cosines, sines = torch.randn(2, table_batches, 5, width).to(dtype)
    wanted, _ = apply_rotary_pos_emb(x.float(), x.float(), cosines.float(), sines.float())
    assert relative_error(rotate(x, cosines, sines), wanted) < torch.finfo(dtype).eps / 2
    assert rotate(x, cosines[..., 1:], sines[..., 1:]) is rotate(x, cosines.float(), sines) is None


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("rows", [0, 1, 140])
def test_a_feed_forward_matches_its_three_layers(activation, rows, isa):
    gate, up = (random_weight(kinds(100, 256)[name], 1) for name in ("affine4", "act-order"))
    down = random_weight(kinds(40, 256)["zeros4"]).cut_columns(3, 103)
    weights, x = (gate, up, down), torch.randn(2, rows, 256) * torch.logspace(-2, 1.5, rows)[:, None]

    def run(*weights):
        return feed_forward(x, *(it.data for it in weights), *(it.layout.key for it in weights), activation, False)

    gates, ups = (ops.linear(x, weight.data, weight.layout) for weight in (gate, up))
    wanted = ops.linear(ACTIVATIONS[activation](gates) * ups, down.data, down.layout)
    assert ((run(*weights) - wanted).norm(dim=-1) < 1e-5 * wanted.norm(dim=-1)).all()
    with pytest.raises(ValueError, match="do not fit"):
        run(gate, down, up)
