import random

import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from quant_methods.kernels import cpu, ops
from quant_methods.kernels.cpu import _native
from quant_methods.kernels.cpu.layers import attention, feed_forward, normalize, rotate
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
        (query, key, key, torch.randn(2, 1, 1, 6).bfloat16()),
        (query, key, key, torch.rand(1, 6) > 0.2),
    ]:
        assert _native.attention(cpu.isa, 1, *tensors, False, 0.5) is None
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
    assert normalize(x, weight.float(), 1e-5) is normalize(x, weight.repeat(2), 1e-5) is None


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
