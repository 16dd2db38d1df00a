"""GPTQ (Frantar et al., arXiv:2210.17323), for K inputs, N outputs, G groups and b bits:

qweight  int32 [K b / 32, N]   codes, packed along K
qzeros   int32 [G, N b / 32]   zero points, packed along N; less one in the first version of the format
scales   float [G, N]
g_idx    int32 [K]             each input's group; optional
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy import ndarray as Array

from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.tensors import FLOAT_DTYPES, ITEM_SIZES, as_bits, from_bits
from quant_methods.errors import CheckpointError
from quant_methods.formats.affine import Affine, AffineReader
from quant_methods.formats.bits import Stream, pack_planes, pack_stream, unpack_planes, unpack_stream
from quant_methods.formats.reader import Arrays, Tensors
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import ceil_div

if TYPE_CHECKING:
    import torch

WORD_DTYPES = ("int32", "int16", "int8", "int64")


@dataclass(frozen=True)
class Dialect:
    """How a writer packs codes and zero points."""

    # Where one is taken off the zero points. Taking it off a whole word makes a zero of 0 borrow from its neighbour.
    less_one: Literal["word", "field", "never"]
    planar_bits: tuple[int, ...] = (5, 6, 7)

    def unpack(self, words: Array, bits: int) -> Array:
        return (unpack_planes if bits in self.planar_bits else unpack_stream)(words, bits)

    def pack(self, codes: Array, bits: int, word_size: int) -> Array:
        return (pack_planes if bits in self.planar_bits else pack_stream)(codes, bits, word_size)

    def length(self, count: int, bits: int, word_size: int) -> int:
        """Words that hold `count` codes."""
        return ceil_div((ceil_div(count, 32) * 32 if bits in self.planar_bits else count) * bits, 8 * word_size)

    def unpack_zeros(self, words: Array, bits: int) -> Array:
        if self.less_one == "word" and 8 % bits == 0:
            return self.unpack(words + _ones(bits, words.itemsize), bits)
        return (self.unpack(words, bits) + int(self.less_one != "never")) & ((1 << bits) - 1)

    def pack_zeros(self, zeros: Array, bits: int, word_size: int) -> Array:
        if self.less_one == "word" and 8 % bits == 0:
            return self.pack(zeros, bits, word_size) - _ones(bits, word_size)
        return self.pack((zeros - int(self.less_one != "never")) & ((1 << bits) - 1), bits, word_size)


def _ones(bits: int, word_size: int) -> int:
    return ((1 << 8 * word_size) - 1) // ((1 << bits) - 1)


DIALECTS = {"gptq": Dialect("word"), "gptq-v2": Dialect("never"), "gptq-p": Dialect("never", (3, 5, 6, 7))}
FORMATS = (*DIALECTS, "marlin", "bitblas")


class GptqWeight(AffineReader):
    def __init__(self, name: str, tensors: Tensors, settings: Settings, dialect: Dialect) -> None:
        super().__init__(name)
        qweight = self.claim(tensors, "qweight", WORD_DTYPES, (None, None))
        self.claim(tensors, "qzeros", (qweight.dtype,), (None, None))
        self.groups, rows = self.claim(tensors, "scales", FLOAT_DTYPES, (None, qweight.shape[1])).shape
        indexed = self.key("g_idx") in tensors
        columns = self.claim(tensors, "g_idx", ("int32", "int64"), (None,)).shape[0] if indexed else 0
        self.dialect, self.word_size = dialect, ITEM_SIZES[qweight.dtype]
        self.symmetric = settings.get("sym", not settings.get("zero_point", False))

        declared = settings.get("bits", 0)
        fitting = [declared] if self._fits(declared, columns) else [n for n in range(2, 9) if self._fits(n, columns)]
        if len(fitting) != 1:
            raise self.misshapen(f"a GPTQ layer of {declared or '2 to 8'} bits")
        self.bits = fitting[0]
        self.shape = (rows, columns or qweight.shape[0] * 8 * self.word_size // self.bits)
        self.format = f"GPTQ {self.bits}-bit"
        if not indexed:
            if settings.get("desc_act", False) and self.groups > 1 and not settings.get("static_groups", False):
                raise CheckpointError(f"{self.key('g_idx')} is missing, and desc_act says that the groups are shuffled")
            self.group_size = self.fit_group_size(settings.get("group_size", 0))
        if rows * self.bits % (8 * self.word_size):  # writers fill the last word differently
            self.keep("qzeros")

    def _fits(self, bits: int, indexed_columns: int) -> bool:
        (length, rows), size = self.tensor("qweight").shape, self.word_size
        if not 2 <= bits <= 8 or self.tensor("qzeros").shape != (self.groups, self.dialect.length(rows, bits, size)):
            return False
        if indexed_columns:
            return length == self.dialect.length(indexed_columns, bits, size)
        return length * 8 * size % bits == 0

    def read_codes(self) -> Iterator[tuple[int, Array | Stream]]:
        words = self.read("qweight")
        for rows in self.row_blocks():
            # Gathering the columns first keeps the transposition in the cache.
            block = np.ascontiguousarray(words[:, rows]).T
            if self.bits in self.dialect.planar_bits:
                yield rows.start, unpack_planes(block, self.bits)[:, : self.shape[1]]
            else:
                yield rows.start, Stream(block, self.bits)

    def read_scales(self) -> Array:
        return self.read("scales").T

    def read_zeros(self) -> Array:
        return self.dialect.unpack_zeros(self.read("qzeros"), self.bits)[:, : self.shape[0]].T

    def common_zero(self) -> int | None:
        """Found without unpacking, where zero points fill whole words."""
        length = math.lcm(4 * self.bits, self.word_size)  # the bytes after which equal zero points repeat
        if self.shape[0] * self.bits % (8 * length):
            return super().common_zero()
        stored = self.read("qzeros").tobytes()
        if stored != stored[:length] * (len(stored) // length):
            return None
        return _common_zero(stored[:length], self.bits, self.dialect, self.word_size)

    def describe(self) -> Part:
        part = super().describe()
        zero, middle = getattr(part.matrix, "zero", None), 1 << self.bits - 1
        if self.symmetric and zero not in (None, middle):
            label = "gptq_v2, which stores them as they are" if self.dialect.less_one == "never" else "gptq (v1)"
            raise CheckpointError(
                f"{self.tensor('qzeros').name} contradicts the config: with sym true the zero points are {middle}, but "
                f"read as {label} they are all {zero}. Correct checkpoint_format (gptq or gptq_v2), or sym"
            )
        return part

    def write(self, weight: Affine) -> Arrays:
        return _arrays(weight, self.bits, self.dialect, self.word_size)


@lru_cache(maxsize=64)
def _common_zero(words: bytes, bits: int, dialect: Dialect, word_size: int) -> int | None:
    zeros = np.unique(dialect.unpack_zeros(np.frombuffer(words, f"u{word_size}")[None], bits))
    return int(zeros[0]) if len(zeros) == 1 else None


def _arrays(weight: Affine, bits: int, dialect: Dialect, word_size: int) -> Arrays:
    return {
        "qweight": dialect.pack(weight.codes, bits, word_size).T,
        "qzeros": dialect.pack_zeros(weight.zeros.T, bits, word_size),
        "scales": weight.scales.T,
        "g_idx": weight.g_idx.astype(np.uint32),
    }


def gptq_dialect(settings: Settings) -> Dialect:
    dialect = DIALECTS.get(settings.get("format", "gptq"), DIALECTS["gptq"])
    if settings.get("provider", "") == "auto-round" and dialect.less_one == "word":
        return replace(dialect, less_one="field", planar_bits=())
    return dialect


def gptq_tensors(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    g_idx: torch.Tensor,
    bits: int,
    checkpoint_format: str = "gptq",
) -> dict[str, torch.Tensor]:
    """A module's tensors by suffix, from codes [out, in], scales and zeros [out, groups], and g_idx [in]."""
    weight = Affine(as_bits(codes.byte()), as_bits(scales), as_bits(zeros.byte()), as_bits(g_idx))
    arrays = _arrays(weight, bits, DIALECTS[checkpoint_format.replace("_", "-")], 4)
    dtypes = {"scales": str(scales.dtype).removeprefix("torch.")}
    return {suffix: from_bits(array.copy(), dtypes.get(suffix, "int32")) for suffix, array in arrays.items()}
