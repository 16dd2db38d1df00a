"""EXL3, for K inputs and N outputs (both padded to multiples of 128) and b bits a weight:

trellis      int16 [K/16, N/16, 16 b]   one ring of bits for each tile
suh, svh     float16 [K], [N]           input and output scales; or su, sv int16 [K/16], [N/16], a sign bit each
mcg or mul1  int32 scalar               names the codebook and holds its multiplier; neither means 3inst

An embedding of V rows and R runs of 256 columns has instead:

trellis      int16 [V, R (1 + 16 b)]    for each run, a float16 scale and a ring
signs        float16 [R, 256]

EXL3 is exllamav3's form of QTIP's trellis coding (Tseng et al., arXiv:2406.11235).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from quant_methods.checkpoint.tensors import FLOAT_DTYPES, from_bits
from quant_methods.errors import CheckpointError
from quant_methods.formats.bits import pack_stream, unpack_stream
from quant_methods.formats.reader import Arrays, Blocks, Reader, Tensors, check_finite
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import RING, RowTrellis, Trellis

if TYPE_CHECKING:
    import torch

HADAMARD = 128
MULTIPLIERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
SIDES = {"input_scales": "su", "output_scales": "sv"}


def read_exl3(name: str, tensors: Tensors, usual_codebook: str) -> Reader:
    trellis = tensors.get(f"{name}.trellis")
    is_embedding = f"{name}.signs" in tensors or (trellis and len(trellis.shape) == 2)
    return Exl3Embedding(name, tensors) if is_embedding else Exl3Weight(name, tensors, usual_codebook)


class Exl3Weight(Reader):
    padding = HADAMARD

    def __init__(self, name: str, tensors: Tensors, usual_codebook: str) -> None:
        super().__init__(name)
        down, across, ring = self.claim(tensors, "trellis", ("int16",), (None, None, None)).shape
        self.shape, self.half_bits = (16 * across, 16 * down), ring // 8
        self.format = f"EXL3 {ring / 16:g}-bit"
        if ring % 8 or across % 8 or down % 8:
            raise self.misshapen(f"rings of whole or half bits in blocks of {HADAMARD}")
        for side, tiles in ("su", down), ("sv", across):
            if self.key(side) in tensors and self.key(f"{side}h") not in tensors:
                self.claim(tensors, side, ("int16",), (tiles,))
            else:
                self.claim(tensors, f"{side}h", FLOAT_DTYPES, (16 * tiles,))
        self.codebook = next((marker for marker in MULTIPLIERS if self.key(marker) in tensors), usual_codebook)
        if self.codebook in MULTIPLIERS:
            self.claim(tensors, self.codebook, ("int32", "uint32"), (), (1,))

    def describe(self) -> Part:
        if self.has(self.codebook):
            found, supported = self.read(self.codebook).item(), MULTIPLIERS[self.codebook]
            if found != supported:
                problem = f"holds the multiplier {found:#x}, and only {supported:#x} is supported"
                raise CheckpointError(f"{self.key(self.codebook)} {problem}")
        inputs, outputs = (self.tensor(side).dtype if self.has(side) else "float16" for side in ("suh", "svh"))
        return Part(
            Trellis(*self.shape, self.half_bits, self.codebook),
            input_scale_dtype=inputs,
            input_hadamard=HADAMARD,
            output_hadamard=HADAMARD,
            output_scale_dtype=outputs,
        )

    def decode(self) -> Blocks:
        for field, side in SIDES.items():
            if self.has(side):
                yield 0, {field: np.array([1, -1], np.float16)[unpack_stream(self.read(side), 1)]}
            else:
                yield 0, {field: self.read(f"{side}h")}
        tiles = self.read("trellis")
        for rows in self.row_blocks(HADAMARD):
            yield rows.start, {"tiles": tiles[:, rows.start // 16 : rows.stop // 16].swapaxes(0, 1)}

    def encode(self, fields: Arrays) -> Arrays:
        arrays = {"trellis": fields["tiles"].swapaxes(0, 1)}
        arrays |= {marker: np.array(multiplier, np.uint32) for marker, multiplier in MULTIPLIERS.items()}
        for field, side in SIDES.items():
            arrays |= {f"{side}h": fields[field].copy(), side: pack_stream((fields[field] >> 15).astype(np.uint8), 1)}
        return arrays


class Exl3Embedding(Reader):
    padding = RING

    def __init__(self, name: str, tensors: Tensors) -> None:
        super().__init__(name)
        rows, words = self.claim(tensors, "trellis", ("int16",), (None, None)).shape
        self.runs = self.claim(tensors, "signs", FLOAT_DTYPES, (None, RING)).shape[0]
        self.bits, left_over = divmod(words - self.runs, 16 * self.runs)
        if left_over:
            raise self.misshapen(f"a scale and a ring for each {RING} columns")
        self.shape, self.format = (rows, RING * self.runs), f"EXL3 {self.bits}-bit"

    def describe(self) -> Part:
        return Part(
            RowTrellis(*self.shape, self.bits), input_scale_dtype=self.tensor("signs").dtype, input_hadamard=RING
        )

    def decode(self) -> Blocks:
        yield 0, {"input_scales": self.read("signs").reshape(-1)}
        for rows in self.row_blocks():
            runs = self.read("trellis", rows).reshape(-1, self.runs, 1 + 16 * self.bits)
            scales = check_finite(runs[..., 0], "float16", self.key("trellis"))
            yield rows.start, {"scales": scales, "symbols": runs[..., 1:]}

    def encode(self, fields: Arrays) -> Arrays:
        runs = np.concatenate([fields["scales"][..., None], fields["symbols"]], 2)
        return {"trellis": runs, "signs": fields["input_scales"].copy()}


def exl3_tensors(
    tiles: torch.Tensor, input_scales: torch.Tensor, output_scales: torch.Tensor, codebook: str
) -> dict[str, torch.Tensor]:
    """A module's tensors by suffix, from the fields of a `Trellis` part: `tiles` is [out / 16, in / 16, ring]."""
    found = {"trellis": tiles.transpose(0, 1), "suh": input_scales.half(), "svh": output_scales.half()}
    if codebook != "3inst":
        found[codebook] = from_bits(np.array(MULTIPLIERS[codebook], np.uint32), "int32")
    return {suffix: tensor.cpu().contiguous() for suffix, tensor in found.items()}
