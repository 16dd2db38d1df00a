"""GPTQ in BitBLAS's own layout, for N outputs, K inputs, G groups and b bits (2 or 4):

qweight          int8 [N, K b / 8]  codes; interleaved within each 32 bits if the scales are float16
scales           [N, G]
zeros or qzeros  int8 [G, N b / 8]  zero points as they are, packed along N; empty if symmetric
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy import ndarray as Array

from quant_methods.checkpoint.settings import Settings
from quant_methods.errors import CheckpointError
from quant_methods.formats.affine import Affine, AffineReader
from quant_methods.formats.bits import pack_stream, unpack_stream
from quant_methods.formats.reader import Arrays, Tensors

# Where in a word each of its inputs lies.
POSITIONS = {4: (0, 4, 1, 5, 2, 6, 3, 7), 2: (0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15)}


class BitblasWeight(AffineReader):
    def __init__(self, name: str, tensors: Tensors, settings: Settings) -> None:
        super().__init__(name)
        self.bits = settings.get("bits", 0)
        if self.bits not in POSITIONS or settings.get("desc_act", False):
            raise CheckpointError(f"{name}: BitBLAS's layout is supported with bits 2 or 4, and without desc_act")
        rows, nbytes = self.claim(tensors, "qweight", ("int8",), (None, None)).shape
        scales = self.claim(tensors, "scales", ("float16", "bfloat16"), (rows, None))
        self.shape, self.groups = (rows, nbytes * 8 // self.bits), scales.shape[1]
        self.format = f"BitBLAS {self.bits}-bit"
        self.group_size = self.fit_group_size(settings.get("group_size", 0), corroborated=False)
        if nbytes % 4:
            raise self.misshapen("rows of whole 32-bit words")
        self.positions = np.array(POSITIONS[self.bits]) if scales.dtype == "float16" else np.arange(32 // self.bits)

        self.zeros = "zeros" if self.key("zeros") in tensors else "qzeros"
        stored = tensors.get(self.key(self.zeros))
        self.symmetric = settings.get("sym", True) and not (stored and stored.nbytes)
        if not self.symmetric:
            self.claim(tensors, self.zeros, ("int8",), (self.groups, rows * self.bits // 8))
        elif stored:
            self.tensors[self.key(self.zeros)] = stored
            self.keep(self.zeros)

    def _gather(self, codes: Array, positions: Array) -> Array:
        return codes.reshape(-1, len(positions)).take(positions, axis=1).reshape(codes.shape)

    def read_codes(self) -> Iterator[tuple[int, Array]]:
        for rows in self.row_blocks():
            yield rows.start, self._gather(unpack_stream(self.read("qweight", rows), self.bits), self.positions)

    def read_scales(self) -> Array:
        return self.read("scales")

    def read_zeros(self) -> Array:
        return np.array(1 << self.bits - 1) if self.symmetric else unpack_stream(self.read(self.zeros), self.bits).T

    def write(self, weight: Affine) -> Arrays:
        codes = pack_stream(self._gather(weight.codes, np.argsort(self.positions)), self.bits)
        return {"qweight": codes, "scales": weight.scales, self.zeros: pack_stream(weight.zeros.T, self.bits)}
