"""Attention for 16-bit models. torch's own takes longer than all the weights do, once a prompt has a few hundred tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from quant_methods.kernels import cpu
from quant_methods.kernels.cpu import _native

FEW_QUERIES = 8  # with more, a CPU that multiplies bfloat16 does better in torch


def accepts(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether `attention` can take these [batch, heads, positions, width] tensors, and is the faster."""
    dtype = query.dtype
    if dtype not in (torch.bfloat16, torch.float16) or key.dtype is not dtype or value.dtype is not dtype:
        return False
    if not (query.is_cpu and key.is_cpu and value.is_cpu and query.ndim == key.ndim == 4 and key.shape == value.shape):
        return False
    (batches, heads, queries, width), (key_batches, key_heads, keys, key_width) = query.shape, key.shape
    if key_batches != batches or key_width != width or width % 16 or not key_heads or heads % key_heads:
        return False
    if mask is not None:
        fits = mask.ndim == 4 and mask.shape[0] in (1, batches) and mask.shape[1] in (1, heads)
        if not (fits and mask.is_cpu and mask.dtype is torch.bool and mask.shape[2:] == (queries, keys)):
            return False
    return cpu.isa > 0 and (not cpu.FAST_BFLOAT16 or queries <= FEW_QUERIES)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """As `scaled_dot_product_attention`, but the result is [batch, positions, heads, width]. See `accepts`."""
    batches, heads, queries, width = query.shape
    query, key, value = _with_contiguous_rows(query), _with_contiguous_rows(key), _with_contiguous_rows(value)
    if mask is not None:
        mask = _with_contiguous_rows(mask).expand(batches, heads, -1, -1)
    out = query.new_empty(batches, queries, heads, width)
    tensors = _place(query), _place(key), _place(value), (0, 0, 0, 0) if mask is None else _place(mask)
    sizes = batches, heads, key.shape[1], queries, key.shape[2], width
    _native.attention(cpu.isa, torch.get_num_threads(), cpu.CODES[out.dtype], *tensors, out.data_ptr(), sizes, causal, scale)
    return out


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _place(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), *tensor.stride()


@torch.library.custom_op("qx::attention", mutates_args=(), device_types="cpu")
def traced_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    return attention(query, key, value, mask, causal, scale)


@traced_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    return query.new_empty(query.transpose(1, 2).shape)
