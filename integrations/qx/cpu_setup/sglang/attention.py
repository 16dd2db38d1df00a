"""The operators of SGLang's `intel_amx` backend. A cache is [slots, heads, width], and `table` has each request's."""

from __future__ import annotations

import torch
from torch import Tensor

from qx.cpu_setup.attention import Attention

__all__ = ["decode_attention_cpu", "extend_attention_cpu"]


def extend_attention_cpu(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    out: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_scale: float,
    value_scale: float,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    counts: Tensor,
    starts: Tensor,
    largest_count: int,
    scale: float,
    softcap: float,
    is_cross_attention: bool,
    window: int,
    encoder_lengths: Tensor | None,
    sinks: Tensor | None,
    trees: Tensor | None,
    causal: bool,
) -> None:
    _check(key_cache, encoder_lengths)
    attend = Attention(scale, causal, window, softcap, sinks)
    batch = zip(rows.tolist(), lengths.tolist(), counts.tolist(), starts.tolist(), strict=True)
    for index, (row, length, count, start) in enumerate(batch):
        tokens = slice(start, start + count)
        # Latent attention's fresh keys have another form than its cache, and an encoder caches none.
        if key is not None and value is not None and count == length:
            keys = key[tokens].reshape(count, -1, query.shape[-1]).transpose(0, 1)
            values = value[tokens].reshape(count, -1, out.shape[-1]).transpose(0, 1)
        else:
            keys, values = _gather(key_cache, value_cache, table[row, :length])
        tree = None if trees is None else trees.flatten()[index * count**2 :][: count**2].view(count, count)
        out[tokens] = attend(query[tokens], keys, values, tree=tree)


def decode_attention_cpu(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_scale: float,
    value_scale: float,
    out: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    places: Tensor,
    scratch: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    scale: float,
    softcap: float,
    is_cross_attention: bool,
    window: int,
    encoder_lengths: Tensor | None,
    sinks: Tensor | None,
) -> None:
    _check(key_cache, encoder_lengths)
    if key is not None and value is not None:
        key_cache[places] = key.view(-1, *key_cache.shape[1:])
        value_cache[places] = value.view(-1, *value_cache.shape[1:])
    attend = Attention(scale, softcap=softcap, sinks=sinks)
    for index, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        first = max(length - window, 0) if window > 0 else 0
        keys, values = _gather(key_cache, value_cache, table[row, first:length])
        out[index : index + 1] = attend(query[index : index + 1], keys, values)


def _gather(key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    return key_cache.index_select(0, slots).transpose(0, 1), value_cache.index_select(0, slots).transpose(0, 1)


def _check(cache: Tensor, encoder_lengths: Tensor | None) -> None:
    if encoder_lengths is not None or cache.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise NotImplementedError("qx's CPU set-up has neither cross-attention nor an FP8 key-value cache")
