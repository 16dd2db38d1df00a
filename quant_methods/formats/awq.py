"""AWQ's four layouts of 4-bit codes, for K inputs, N outputs and G groups. The tensors tell them apart.

gemm       qweight int32 [K, N/8] and qzeros int32 [G, N/8], in `GEMM_ORDER`; scales [G, N]
gemv       qweight int32 [N, K/8]; qzeros int32 [N, Z]; scales [N, 8Z], with G padded to 8Z
gemv_fast  qweight int16 [N/4, K], interleaved; scales [8Z, N]; qzeros float [8Z, N], which holds -scale * zero
llm-awq    gemv_fast, with qzeros named scaled_zeros

The method is that of Lin et al. (arXiv:2306.00978).
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray as Array

from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.tensors import FLOAT_DTYPES, as_bits, from_bits
from quant_methods.errors import CheckpointError
from quant_methods.formats.affine import Affine, AffineReader
from quant_methods.formats.bits import negated, pack_stream, pad_last, unpack_stream
from quant_methods.formats.reader import Arrays, Blocks, Reader, Tensors
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import Grouped, ceil_div, round_up

if TYPE_CHECKING:
    import torch

FORMATS = ("gemm", "gemv", "gemv-fast", "llm-awq", "marlin", "exllama", "ipex")
GEMM_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the output that each nibble of a word holds, lowest first


def read_awq(name: str, tensors: Tensors, settings: Settings) -> Reader:
    bits = settings.get("bits", 4)
    if bits != 4:
        raise CheckpointError(f"{name}: AWQ with bits set to {bits} is not supported, only 4")
    qweight, scales = tensors.get(f"{name}.qweight"), tensors.get(f"{name}.scales")
    if qweight and qweight.dtype == "int16":
        return GemvFastWeight(name, tensors, settings)
    is_gemv = qweight and scales and qweight.shape[:1] == scales.shape[:1]
    return (GemvWeight if is_gemv else GemmWeight)(name, tensors, settings)


def _unpack_gemm(words: Array) -> Array:
    """[any, N/8] to [N, any]"""
    halves = np.ascontiguousarray(words).view(np.uint8).T.copy().reshape(-1, 2, 2, len(words))
    codes = np.empty((len(halves), 2, 2, 2, len(words)), np.uint8)
    np.bitwise_and(halves.swapaxes(1, 2), 15, out=codes[:, :, 0])
    np.right_shift(halves.swapaxes(1, 2), 4, out=codes[:, :, 1])
    return codes.reshape(-1, len(words))


def _pack_gemm(codes: Array) -> Array:
    return pack_stream(codes.reshape(-1, 8, codes.shape[1])[:, GEMM_ORDER].reshape(codes.shape).T, 4, 4)


class GemmWeight(AffineReader):
    format = "AWQ 4-bit"
    bits = 4

    def __init__(self, name: str, tensors: Tensors, settings: Settings) -> None:
        super().__init__(name)
        columns, words = self.claim(tensors, "qweight", ("int32",), (None, None)).shape
        self.groups = self.claim(tensors, "scales", FLOAT_DTYPES, (None, 8 * words)).shape[0]
        self.claim(tensors, "qzeros", ("int32",), (self.groups, words))
        self.shape = (8 * words, columns)
        self.group_size = self.fit_group_size(settings.get("group_size", 0))

    def read_codes(self) -> Iterator[tuple[int, Array]]:
        words = self.read("qweight")
        return ((rows.start, _unpack_gemm(words[:, rows.start // 8 : rows.stop // 8])) for rows in self.row_blocks())

    def read_scales(self) -> Array:
        return self.read("scales").T

    def read_zeros(self) -> Array:
        return _unpack_gemm(self.read("qzeros"))

    def common_zero(self) -> int | None:
        stored = self.read("qzeros").tobytes()
        zero = stored[0] & 15
        return zero if stored.count(17 * zero) == len(stored) else None

    def write(self, weight: Affine) -> Arrays:
        return {"qweight": _pack_gemm(weight.codes), "qzeros": _pack_gemm(weight.zeros), "scales": weight.scales.T}


def _padded_groups(reader: Reader, settings: Settings, stored: int) -> tuple[int, int]:
    """The size and number of groups, which padded scales cannot tell."""
    size = settings.get("group_size", 0)
    if not size:
        raise CheckpointError(f"{reader.name}: this AWQ layout needs group_size in the quantization config")
    size = reader.shape[1] if size < 0 else size
    groups = ceil_div(reader.shape[1], size)
    if groups > stored:
        raise reader.misshapen(f"groups of {size}")
    return size, groups


def _without_padding(reader: Reader, scales: Array, groups: int) -> Array:
    if scales[:, groups:].any() or (groups > 1 and not scales[:, groups - 1].any()):
        name = reader.tensor("scales").name
        raise CheckpointError(f"{name} does not hold the {groups} groups that the config's group_size implies")
    return scales[:, :groups]


class GemvWeight(AffineReader):
    format = "AWQ 4-bit GEMV"
    bits = 4

    def __init__(self, name: str, tensors: Tensors, settings: Settings) -> None:
        super().__init__(name)
        rows, words = self.claim(tensors, "qweight", ("int32",), (None, None)).shape
        self.stored_groups = 8 * self.claim(tensors, "qzeros", ("int32",), (rows, None)).shape[1]
        self.claim(tensors, "scales", FLOAT_DTYPES, (rows, self.stored_groups))
        self.shape = (rows, 8 * words)
        self.group_size, self.groups = _padded_groups(self, settings, self.stored_groups)

    def read_codes(self) -> Iterator[tuple[int, Array]]:
        return ((rows.start, unpack_stream(self.read("qweight", rows), 4)) for rows in self.row_blocks())

    def read_scales(self) -> Array:
        return _without_padding(self, self.read("scales"), self.groups)

    def read_zeros(self) -> Array:
        return unpack_stream(self.read("qzeros"), 4)[:, : self.groups]

    def write(self, weight: Affine) -> Arrays:
        return {
            "qweight": pack_stream(weight.codes, 4),
            "qzeros": pack_stream(pad_last(weight.zeros, self.stored_groups), 4),
            "scales": pad_last(weight.scales, self.stored_groups),
        }


def _pack_gemv_fast(codes: Array) -> Array:
    return pack_stream(codes.reshape(len(codes) // 4, 4, -1, 2, 4, 8).transpose(0, 2, 1, 3, 5, 4).reshape(-1), 4)


class GemvFastWeight(Reader):
    """Four rows alternate every 64 inputs, and within 32 inputs, position 8a + 4e + c holds input 8c + 2a + e."""

    format = "AWQ 4-bit GEMV_FAST"

    def __init__(self, name: str, tensors: Tensors, settings: Settings) -> None:
        super().__init__(name)
        quads, columns = self.claim(tensors, "qweight", ("int16",), (None, None)).shape
        scales = self.claim(tensors, "scales", FLOAT_DTYPES, (None, 4 * quads))
        self.offsets = "scaled_zeros" if self.key("scaled_zeros") in tensors else "qzeros"
        self.claim(tensors, self.offsets, (scales.dtype,), scales.shape)
        self.shape = (4 * quads, columns)
        self.group_size, self.groups = _padded_groups(self, settings, scales.shape[0])
        if columns % 64:
            raise self.misshapen("tiles of 64 inputs")

    def describe(self) -> Part:
        return Part(Grouped(*self.shape, 4, self.group_size, self.tensor("scales").dtype, has_minimum=True))

    def decode(self) -> Blocks:
        offsets = self.read(self.offsets).T
        yield 0, {"scales": _without_padding(self, self.read("scales").T, self.groups)}
        yield 0, {"minimums": negated(offsets[:, : self.groups])}
        for rows in self.row_blocks():
            nibbles = unpack_stream(self.read("qweight", slice(rows.start // 4, rows.stop // 4)), 4)
            tiles = nibbles.reshape(len(nibbles), -1, 4, 2, 8, 4)
            yield rows.start, {"codes": tiles.transpose(0, 2, 1, 3, 5, 4).reshape(-1, self.shape[1])}

    def encode(self, fields: Arrays) -> Arrays:
        stored = self.tensor("scales").shape[0]
        return {
            "qweight": _pack_gemv_fast(fields["codes"]),
            "scales": pad_last(fields["scales"], stored).T,
            self.offsets: pad_last(negated(fields["minimums"]), stored).T,
        }


def awq_tensors(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, version: str = "gemm", group_size: int = 128
) -> dict[str, torch.Tensor]:
    """A module's tensors by suffix, from 4-bit codes [out, in], and scales and zeros [out, groups]."""
    code_bits, zero_bits = as_bits(codes.byte()), as_bits(zeros.byte())
    dtype = str(scales.dtype).removeprefix("torch.")
    if version == "gemm":
        return {
            "qweight": from_bits(_pack_gemm(code_bits), "int32"),
            "qzeros": from_bits(_pack_gemm(zero_bits), "int32"),
            "scales": scales.T.cpu().contiguous(),
        }
    stored = round_up(scales.shape[1], 8 * max(1, 128 // group_size))
    padded = from_bits(pad_last(as_bits(scales), stored), dtype)
    if version == "gemv":
        return {
            "qweight": from_bits(pack_stream(code_bits, 4), "int32"),
            "qzeros": from_bits(pack_stream(pad_last(zero_bits, stored), 4), "int32"),
            "scales": padded,
        }
    offsets = pad_last(as_bits((-scales.float() * zeros).to(scales.dtype)), stored)
    return {
        "qweight": from_bits(_pack_gemv_fast(code_bits), "int16").view(-1, codes.shape[1]),
        "qzeros": from_bits(offsets, dtype).T.contiguous(),
        "scales": padded.T.contiguous(),
    }
