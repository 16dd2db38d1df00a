"""Where a field's values lie in a block of bytes. One description serves both reading and writing.

`get` takes uint8 [blocks, bytes] and gives uint8 [blocks, values]. `put` adds such values to zeroed blocks.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from quant_methods.formats.bits import pack_stream, unpack_stream


def _copy(source: Array) -> Array:
    """Moves each row as one item, several times faster than a loop over a few bytes."""
    return source.view(f"V{source.shape[1]}").copy().view(np.uint8)


@dataclass(frozen=True)
class Runs:
    """`count` bytes from `start`. Each `run` gives its lowest `width` bits first, then the next, and so on."""

    start: int
    count: int
    width: int = 8
    run: int = 1
    shift: int = 0  # where these bits go in the value

    def get(self, blocks: Array) -> Array:
        source = _copy(blocks[:, self.start : self.start + self.count])
        if self.run == 1:
            values = unpack_stream(source, self.width)
            return values * np.uint8(1 << self.shift) if self.shift else values
        words, item = source.reshape(-1).view(np.uint32), f"V{self.run}"
        mask = 0x01010101 * ((1 << self.width) - 1) << self.shift
        runs = np.empty((source.size // self.run, 8 // self.width), item)
        for index in range(8 // self.width):
            distance = self.shift - index * self.width
            moved = words << distance if distance >= 0 else words >> -distance
            moved &= mask
            runs[:, index] = moved.view(item)
        return runs.view(np.uint8).reshape(len(blocks), -1)

    def put(self, blocks: Array, values: Array) -> None:
        packed = self._packed(np.ascontiguousarray(values, np.uint8)).reshape(len(blocks), -1)
        blocks[:, self.start : self.start + self.count].view(f"V{self.count}")[:] = packed.view(f"V{self.count}")

    def _packed(self, values: Array) -> Array:
        if self.width == 8:
            return values
        if self.run == 1:
            return pack_stream((values >> self.shift) & ((1 << self.width) - 1), self.width)
        runs = values.reshape(-1).view(f"V{self.run}").reshape(-1, 8 // self.width)
        mask = 0x01010101 * ((1 << self.width) - 1) << self.shift
        words = np.zeros(len(runs) * self.run // 4, np.uint32)
        for index in range(8 // self.width):
            distance = index * self.width - self.shift
            moved = runs[:, index].copy().view(np.uint32) & mask
            words |= moved << distance if distance >= 0 else moved >> -distance
        return words.view(np.uint8)


class Picks:
    """Values of `width` bits, each at its own position, counted in bits. Values may share a position."""

    def __init__(self, positions: Iterable[int], width: int, shift: int = 0) -> None:
        self.bytes, offsets = np.divmod(list(positions), 8)
        self.offsets = offsets.astype(np.uint8)[:, None]
        self.mask, self.shift = (1 << width) - 1, shift
        self.straddles = bool((offsets + width > 8).any())

    def get(self, blocks: Array) -> Array:
        picked = blocks.T[self.bytes]
        if self.straddles:
            picked = picked | blocks.T[np.minimum(self.bytes + 1, blocks.shape[1] - 1)].astype(np.uint16) << 8
        return (((picked >> self.offsets) & self.mask) << self.shift).astype(np.uint8, copy=False).T

    def put(self, blocks: Array, values: Array) -> None:
        moved = ((values.T >> self.shift) & self.mask).astype(np.uint16) << self.offsets
        for byte, window in zip(self.bytes, moved, strict=True):
            blocks[:, byte] |= window.astype(np.uint8)
            if self.straddles and byte + 1 < blocks.shape[1]:
                blocks[:, byte + 1] |= (window >> 8).astype(np.uint8)


@dataclass(frozen=True)
class Joined:
    """The values of one description, then those of the next."""

    first: Place
    second: Place
    first_count: int

    def get(self, blocks: Array) -> Array:
        return np.concatenate([self.first.get(blocks), self.second.get(blocks)], 1)

    def put(self, blocks: Array, values: Array) -> None:
        self.first.put(blocks, values[:, : self.first_count])
        self.second.put(blocks, values[:, self.first_count :])


@dataclass(frozen=True)
class Merged:
    """Values whose low and high bits lie apart."""

    low: Place
    high: Place

    def get(self, blocks: Array) -> Array:
        return self.low.get(blocks) | self.high.get(blocks)

    def put(self, blocks: Array, values: Array) -> None:
        self.low.put(blocks, values)
        self.high.put(blocks, values)


@dataclass(frozen=True)
class Flipped:
    """The top bit of every `stride`-th byte inverted: this negates a float, and adds 128 to a signed byte."""

    inner: Place
    stride: int = 1

    def get(self, blocks: Array) -> Array:
        return self._flip(self.inner.get(blocks))

    def put(self, blocks: Array, values: Array) -> None:
        self.inner.put(blocks, self._flip(values))

    def _flip(self, values: Array) -> Array:
        return (values.view(f"u{self.stride}") ^ (1 << 8 * self.stride - 1)).view(np.uint8)


@dataclass(frozen=True)
class ParitySigns:
    """Seven stored sign bits stand for eight, the last of which makes the number of minus signs even."""

    sevens: Picks

    def get(self, blocks: Array) -> Array:
        return unpack_stream(_WITH_PARITY[self.sevens.get(blocks)], 1)

    def put(self, blocks: Array, values: Array) -> None:
        self.sevens.put(blocks, pack_stream(values, 1))


_WITH_PARITY = np.array([signs | signs.bit_count() % 2 << 7 for signs in range(128)], np.uint8)


@dataclass(frozen=True)
class Trits:
    """`count` bytes, each a fraction of 256 in base 3. Their first digits come first, then their second, and so on."""

    start: int
    count: int
    digits: int

    def get(self, blocks: Array) -> Array:
        source = _copy(blocks[:, self.start : self.start + self.count])
        fractions = np.concatenate([source * np.uint8(3**digit) for digit in range(self.digits)], 1)
        return (fractions > 85).view(np.uint8) + (fractions > 170).view(np.uint8)

    def put(self, blocks: Array, values: Array) -> None:
        digits = values.reshape(len(blocks), self.digits, self.count).astype(np.uint16)
        number = np.add.reduce([digits[:, digit] * 3 ** (4 - digit) for digit in range(self.digits)])
        blocks[:, self.start : self.start + self.count] = (number * 256 + 242) // 243


Place = Runs | Picks | Joined | Merged | Flipped | ParitySigns | Trits
