"""Integer codes with a scale and a zero point for each group of inputs: the base of GPTQ, AWQ and their relatives."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from quant_methods.errors import CheckpointError
from quant_methods.formats.bits import Stream
from quant_methods.formats.reader import Arrays, Blocks, Reader
from quant_methods.weights.layout import Part, grouped_part
from quant_methods.weights.matrices import Grouped, ceil_div


class Affine(NamedTuple):
    """weight[n, k] = scales[n, g] * (codes[n, k] - zeros[n, g]), with g = g_idx[k]."""

    codes: Array
    scales: Array
    zeros: Array
    g_idx: Array


class AffineReader(Reader):
    bits: int
    groups: int
    group_size: int  # not used if the tensor `index_suffix` is present
    scale_suffix = "scales"
    index_suffix = "g_idx"

    @abstractmethod
    def read_codes(self) -> Iterator[tuple[int, Array | Stream]]:
        """Blocks of [outputs, inputs], each with its first row."""

    @abstractmethod
    def read_scales(self) -> Array:
        """[outputs, groups]"""

    @abstractmethod
    def read_zeros(self) -> Array:
        """[outputs, groups], or any shape if they are all the same."""

    @abstractmethod
    def write(self, weight: Affine) -> Arrays:
        """The format's tensors, by suffix."""

    def fit_group_size(self, declared: int, corroborated: bool = True) -> int:
        """The config's group size (-1 for whole rows, 0 if unknown), unless the tensors clearly have another.

        `corroborated`: the zero points have as many groups as the scales, so the scales are not simply damaged.
        """
        columns = self.shape[1]
        if declared > 0 and ceil_div(columns, declared) == self.groups:
            return min(declared, columns)
        size, left_over = divmod(columns, self.groups)
        may_differ = corroborated or not declared or (declared < 0 and self.groups == 1)
        if may_differ and (self.groups == 1 or (not left_over and size.bit_count() == 1)):
            return size
        raise self.misshapen(f"groups of {declared}" if declared else "whole groups, and the config has no group_size")

    def read_index(self) -> Array:
        """Each input's group."""
        if not self.has(self.index_suffix):
            return np.arange(self.shape[1]) // self.group_size
        index = self.read(self.index_suffix)
        if index.max() >= self.groups:
            wrong = index.view(f"i{index.itemsize}")[index.argmax()]
            name = self.tensor(self.index_suffix).name
            raise CheckpointError(f"{name} is out of range: it names group {wrong}, but there are {self.groups} groups")
        return index.astype(np.int64)

    def common_zero(self) -> int | None:
        """The zero point, if all groups have the same."""
        zeros = self.read_zeros()
        lowest = int(zeros.min())
        return lowest if lowest == zeros.max() else None

    def describe(self) -> Part:
        size, ragged, permuted = self._grouping()
        zero, scale_dtype = self.common_zero(), self.tensor(self.scale_suffix).dtype
        return grouped_part(*self.shape, self.bits, size, scale_dtype, zero, ragged_groups=ragged, permuted=permuted)

    def _grouping(self) -> tuple[int, int, bool]:
        """The size of regular groups, or else the number of ragged ones; and whether inputs are out of order."""
        columns = self.shape[1]
        if not self.has(self.index_suffix):
            return min(self.group_size, columns), 0, False
        index, size = self.read(self.index_suffix), ceil_div(columns, self.groups)
        if ceil_div(columns, size) == self.groups and index.tobytes() == _plain_index(columns, size, index.itemsize):
            return size, 0, False
        index = self.read_index()
        counts = np.bincount(index, minlength=self.groups)
        permuted = bool((index[1:] < index[:-1]).any())
        if (counts[:-1] == counts[0]).all() and 0 < counts[-1] <= counts[0]:
            return int(counts[0]), 0, permuted
        return 0, self.groups, permuted

    @property
    def matrix(self) -> Grouped:
        matrix = self.layout.parts[0].matrix
        assert isinstance(matrix, Grouped)
        return matrix

    def decode(self) -> Blocks:
        matrix, permuted = self.matrix, self.layout.parts[0].permuted
        yield 0, {"scales": self.read_scales()}
        if matrix.zero is None:
            yield 0, {"zeros": self.read_zeros()}
        if permuted or matrix.ragged_groups:
            index = self.read_index()
            order = np.argsort(index, kind="stable")
        if matrix.ragged_groups:
            yield 0, {"groups": index[order].astype(np.uint32)}
        if permuted:
            yield 0, {"order": order.astype(np.uint32)}
        for first_row, codes in self.read_codes():
            if permuted:
                codes = (codes.unpacked(matrix.columns) if isinstance(codes, Stream) else codes).take(order, axis=1)
            yield first_row, {"codes": codes}

    def encode(self, fields: Arrays) -> Arrays:
        codes, scales, matrix = fields["codes"], fields["scales"], self.matrix
        zeros = fields["zeros"] if matrix.zero is None else np.full(scales.shape, matrix.zero, np.uint8)
        index = fields["groups"] if matrix.ragged_groups else np.arange(matrix.columns) // matrix.group_size
        if "order" in fields:
            original = np.argsort(fields["order"])
            codes, index = codes.take(original, axis=1), index[original]
        arrays = self.write(Affine(codes, scales, zeros, index))
        if self.has(self.index_suffix):
            arrays[self.index_suffix] = index.astype(self.tensor(self.index_suffix).dtype)
        return arrays


@lru_cache(maxsize=16)
def _plain_index(columns: int, group_size: int, item_size: int) -> bytes:
    return (np.arange(columns) // group_size).astype(f"u{item_size}").tobytes()
