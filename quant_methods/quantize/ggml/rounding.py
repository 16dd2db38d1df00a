"""The Python side of `rounding.cpp`, on NumPy arrays. This imports no torch."""

from __future__ import annotations

import os
from types import ModuleType

import numpy as np
from numpy import ndarray as Array

from quant_methods.quantize.ggml.blocks import BlockFormat
from quant_methods.weights.matrices import ceil_div, round_up

GIVEN, EXTREMES, SEARCH = range(3)  # how the kernel comes by a group's scale
WEIGHTS_A_CALL = 1 << 18  # stay in the cache, and bound the wait for Ctrl-C
LANES = 8  # rows that the kernel rounds together
NOTHING = np.empty(0, np.float32)


def load_kernel() -> ModuleType:
    try:
        from quant_methods.quantize.ggml import _rounding
    except ImportError as error:
        raise ValueError(
            "making GGUF blocks needs qx's C++ extension: install a C++ compiler, then qx again"
        ) from error
    return _rounding


class RowEncoder:
    """Rounds rows without error feedback. `importance` is the mean square of each input, if it is known."""

    def __init__(self, format: BlockFormat, columns: int, importance: Array | None) -> None:
        self._format = format
        if importance is None:
            self._importance = np.ones(columns, np.float32)
            is_simple = format.block == format.group and format.name != "iq4_nl"
            self._effort = EXTREMES if is_simple else SEARCH  # as in llama.cpp
        else:
            self._importance = relative_importance(importance, format.group)
            self._effort = SEARCH

    def encode(self, values: Array, scales_of: Array | None = None) -> Array:
        """uint8 [rows, bytes] of float32 [rows, columns]. With the blocks `scales_of`, only the codes are chosen."""
        format = self._format
        check_finite(values)
        codes = np.empty(values.shape, np.uint8)
        if scales_of is None:
            effort, grids = self._effort, empty_grids(format, *values.shape)
        else:
            effort, grids = GIVEN, format.grids(scales_of)
        round_rows(format, effort, values, self._importance, NOTHING, codes, grids)
        return format.pack(codes, grids)


def round_rows(format: BlockFormat, effort: int, *arrays: Array) -> None:
    """`arrays` are the weights, importance, feedback, codes and grids of the kernel's `Task`."""
    sizes = format.group, format.block, format.low, format.high, format.sub_low, format.sub_high
    table = format.levels if format.table else NOTHING
    vectorised = os.environ.get("QX_CPU_ISA") != "portable"
    load_kernel().round_rows((*sizes, format.has_minimum, format.has_power_scale), table, effort, *arrays, vectorised)


def empty_grids(format: BlockFormat, rows: int, columns: int) -> Array:
    return np.empty((rows, columns // format.group, 4), np.float32)


def check_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise FloatingPointError("not finite")


def relative_importance(importance: Array, group: int) -> Array:
    """Only ratios within a group count. No input is left without any say."""
    groups = importance.astype(np.float64).reshape(-1, group)
    largest = groups.max(1, keepdims=True)
    ratios = np.divide(groups, largest, out=np.ones_like(groups), where=largest > 0)
    return ratios.clip(min=1e-6).astype(np.float32).ravel()


def runs_for_threads(rows: int, columns: int, threads: int) -> list[slice]:
    """Runs of rows, as many for each thread."""
    calls = threads * max(1, ceil_div(rows * columns, threads * WEIGHTS_A_CALL))
    step = round_up(max(1, ceil_div(rows, calls)), LANES)
    return [slice(start, start + step) for start in range(0, rows, step)]
