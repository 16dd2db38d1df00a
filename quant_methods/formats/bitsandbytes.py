"""bitsandbytes, for N outputs and K inputs.

4-bit  weight              the bytes of the flattened matrix, first code in the high nibble, under any dtype
       weight.quant_state.bitsandbytes__nf4 (or __fp4)   JSON with the shape and block size
       weight.quant_map    float32 [16]
       weight.absmax       a scale for each block of the flattened matrix. With double quantization it is uint8, and a
                           scale is nested_quant_map[absmax] * nested_absmax + nested_offset
8-bit  weight int8 [N, K]; SCB float32 [N], which is 127 times the scale; weight_format, which must be 0

NF4 and double quantization are from QLoRA (Dettmers et al., arXiv:2305.14314), and int8 from LLM.int8()
(Dettmers et al., arXiv:2208.07339).
"""

from __future__ import annotations

import math

import numpy as np
from numpy import ndarray as Array

from quant_methods.checkpoint.documents import parse_json
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.errors import CheckpointError
from quant_methods.formats.bits import as_bytes, as_float32, pack_stream, unpack_stream
from quant_methods.formats.reader import Arrays, Blocks, Reader, Tensors, check_finite
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import Grouped, ceil_div

STATE = "weight.quant_state.bitsandbytes__"
MAX_STATE_BYTES = 4096


def _swap_nibbles(pairs: Array) -> Array:
    return pairs * np.uint8(16) | pairs >> 4


class FourBitWeight(Reader):
    def __init__(self, name: str, tensors: Tensors) -> None:
        super().__init__(name)
        kind = "fp4" if self.key(STATE + "fp4") in tensors else "nf4"
        self.format, state_tensor = (
            f"bitsandbytes {kind.upper()}",
            self.claim(tensors, STATE + kind, ("uint8",), (None,)),
        )
        state = parse_json(self.read(STATE + kind, slice(MAX_STATE_BYTES)).tobytes(), state_tensor.name)
        match state:
            case {"shape": [int(rows), int(columns)], "blocksize": int(size)} if (
                0 < min(rows, columns, size) <= size < 2**31
            ):
                self.shape, self.block_size = (rows, columns), size
            case _:
                raise CheckpointError(f"{state_tensor.name} does not give the shape of a matrix and a blocksize")
        if self.claim(tensors, "weight", ()).nbytes != ceil_div(rows * columns, 2):
            raise self.misshapen(f"{rows} x {columns} codes of 4 bits")
        self.claim(tensors, "weight.quant_map", FLOAT_DTYPES, (16,))
        self.keep(STATE + kind, "weight.quant_map")
        self.group_size = math.gcd(columns, size)  # a block may run on into the next row

        blocks = ceil_div(rows * columns, size)
        self.is_nested = "nested_blocksize" in state
        self.claim(tensors, "weight.absmax", ("uint8",) if self.is_nested else ("float32",), (blocks,))
        if self.is_nested:
            match state:
                case {"nested_blocksize": int(size), "nested_offset": float(offset)} if 0 < size < 2**31:
                    self.nested_size, self.nested_offset = size, offset
                case _:
                    raise CheckpointError(f"{state_tensor.name} does not give a nested_blocksize and a nested_offset")
            self.claim(tensors, "weight.nested_absmax", ("float32",), (ceil_div(blocks, size),))
            self.claim(tensors, "weight.nested_quant_map", ("float32",), (256,))
            self.keep("weight.nested_absmax", "weight.nested_quant_map")
        # What the packed weight cannot give back: the nibble that fills a last byte, and scale codes that round alike.
        self.filler = 0
        self.exceptions: tuple[Array, Array] | None = None

    def describe(self) -> Part:
        table = as_float32(self.read("weight.quant_map"), self.tensor("weight.quant_map").dtype)
        return Part(Grouped(*self.shape, 4, self.group_size, "float32", table=tuple(table.tolist())))

    def _nesting(self, blocks: int) -> tuple[Array, Array]:
        """The table of scale codes, and each block's factor."""
        factors = self.kept("weight.nested_absmax").view(np.float32)[np.arange(blocks) // self.nested_size]
        return self.kept("weight.nested_quant_map").view(np.float32), factors

    def _nearest_codes(self, scales: Array) -> Array:
        table, factors = self._nesting(len(scales))
        with np.errstate(all="ignore"):
            values = (scales.view(np.float32) - np.float32(self.nested_offset)) / factors
            return np.searchsorted((table[1:] + table[:-1]) / 2, values).astype(np.uint8)

    def _block_scales(self) -> Array:
        stored = self.read("weight.absmax")
        if not self.is_nested:
            return stored
        for suffix in "weight.nested_absmax", "weight.nested_quant_map":
            self.read(suffix)  # refuses values that are not finite
        table, factors = self._nesting(len(stored))
        with np.errstate(all="ignore"):
            scales = (table[stored] * factors + np.float32(self.nested_offset)).view(np.uint32)
        check_finite(scales, "float32", self.key("weight.nested_absmax"))
        missed = np.flatnonzero(self._nearest_codes(scales) != stored)
        self.exceptions = missed, stored[missed]
        return scales

    def decode(self) -> Blocks:
        scales, (count, columns) = self._block_scales(), self.shape
        if self.group_size < self.block_size:
            scales = scales[np.arange(0, count * columns, self.group_size) // self.block_size]
        yield 0, {"scales": scales.reshape(count, -1)}
        pairs = as_bytes(self.tensor("weight").read_bits()).reshape(-1)
        self.filler = int(pairs[-1] & 15) if count * columns % 2 else 0
        for rows in self.row_blocks():
            start, stop = rows.start * columns, rows.stop * columns
            codes = unpack_stream(_swap_nibbles(pairs[start // 2 : ceil_div(stop, 2)]), 4)
            yield rows.start, {"codes": codes[: stop - start].reshape(-1, columns)}

    def encode(self, fields: Arrays) -> Arrays:
        pairs = _swap_nibbles(pack_stream(fields["codes"].reshape(-1), 4))
        pairs[-1] |= self.filler
        scales = fields["scales"].reshape(-1)[:: self.block_size // self.group_size].copy()
        if self.is_nested:
            if self.exceptions is None:
                self._block_scales()
            assert self.exceptions is not None
            scales = self._nearest_codes(scales)
            scales[self.exceptions[0]] = self.exceptions[1]
        return {"weight": pairs, "weight.absmax": scales}


class EightBitWeight(Reader):
    format = "bitsandbytes int8"

    def __init__(self, name: str, tensors: Tensors) -> None:
        super().__init__(name)
        rows, columns = self.claim(tensors, "weight", ("int8",), (None, None)).shape
        self.shape = (rows, columns)
        self.claim(tensors, "SCB", FLOAT_DTYPES, (rows,))
        self.keep("SCB")
        if self.key("weight_format") in tensors:
            self.claim(tensors, "weight_format", ())
            self.keep("weight_format")

    def describe(self) -> Part:
        if self.has("weight_format") and self.read("weight_format").any():
            raise CheckpointError(
                f"{self.key('weight_format')} names a GPU's tiled layout, and only rows are supported"
            )
        return Part(Grouped(*self.shape, 8, self.shape[1], "float32", zero=128))

    def decode(self) -> Blocks:
        yield 0, {"scales": as_float32(self.read("SCB"), self.tensor("SCB").dtype)[:, None] / np.float32(127)}
        for rows in self.row_blocks():
            yield rows.start, {"codes": self.read("weight", rows) ^ 128}

    def encode(self, fields: Arrays) -> Arrays:
        return {"weight": fields["codes"] ^ 128}
