"""Small floats times a scale for each block, for N outputs and K inputs. Writers differ in the tensors' names.

codes         float8 [N, K]; or bytes [N, K/2] of two E2M1 codes, the even input's in the low nibble
scale         one value, [N], or [ceil(N / block rows), ceil(K / block columns)]; a float, or uint8 for E8M0.
              transformers gives the halves of `gate_up_proj` a row of scales each, where one would cover both
global scale  one value; NVFP4 only

FP8 is defined by Micikevicius et al. (arXiv:2209.05433), and the MX types by Rouhani et al. (arXiv:2310.10537).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from quant_methods.checkpoint.tensors import FLOAT_DTYPES, ITEM_SIZES, FileTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats.bits import Stream, as_bytes, as_float32, pack_stream
from quant_methods.formats.reader import Arrays, Blocks, Reader, Tensors, check_finite
from quant_methods.weights.layout import Part, grouped_part
from quant_methods.weights.matrices import E2M1, FLOAT8_TABLES, SCALE_DTYPES, ceil_div

INPUT_SCALES = "pre_quant_scale"  # ModelOpt's AWQ and SmoothQuant


@dataclass(frozen=True)
class ScaledFormat:
    format: str
    bits: int
    codes: str = "weight"
    scale: str = "weight_scale"
    block: tuple[int, int] | None = None  # outputs and inputs that share a scale; None for a whole row or matrix
    scale_divides: bool = False
    byte_scale_dtype: str = "float8_e8m0fnu"  # what a scale held as uint8 is
    global_scale: str | None = None
    global_scale_divides: bool = False


MXFP4 = ScaledFormat("MXFP4", 4, block=(1, 32))
NVFP4 = ScaledFormat("NVFP4", 4, block=(1, 16), byte_scale_dtype="float8_e4m3fn")
FP8 = ScaledFormat("FP8", 8)
MXFP8 = ScaledFormat("FP8", 8, block=(1, 32))


class ScaledWeight(Reader):
    def __init__(self, name: str, tensors: Tensors, scaled: ScaledFormat) -> None:
        super().__init__(name)
        self.scaled, self.format = scaled, scaled.format
        dtypes = ("uint8", "int8") if scaled.bits == 4 else FLOAT8_TABLES
        codes = self.claim(tensors, scaled.codes, (*dtypes, "uint32"), (None, None))
        rows = codes.shape[0]
        columns = codes.shape[1] * ITEM_SIZES[codes.dtype] * 8 // scaled.bits
        self.shape = (rows, columns)
        self.code_dtype = codes.dtype if codes.dtype in FLOAT8_TABLES else FLOAT8_TABLES[0]

        shapes: list[tuple[int, ...]] = [(), (1,), (1, 1), (rows,), (rows, 1)]
        if scaled.block:
            down, across = ceil_div(rows, scaled.block[0]), ceil_div(columns, scaled.block[1])
            shapes = [(down, across), (down, 1, across, 1)]
        block_rows, block_columns = scaled.block or (rows, columns)
        if name.endswith("gate_up_proj") and block_rows >= rows and rows % 2 == 0:
            shapes += [(2, ceil_div(columns, block_columns)), *([] if scaled.block else [(2,)])]
        scale_dtypes = FLOAT_DTYPES if scaled.scale_divides else (*SCALE_DTYPES, "uint8")
        scale = self.claim(tensors, scaled.scale, scale_dtypes, *shapes)
        self.scale_dtype = scaled.byte_scale_dtype if scale.dtype == "uint8" else scale.dtype
        self.block_rows = block_rows if block_rows < rows else rows // math.prod(scale.shape[:1])
        self.group_size = min(block_columns, columns)
        if scaled.scale_divides:
            self.scale_dtype = "float32"
            self.keep(scaled.scale)  # the reciprocal of a reciprocal may differ in its last bit

        if scaled.global_scale:
            self.claim(tensors, scaled.global_scale, FLOAT_DTYPES, (), (1,))
            self.keep(scaled.global_scale)
        if self.key(INPUT_SCALES) in tensors:
            self.claim(tensors, INPUT_SCALES, FLOAT_DTYPES, (columns,))
        if self.key("weight_zero_point") in tensors:  # early compressed-tensors wrote zeros
            self.claim(tensors, "weight_zero_point", ())
            self.keep("weight_zero_point")
        self.keep_activation_scales(tensors)

    def describe(self) -> Part:
        if self.has("weight_zero_point") and self.read("weight_zero_point").any():
            raise CheckpointError(f"{self.key('weight_zero_point')} is not zero, but {self.format} has no zero points")
        table = E2M1 if self.scaled.bits == 4 else self.code_dtype
        return grouped_part(
            *self.shape,
            self.scaled.bits,
            self.group_size,
            self.scale_dtype,
            table=table,
            input_scale_dtype=self.tensor(INPUT_SCALES).dtype if self.has(INPUT_SCALES) else None,
            output_scale_dtype="float32" if self.scaled.global_scale else None,
        )

    def decode(self) -> Blocks:
        grid = self._read_scales().reshape(ceil_div(self.shape[0], self.block_rows), -1)
        if self.scaled.global_scale:
            factor = self._factors(self.scaled.global_scale, self.scaled.global_scale_divides)
            yield 0, {"output_scales": np.full(self.shape[0], factor)}
        if self.has(INPUT_SCALES):
            yield 0, {"input_scales": self.read(INPUT_SCALES)}
        codes = self.tensor(self.scaled.codes)
        # An expert whose stack has inputs first would be read whole for each block of rows.
        whole = None if isinstance(codes, FileTensor) else codes.read_bits()
        for rows in self.row_blocks():
            block = codes.read_bits(rows) if whole is None else whole[rows]
            if self.scaled.bits == 8:
                check_finite(as_bytes(block), self.code_dtype, codes.name)
            scales = grid.take(np.arange(rows.start, rows.stop) // self.block_rows, 0)
            yield rows.start, {"codes": Stream(block, self.scaled.bits), "scales": scales}

    def _read_scales(self) -> Array:
        if self.scaled.scale_divides:
            return self._factors(self.scaled.scale, divides=True).view(np.uint32)
        scale = self.tensor(self.scaled.scale)
        return check_finite(scale.read_bits(), self.scale_dtype, scale.name)

    def _factors(self, suffix: str, divides: bool) -> Array:
        """A tensor of floats, flat and in float32, as what the codes are multiplied by."""
        values = as_float32(self.read(suffix).reshape(-1), self.tensor(suffix).dtype)
        if not divides:
            return values
        if abs(values).min() < np.finfo(np.float32).tiny:
            raise CheckpointError(f"{self.tensor(suffix).name} is zero, and the weights are divided by it")
        return 1 / values

    def encode(self, fields: Arrays) -> Arrays:
        return {
            self.scaled.codes: pack_stream(fields["codes"], self.scaled.bits),
            self.scaled.scale: as_bytes(fields["scales"][:: self.block_rows]),
            INPUT_SCALES: fields.get("input_scales", np.empty(0)).copy(),
        }
