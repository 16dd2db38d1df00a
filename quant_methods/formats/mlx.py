"""MLX, for N outputs, K inputs, G groups and b bits. In its `affine` mode, weight = scales * code + biases:

weight          uint32 [N, K b / 32]  codes, packed along K
scales, biases  [N, G]

Its other modes hold small floats in `weight`, with uint8 scales.
"""

from __future__ import annotations

from dataclasses import replace

from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.formats.bits import negated, pack_stream, unpack_stream
from quant_methods.formats.reader import Arrays, Blocks, Reader, Tensors
from quant_methods.formats.scaled import MXFP4, MXFP8, NVFP4, ScaledWeight
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import Grouped

FLOAT_MODES = {"mxfp4": MXFP4, "nvfp4": NVFP4, "mxfp8": MXFP8}
MODES = ("affine", *FLOAT_MODES)


def read_mlx(name: str, tensors: Tensors, settings: Settings) -> Reader:
    if isinstance(settings.values.get(name.lower()), dict):
        settings = settings.section(name.lower())
    mode = settings.choice("mode", MODES)
    if mode == "affine":
        return MlxWeight(name, tensors, settings)
    return ScaledWeight(name, tensors, replace(FLOAT_MODES[mode], scale="scales"))


class MlxWeight(Reader):
    def __init__(self, name: str, tensors: Tensors, settings: Settings) -> None:
        super().__init__(name)
        self.bits, self.group_size = settings.get("bits", 4), settings.get("group_size", 64)
        rows, words = self.claim(tensors, "weight", ("uint32",), (None, None)).shape
        scales = self.claim(tensors, "scales", FLOAT_DTYPES, (rows, None))
        self.claim(tensors, "biases", (scales.dtype,), scales.shape)
        self.shape = (rows, scales.shape[1] * self.group_size)
        self.format = f"MLX {self.bits}-bit"
        if self.shape[1] * self.bits != 32 * words or not 1 <= self.bits <= 8:
            raise self.misshapen(f"groups of {self.group_size} codes of {self.bits} bits")

    def describe(self) -> Part:
        return Part(Grouped(*self.shape, self.bits, self.group_size, self.tensor("scales").dtype, has_minimum=True))

    def decode(self) -> Blocks:
        yield 0, {"scales": self.read("scales"), "minimums": negated(self.read("biases"))}
        for rows in self.row_blocks():
            yield rows.start, {"codes": unpack_stream(self.read("weight", rows), self.bits)}

    def encode(self, fields: Arrays) -> Arrays:
        codes = pack_stream(fields["codes"], self.bits)
        return {"weight": codes, "scales": fields["scales"], "biases": negated(fields["minimums"])}
