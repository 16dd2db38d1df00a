"""Symmetric 4-bit codes in the Marlin kernel's own layout, for K inputs, N outputs and G groups:

B  int32 [K/16, 2N]  codes, in the order that a warp's tensor-core fragments take them; AutoAWQ names it qweight
s  float16 [G, N]    scales, shuffled within each 64 outputs (32 if G is 1); AutoAWQ names it scales

The layout is explained by Frantar et al. (arXiv:2408.11743).
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy import ndarray as Array

from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.formats.affine import Affine, AffineReader
from quant_methods.formats.bits import pack_stream, unpack_stream
from quant_methods.formats.reader import Arrays, Tensors

# The nibbles of 16 inputs by 64 outputs are an array [a 8, b 4, c 4, d 2, e 2, f 2],
# which holds output 16c + 8e + a and input 8f + 2b + d.
TILE = (8, 4, 4, 2, 2, 2)
AXES = (1, 4, 6, 2, 0, 7, 3, 5)  # from [K/16, N/64, *TILE] to outputs, then inputs


class MarlinWeight(AffineReader):
    format = "Marlin 4-bit"
    bits = 4

    def __init__(self, name: str, tensors: Tensors, settings: Settings, codes: str = "B", scales: str = "s") -> None:
        super().__init__(name)
        self.code_suffix, self.scale_suffix = codes, scales
        tiles, words = self.claim(tensors, codes, ("int32",), (None, None)).shape
        self.groups = self.claim(tensors, scales, FLOAT_DTYPES, (None, words // 2)).shape[0]
        self.shape = (words // 2, 16 * tiles)
        if words % 128 or settings.get("bits", 4) != 4:
            raise self.misshapen("Marlin's tiles of 64 outputs at 4 bits")
        self.group_size = self.fit_group_size(settings.get("group_size", 0), corroborated=False)
        if self.key("workspace") in tensors:  # the kernel's scratch space, which early writers saved
            self.claim(tensors, "workspace", ())
            self.keep("workspace")

    def _shuffle(self, scales: Array) -> Array:
        """Its own inverse."""
        return scales.reshape((-1, 4, 4, 2) if self.groups == 1 else (-1, 8, 8)).swapaxes(1, 2).reshape(self.groups, -1)

    def read_codes(self) -> Iterator[tuple[int, Array]]:
        words = self.read(self.code_suffix)
        for rows in self.row_blocks(64):
            nibbles = unpack_stream(words[:, 2 * rows.start : 2 * rows.stop], 4).reshape(len(words), -1, *TILE)
            yield rows.start, nibbles.transpose(AXES).reshape(-1, self.shape[1])

    def read_scales(self) -> Array:
        return self._shuffle(self.read(self.scale_suffix)).T

    def read_zeros(self) -> Array:
        return np.array(8)

    def write(self, weight: Affine) -> Arrays:
        stored = (self.shape[1] // 16, self.shape[0] // 64, *TILE)
        nibbles = weight.codes.reshape([stored[axis] for axis in AXES]).transpose(np.argsort(AXES))
        return {
            self.code_suffix: pack_stream(nibbles.reshape(-1), 4),
            self.scale_suffix: self._shuffle(weight.scales.T),
        }
