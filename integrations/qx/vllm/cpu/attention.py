"""Paged attention. The signatures are those of `vllm._cpu_ops`, and a cache is [blocks, heads, block size, width]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

__all__ = ["cpu_attention_with_kv_cache", "cpu_attn_get_scheduler_metadata", "cpu_attn_reshape_and_cache"]


def cpu_attn_get_scheduler_metadata(**_: Any) -> None:
    return None


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, places: Tensor, isa: str, **_: Any
) -> None:
    live = (places >= 0).nonzero()[:, 0]
    places, block_size = places[live], key_cache.shape[2]
    blocks, offsets = places // block_size, places % block_size
    key_cache[blocks, :, offsets] = key[live]
    value_cache[blocks, :, offsets] = value[live]


def cpu_attention_with_kv_cache(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    sliding_window: int,
    block_table: Tensor,
    alibi_slopes: Tensor | None,
    softcap: float,
    s_aux: Tensor | None,
    **_: Any,
) -> None:
    if not causal or alibi_slopes is not None:
        raise NotImplementedError("qx's CPU platform has only causal attention, without ALiBi")
    starts, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for start, stop, length, table in zip(starts, starts[1:], seq_lens.tolist(), block_table.tolist(), strict=False):
        if start == stop:
            continue
        blocks = table[: -(-length // block_size)]
        keys, values = _gather(key_cache, blocks, length), _gather(value_cache, blocks, length)
        count, (kv_heads, _length, width) = stop - start, keys.shape
        # The query heads that share a key head become further rows of one product.
        queries = query[start:stop].transpose(0, 1).reshape(kv_heads, -1, width).float()
        mask = None
        if count > 1 or 0 < sliding_window < length:
            age = torch.arange(length - count, length)[:, None] - torch.arange(length)
            mask = (age >= 0) & (age < (sliding_window if sliding_window > 0 else length))
            mask = mask.repeat(queries.shape[1] // count, 1)
        if softcap or s_aux is not None:
            scores = queries @ keys.mT * scale
            scores = torch.tanh(scores / softcap) * softcap if softcap else scores
            scores = scores if mask is None else scores.where(mask, -torch.inf)
            if s_aux is not None:  # each head's sink takes its share of the attention, and has no value
                scores = torch.cat([scores, s_aux.float().repeat_interleave(count).view(kv_heads, -1, 1)], -1)
            mixed = scores.softmax(-1)[..., :length] @ values
        else:
            mixed = scaled_dot_product_attention(queries[None], keys[None], values[None], mask, scale=scale)
        output[start:stop] = mixed.reshape(-1, count, values.shape[-1]).transpose(0, 1)


def _gather(cache: Tensor, blocks: list[int], length: int) -> Tensor:
    """A request's keys or values, as float32 [heads, length, width]."""
    joined = cache[blocks[0]] if len(blocks) == 1 else torch.cat([cache[block] for block in blocks], 1)
    return joined[:, :length].float()
