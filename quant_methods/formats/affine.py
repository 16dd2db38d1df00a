"""Integer codes with a scale and a zero point for each group of inputs: the base of GPTQ, AWQ and their relatives."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from quant_methods.errors import CheckpointError
from quant_methods.formats.reader import Arrays, Blocks, Reader
from quant_methods.weights.layout import Part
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
    def read_codes(self) -> Iterator[tuple[int, Array]]:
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

    def describe(self) -> Part:
        zeros, index = self.read_zeros(), self.read_index()
        counts = np.bincount(index, minlength=self.groups)
        regular = (counts[:-1] == counts[0]).all() and 0 < counts[-1] <= counts[0]
        matrix = Grouped(
            *self.shape,
            self.bits,
            group_size=int(counts[0]) if regular else 0,
            ragged_groups=0 if regular else self.groups,
            scale_dtype=self.tensor(self.scale_suffix).dtype,
            zero=int(zeros.min()) if zeros.min() == zeros.max() else None,
        )
        return Part(matrix, permuted=bool((index[1:] < index[:-1]).any()))

    @cached_property
    def matrix(self) -> Grouped:
        matrix = self.layout.parts[0].matrix
        assert isinstance(matrix, Grouped)
        return matrix

    def decode(self) -> Blocks:
        index = self.read_index()
        order = np.argsort(index, kind="stable")
        permuted = self.layout.parts[0].permuted
        yield 0, {"scales": self.read_scales()}
        if self.matrix.zero is None:
            yield 0, {"zeros": self.read_zeros()}
        if self.matrix.ragged_groups:
            yield 0, {"groups": index[order].astype(np.uint32)}
        if permuted:
            yield 0, {"order": order.astype(np.uint32)}
        for first_row, codes in self.read_codes():
            yield first_row, {"codes": codes.take(order, axis=1) if permuted else codes}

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
