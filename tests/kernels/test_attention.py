import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from quant_methods.kernels.cpu.attention import accepts, attention
from tests.corpus import relative_error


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


def test_what_the_kernel_cannot_take_is_left_to_torch():
    query = torch.zeros(2, 4, 1, 32).bfloat16()
    assert not accepts(query.float(), query.float(), query.float(), None)
    assert not accepts(query, query[:, :3], query[:, :3], None)
    assert not accepts(query, query, query[..., :16], None)
    assert not accepts(query, query, query, torch.zeros(2, 1, 1, 1))
    assert not accepts(query, query, query, torch.ones(2, 1, 1, 5, dtype=torch.bool))
