"""The plain form that other libraries' GPU kernels take: words of codes, scales and zero points.

It is laid out as compressed-tensors stores it, since both serving engines can repack that for each of their kernels.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import CHUNK, E2M1, Grouped
from quant_methods.weights.packed import PackedWeight, row_blocks

FP8_BLOCK = 128  # rows and columns that share a scale
WEIGHTS_AT_A_TIME = 1 << 26


class Form(NamedTuple):
    kind: Literal["int", "fp8", "nvfp4", "mxfp4"]
    bits: int
    group_size: int | None  # None: a whole row. For FP8, the side of a square block.
    symmetric: bool = True  # or else zero points are stored

    def __str__(self) -> str:
        name = f"{self.kind}{self.bits}" if self.kind == "int" else self.kind
        groups = f"groups of {self.group_size}" if self.group_size else "a scale a row"
        return f"{name} with {groups}" + ("" if self.symmetric else " and zero points")


class Canonical(NamedTuple):
    """For N rows, K columns and G groups. Values narrower than a word fill it from its lowest bit up."""

    words: Tensor  # int32 [N, K * bits / 32]
    scales: Tensor  # [N, G] in their stored dtype; for blocks of FP8, [ceil(N / 128), G]
    zeros: Tensor | None  # int32 [N * bits / 32, G]; None if all are 2 ** (bits - 1)
    row_scales: Tensor | None  # float32 [N]: NVFP4's global scale, for each row
    order: Tensor | None  # int32 [K]: column c takes input order[c]


class UnfitError(ValueError):
    """A weight's layout has a form, but its values do not."""


def form_of(part: Part) -> Form | None:
    """The form of a part, or None if only qx's kernels can run it."""
    matrix = part.matrix
    if not isinstance(matrix, Grouped) or part.transforms_input or part.output_hadamard:
        return None
    if (part.out_features, part.in_features) != (matrix.rows, matrix.columns) or matrix.columns % CHUNK:
        return None
    if matrix.has_minimum or matrix.subscale_bits or matrix.scale_span > 1 or matrix.ternary or matrix.ragged_groups:
        return None
    if matrix.groups > 1 and matrix.columns % matrix.group_size:
        return None
    group_size = matrix.group_size if matrix.groups > 1 else None
    if matrix.table == E2M1 and (matrix.group_size, matrix.scale_dtype) == (16, "float8_e4m3fn"):
        return Form("nvfp4", 4, 16)
    if part.output_scale_dtype:
        return None
    if matrix.table == E2M1 and (matrix.group_size, matrix.scale_dtype) == (32, "float8_e8m0fnu"):
        return Form("mxfp4", 4, 32)
    if matrix.table == "float8_e4m3fn" and group_size in (None, FP8_BLOCK):
        return Form("fp8", 8, group_size)
    if matrix.table is not None or matrix.bits == 1 or (matrix.zero or 0) >= 1 << matrix.bits:
        return None
    symmetric = matrix.zero == 1 << (matrix.bits - 1)
    return Form("int", matrix.bits, group_size, symmetric) if symmetric or matrix.rows % CHUNK == 0 else None


def has_form(part: Part, form: Form) -> bool:
    """A matrix that is one group wide has both the form with such groups and the one with a scale a row."""
    own = form_of(part)
    return own == form or (part.matrix.columns == form.group_size and own == form._replace(group_size=None))


def canonical(weight: PackedWeight, form: Form) -> Canonical:
    """The tensors of a part that has this form, on its device. No value changes."""
    part, matrix = weight.part, weight.part.matrix
    assert isinstance(matrix, Grouped) and has_form(part, form)
    blocks = row_blocks(part, WEIGHTS_AT_A_TIME)
    words = torch.cat([pack_words(weight.read_field("codes", rows), form.bits) for rows in blocks])

    scales, zeros, row_scales = weight.read_field("scales"), None, None
    if form.kind == "fp8" and form.group_size:
        scales = _block_scales(scales.float())
    if not form.symmetric:
        if matrix.zero is None:
            points = weight.read_field("zeros")
        else:
            points = torch.full(scales.shape, matrix.zero, dtype=torch.uint8, device=scales.device)
        if points.max() > (1 << form.bits) - 1:
            raise UnfitError(f"a zero point does not fit {form.bits} bits")
        zeros = pack_words(points.T, form.bits).T
    if form.kind == "nvfp4":
        stored = weight.read_field("output_scales") if part.output_scale_dtype else words.new_ones(matrix.rows)
        row_scales = stored.float()
    return Canonical(words, scales, zeros, row_scales, weight.read_field("order").clone() if part.permuted else None)


def pack_words(values: Tensor, bits: int) -> Tensor:
    """uint8 [rows, a multiple of 32] as int32 [rows, columns * bits / 32]."""
    if bits < 8:
        runs = values.unflatten(1, (-1, 8))
        eights = runs[..., 0].long().contiguous()
        for index in range(1, 8):
            eights |= runs[..., index].long() << index * bits
        values = eights.flatten().view(torch.uint8).view(runs.shape)[..., :bits]
    return values.flatten().contiguous().view(torch.int32).view(len(values), -1)


def _block_scales(scales: Tensor) -> Tensor:
    firsts = scales[::FP8_BLOCK]
    if not torch.equal(firsts.repeat_interleave(FP8_BLOCK, 0)[: len(scales)], scales):
        raise UnfitError(f"its scales do not cover blocks of {FP8_BLOCK} rows")
    return firsts
