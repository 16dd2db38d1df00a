"""GPTQModel's `rotation`, which leaves a Hadamard transform to be applied to the input of each `mlp.down_proj`.

A width that is not a power of two takes a fixed Hadamard matrix as well. No checkpoint holds it, and no other matrix
of the same order would do, so the constructions below give exactly those of QuaRot's tables
(Ashkboos et al., arXiv:2404.00456).
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from quant_methods.checkpoint.settings import Settings
from quant_methods.errors import CheckpointError
from quant_methods.formats.gptq import Dialect, GptqWeight
from quant_methods.formats.reader import Blocks, Tensors
from quant_methods.weights.layout import Part

ROTATED_MODULES = "mlp.down_proj"
ORDERS = (172, 156, 140, 108, 60, 52, 36, 28, 40, 20, 12, 1)  # a width takes the first that divides it
# The first half of the first row of each of Williamson's four symmetric circulant matrices.
WILLIAMSON = {
    52: ("+-+--++", "+---+++", "++-+--+", "+----+-"),
    156: ("+++--+-+-----+--++--", "++++---+--++----+-+-", "+++--++-+---+-+--+--", "+---++-+-+-----+++-+"),
    172: ("+---++--++++-+-+++-++-", "++-++++++----+-+--++-+", "+++-+-++--+-+-++++-+--", "++---++++-+--+--++----"),
}


def hadamard_matrix(order: int) -> Array:
    if order in WILLIAMSON:
        halves = ([1 if sign == "+" else -1 for sign in half] for half in WILLIAMSON[order])
        a, b, c, d = (_circulant(half + half[:0:-1]) for half in halves)
        return np.block([[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]])
    if order == 40:
        return np.kron([[1, 1], [1, -1]], hadamard_matrix(20))
    if order in (28, 36):  # Paley's second construction
        core, one = _conference(order // 2 - 1, 1), np.eye(order // 2, dtype=int)
        return np.block([[core + one, core - one], [core - one, -core - one]])
    return _conference(order - 1, -1) + np.eye(order, dtype=int)  # his first


def _circulant(column: list[int]) -> Array:
    index = np.arange(len(column))
    return np.array(column)[index[:, None] - index]


def _conference(prime: int, first_row: int) -> Array:
    """The quadratic characters of differences modulo a prime, with a border."""
    squares = {number * number % prime for number in range(prime)}
    matrix = np.zeros((prime + 1, prime + 1), int)
    matrix[0, 1:], matrix[1:, 0] = first_row, 1
    matrix[1:, 1:] = _circulant([0, *(1 if number in squares else -1 for number in range(1, prime))])
    return matrix


class RotatedWeight(GptqWeight):
    def __init__(self, name: str, tensors: Tensors, settings: Settings, dialect: Dialect) -> None:
        super().__init__(name, tensors, settings, dialect)
        self.order = next(order for order in ORDERS if self.shape[1] % order == 0)
        if (self.shape[1] // self.order).bit_count() != 1:
            raise CheckpointError(f"{name}: rotation defines no Hadamard transform of {self.shape[1]} inputs")

    def describe(self) -> Part:
        mix_order = self.order if self.order > 1 else 0
        return replace(super().describe(), input_hadamard=self.shape[1] // self.order, mix_order=mix_order)

    def decode(self) -> Blocks:
        if self.order > 1:
            yield 0, {"mix": hadamard_matrix(self.order).astype(np.int8)}
        yield from super().decode()
