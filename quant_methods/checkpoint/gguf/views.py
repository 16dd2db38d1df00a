"""Stored tensors with one of llama.cpp's conversions undone as they are read."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from quant_methods.checkpoint.tensors import DerivedTensor, StoredTensor

if TYPE_CHECKING:
    import torch


def deinterleaved(tensor: StoredTensor, heads: int, size: int) -> StoredTensor:
    """In each of the first `heads` heads, stored row 2j + h becomes row j + h * size / 2. Packed rows move whole."""
    if not heads:
        return tensor
    return DerivedTensor(tensor.name, tensor.dtype, tensor.shape, partial(_read_deinterleaved, tensor, heads, size))


def minus_one(tensor: StoredTensor) -> StoredTensor:
    return DerivedTensor(tensor.name, "float32", tensor.shape, partial(_read_minus_one, tensor))


def stored_rows(rows: torch.Tensor, heads: int, size: int) -> torch.Tensor:
    """Where the file keeps each of transformers' rows."""
    within, half = rows % size, size // 2
    return (rows - within + 2 * (within % half) + within // half).where(rows < heads * size, rows)


def _read_deinterleaved(tensor: StoredTensor, heads: int, size: int, rows: slice) -> torch.Tensor:
    import torch

    start, stop, _ = rows.indices(tensor.shape[0])
    first = start - start % size
    whole_heads = tensor.read(slice(first, stop + -stop % size))
    return whole_heads.index_select(0, stored_rows(torch.arange(start, stop, device="cpu"), heads, size) - first)


def _read_minus_one(tensor: StoredTensor, rows: slice) -> torch.Tensor:
    return tensor.read(rows).float() - 1
