"""Paged attention. The signatures are those of `vllm._cpu_ops`, and a cache is [blocks, heads, block size, width]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qx.cpu_setup.attention import Attention
from qx.cpu_setup.recurrent import requests

__all__ = [
    "cpu_attention_with_kv_cache",
    "cpu_attn_get_scheduler_metadata",
    "cpu_attn_reshape_and_cache",
    "mla_decode_kvcache_cpu",
]


def cpu_attn_get_scheduler_metadata(**_: Any) -> None:
    return None


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, places: Tensor, isa: str, **_: Any
) -> None:
    listed, block_size = places.tolist(), key_cache.shape[2]
    if len(listed) == 1 and listed[0] >= 0:  # a lone decoding request, where each small operation counts
        block, offset = divmod(listed[0], block_size)
        key_cache[block, :, offset] = key[0]
        value_cache[block, :, offset] = value[0]
        return
    live = (places >= 0).nonzero()[:, 0]
    places = places[live]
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
    scheduler_metadata: dict[int, list[tuple[int, int]]] | None = None,
    **_: Any,
) -> None:
    attend = Attention(scale, causal, sliding_window, softcap, s_aux, alibi_slopes)
    lengths, tables, block_size = seq_lens.tolist(), block_table.tolist(), key_cache.shape[2]
    for index, tokens in requests(query_start_loc):
        length = lengths[index]
        blocks = tables[index][: -(-length // block_size)]
        keys, values = _gather(key_cache, blocks, length), _gather(value_cache, blocks, length)
        spans = scheduler_metadata.get(index, ()) if scheduler_metadata else ()
        output[tokens] = attend(query[tokens], keys, values, spans)


def mla_decode_kvcache_cpu(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, lengths: Tensor
) -> None:
    """Latent attention has one key head, whose first channels are also the values."""
    for index, (table, length) in enumerate(zip(block_table.tolist(), lengths.tolist(), strict=False)):
        keys = _gather(cache[:, None], table[: -(-length // cache.shape[1])], length)[0].float()
        shares = (query[index].float() @ keys.T * scale).softmax(-1)
        out[index] = shares @ keys[:, : out.shape[-1]]


def compute_slot_mapping(starts: Tensor, positions: Tensor, table: Tensor, output: Tensor, block_size: int) -> None:
    """Where an encoder's keys go in its scratch cache."""
    owners = torch.repeat_interleave(starts.diff().long())
    offsets = torch.arange(len(owners)) - starts[owners]
    output[: len(owners)] = table[owners, offsets // block_size] * block_size + offsets % block_size


def note_image_spans(build: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM's CPU backend drops them, and would attend causally within a picture. Models know them by this name."""
    metadata = build(builder, *args, **kwargs)
    common = kwargs.get("common_attn_metadata") or args[1]
    metadata.mm_prefix_range = common.mm_req_doc_ranges
    return metadata


def pass_image_spans(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """In the one argument of the operator that is the platform's own."""
    metadata = args[6]
    if metadata is not None:
        metadata.scheduler_metadata = metadata.mm_prefix_range
    return forward(*args, **kwargs)


def _gather(cache: Tensor, blocks: list[int], length: int) -> Tensor:
    """A request's keys or values, as [heads, length, width]."""
    joined = cache[blocks[0]] if len(blocks) == 1 else torch.cat([cache[block] for block in blocks], 1)
    return joined[:, :length]
