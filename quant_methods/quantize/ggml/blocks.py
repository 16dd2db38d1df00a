"""The block types that qx makes, between their bytes and the form that rounding works on.

    codes   uint8 [rows, columns]       the number of each weight's level, from the lowest
    grids   float32 [rows, groups, 4]   the block's scale and minimum, and the group's multiples of the two

A weight is scale * multiple * level - minimum * multiple.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from quant_methods.formats.bits import as_bytes
from quant_methods.formats.ggml import SPECS, TYPES
from quant_methods.weights.matrices import E2M1, IQ4


@dataclass(frozen=True)
class BlockFormat:
    name: str
    low: int = 0  # of the integer levels
    high: int = 0
    sub_low: int = 1  # of a group's multiples
    sub_high: int = 1
    table: tuple[float, ...] = ()  # the level of each stored code, if they are not integers

    @property
    def group(self) -> int:
        return SPECS[self.name].matrix["group_size"]

    @property
    def block(self) -> int:
        return TYPES[self.name].weights

    @property
    def bits(self) -> float:
        return 8 * TYPES[self.name].nbytes / self.block

    @property
    def has_minimum(self) -> bool:
        return "minimums" in SPECS[self.name].places

    @property
    def has_power_scale(self) -> bool:
        return self.name == "mxfp4"

    @property
    def levels(self) -> Array:
        return np.array(sorted(set(self.table)) or range(self.low, self.high + 1), np.float32)

    @property
    def stored_levels(self) -> Array:
        matrix = SPECS[self.name].matrix
        return np.array(self.table or np.arange(2 ** matrix["bits"]) - matrix.get("zero", 0), np.float32)

    def pack(self, codes: Array, grids: Array) -> Array:
        """uint8 [rows, bytes]."""
        stored_codes = (self.levels[:, None] == self.stored_levels).argmax(1).astype(np.uint8)
        units = grids[:, :: self.block // self.group]
        if not np.abs(grids).max() <= np.finfo(np.float32 if self.has_power_scale else np.float16).max:
            raise OverflowError(f"too large for the scales of {self.name.upper()}")
        fields = {"codes": stored_codes[codes] if self.has_power_scale else codes + stored_codes[0]}
        if self.has_power_scale:
            fields["scales"] = (units[..., 0].view(np.uint32) >> 23).astype(np.uint8)
        else:
            fields["scales"] = units[..., 0].astype(np.float16)
        if self.has_minimum:
            fields["minimums"] = units[..., 1].astype(np.float16)
        if self.block > self.group:
            fields["subscales"] = (grids[..., 2] - self.sub_low).astype(np.uint8)
            fields["subminimums"] = grids[..., 3].astype(np.uint8)
        blocks = np.zeros((codes.size // self.block, TYPES[self.name].nbytes), np.uint8)
        for name, place in SPECS[self.name].places.items():
            place.put(blocks, as_bytes(fields[name]).reshape(len(blocks), -1))
        return blocks.reshape(len(codes), -1)

    def grids(self, rows: Array) -> Array:
        """Of uint8 [rows, bytes]."""
        count = self.block // self.group
        grids = np.ones((rows.size // TYPES[self.name].nbytes, count, 4), np.float32)
        if self.has_power_scale:
            grids[..., 0] = np.ldexp(np.float32(1), self._field(rows, "scales").astype(np.int32) - 127)
        else:
            grids[..., 0] = self._field(rows, "scales").view(np.float16)
        grids[..., 1] = self._field(rows, "minimums").view(np.float16) if self.has_minimum else 0
        if count > 1:
            grids[..., 2] = self._field(rows, "subscales").astype(np.float32) + self.sub_low
            grids[..., 3] = self._field(rows, "subminimums") if self.has_minimum else 0
        return grids.reshape(len(rows), -1, 4)

    def values(self, rows: Array) -> Array:
        """float32 [rows, columns] of uint8 [rows, bytes]."""
        grids = self.grids(rows)
        levels = self.stored_levels[self._field(rows, "codes")].reshape(len(rows), -1, self.group)
        scales, minimums = grids[..., 0] * grids[..., 2], grids[..., 1] * grids[..., 3]
        return (levels * scales[..., None] - minimums[..., None]).reshape(len(rows), -1)

    def _field(self, rows: Array, name: str) -> Array:
        return as_bytes(SPECS[self.name].places[name].get(rows.reshape(-1, TYPES[self.name].nbytes)))


FORMATS = {
    format.name: format
    for format in (
        BlockFormat("q4_0", -8, 7),
        BlockFormat("q4_1", 0, 15),
        BlockFormat("q5_0", -16, 15),
        BlockFormat("q5_1", 0, 31),
        BlockFormat("q8_0", -127, 127),  # ggml never writes -128, which its kernels could not negate
        BlockFormat("q2_k", 0, 3, 0, 15),
        BlockFormat("q3_k", -4, 3, -32, 31),
        BlockFormat("q4_k", 0, 15, 0, 63),
        BlockFormat("q5_k", 0, 31, 0, 63),
        BlockFormat("q6_k", -32, 31, -128, 127),
        BlockFormat("iq4_nl", table=IQ4),
        BlockFormat("iq4_xs", sub_low=-32, sub_high=31, table=IQ4),
        BlockFormat("mxfp4", table=E2M1),
    )
}
