"""Narrow codes in bytes. NumPy does this work: it has unsigned words, and `qx inspect` must not import torch."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array


class Stream(NamedTuple):
    """Rows of codes that are still packed, end to end and lowest bit first."""

    words: Array
    bits: int

    def unpacked(self, count: int) -> Array:
        return unpack_stream(self.words, self.bits)[:, :count]


def as_bytes(words: Array) -> Array:
    return np.ascontiguousarray(words).view(np.uint8)


def pad_last(values: Array, length: int) -> Array:
    """The last axis filled up with zeros."""
    missing = length - values.shape[-1]
    return np.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, missing)]) if missing else values


def unpack_stream(words: Array, bits: int) -> Array:
    """The codes that lie end to end along the last axis, lowest bit first, one to a byte."""
    stream = as_bytes(words)
    if bits == 8:
        return stream
    if 8 % bits == 0:
        spread = stream.astype(f"u{8 // bits}")
    else:
        runs = pad_last(stream, -(-stream.shape[-1] // bits) * bits).reshape(*stream.shape[:-1], -1, bits)
        spread = pad_last(runs, 8).view(np.uint64)[..., 0]
    for shift, mask in reversed(_halvings(spread.itemsize, bits)):
        low = spread & mask
        spread ^= low
        spread <<= shift
        spread |= low
    return spread.view(np.uint8)[..., : stream.shape[-1] * 8 // bits]


def pack_stream(codes: Array, bits: int, word_size: int = 1) -> Array:
    """The inverse of `unpack_stream`, filled up with zeros to whole words of `word_size` bytes."""
    nbytes = -(-codes.shape[-1] * bits // (8 * word_size)) * word_size
    lanes = 8 // bits if 8 % bits == 0 else 8
    merged = as_bytes(pad_last(codes, -(-codes.shape[-1] // lanes) * lanes)).view(f"u{lanes}")
    for shift, mask in _halvings(lanes, bits):
        low = merged & mask
        merged = low | (merged ^ low) >> shift
    stream = merged[..., None].view(np.uint8)[..., : lanes * bits // 8].reshape(*codes.shape[:-1], -1)
    return as_bytes(pad_last(stream[..., :nbytes], nbytes)).view(f"u{word_size}")


@cache
def _halvings(lanes: int, bits: int) -> tuple[tuple[int, int], ...]:
    """The steps that merge a word of one code a byte: how far each upper half moves, and what stays in place."""
    count, steps = 1, []
    while count < lanes:
        mask = sum(((1 << count * bits) - 1) << 8 * start for start in range(0, lanes, 2 * count))
        steps.append((count * (8 - bits), mask))
        count *= 2
    return tuple(steps)


def unpack_planes(words: Array, bits: int) -> Array:
    """GPTQModel's planar layout: 32 codes are split into planes of 4, 2 and 1 bits, each of them a stream."""
    runs = as_bytes(words).reshape(len(words), -1, 4 * bits)
    planes = [unpack_stream(runs[..., 4 * low : 4 * (low + width)], width) << low for width, low in _planes(bits)]
    return np.bitwise_or.reduce(planes).reshape(len(words), -1)


def pack_planes(codes: Array, bits: int, word_size: int = 4) -> Array:
    runs = pad_last(codes, -(-codes.shape[1] // 32) * 32).reshape(len(codes), -1, 32)
    planes = [pack_stream((runs >> low) & ((1 << width) - 1), width) for width, low in _planes(bits)]
    return np.concatenate(planes, 2).reshape(len(codes), -1).view(f"u{word_size}")


def _planes(bits: int) -> list[tuple[int, int]]:
    return [(width, bits & -2 * width) for width in (8, 4, 2, 1) if bits & width]


def negated(floats: Array) -> Array:
    """For the bits of floats of any width."""
    return floats ^ (1 << 8 * floats.itemsize - 1)


def as_float32(floats: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return (floats.astype(np.uint32) << 16).view(np.float32)
    return floats.view(dtype).astype(np.float32)
