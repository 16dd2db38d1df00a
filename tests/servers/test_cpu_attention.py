"""The CPU platform's paged attention, against the definition."""

import pytest
import torch

from qx.cpu_setup.vllm.attention import cpu_attention_with_kv_cache, cpu_attn_reshape_and_cache

HEADS, KV_HEADS, WIDTH, BLOCK = 6, 2, 16, 4


def attend(query, keys, values, window, softcap, sinks):
    """For the last position."""
    keys, values = (cached[-window if window > 0 else 0 :].repeat_interleave(3, 1) for cached in (keys, values))
    scores = torch.einsum("hd,thd->ht", query, keys) * 0.4
    shares = ((scores / softcap).tanh() * softcap if softcap else scores).exp()
    total = shares.sum(-1) + (0 if sinks is None else sinks.exp())
    return torch.einsum("ht,thd->hd", shares / total[:, None], values)


@pytest.mark.parametrize("sinks", [None, torch.linspace(-1, 2, HEADS)])
@pytest.mark.parametrize("softcap", [0, 1.5])
@pytest.mark.parametrize("window", [-1, 5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_prefill_continuation_and_decode_in_one_batch(window, softcap, sinks, dtype, tolerance):
    lengths, counts = [7, 11, 10, 1, 3], [7, 4, 1, 1, 1]
    table = torch.randperm(15).view(5, 3)
    key_cache, value_cache = torch.full((2, 15, KV_HEADS, BLOCK, WIDTH), torch.nan, dtype=dtype)
    queries, wanted = [], []
    for blocks, length, count in zip(table, lengths, counts, strict=True):
        keys, values = torch.randn(2, length, KV_HEADS, WIDTH).to(dtype)
        places = blocks[torch.arange(length) // BLOCK] * BLOCK + torch.arange(length) % BLOCK
        cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, places, "vec")
        for seen in range(length - count + 1, length + 1):
            queries.append(torch.randn(HEADS, WIDTH).to(dtype))
            wanted.append(
                attend(queries[-1].float(), keys[:seen].float(), values[:seen].float(), window, softcap, sinks)
            )

    output = torch.empty(len(queries), HEADS, WIDTH)
    cpu_attention_with_kv_cache(
        query=torch.stack(queries),
        key_cache=key_cache,
        value_cache=value_cache,
        output=output,
        query_start_loc=torch.tensor([0, *counts]).cumsum(0),
        seq_lens=torch.tensor(lengths),
        scale=0.4,
        causal=True,
        sliding_window=window,
        block_table=table,
        alibi_slopes=None,
        softcap=softcap,
        s_aux=sinks,
    )
    torch.testing.assert_close(output, torch.stack(wanted), atol=tolerance, rtol=0)
