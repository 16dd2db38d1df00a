"""The layouts that cuts leave. A cut inside a group or a transform's block keeps the whole block, behind a window."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from quant_methods.weights.layout import MAX_CACHED, Layout, Part
from quant_methods.weights.matrices import CHUNK, TRELLIS_STRIP, Dense, Grouped, Trellis, require, round_up


class Cut(NamedTuple):
    part: Part  # what is left
    start: int  # the first of the old matrix's rows or columns that it keeps


@lru_cache(maxsize=MAX_CACHED)
def cut_rows(layout: Layout, start: int, stop: int) -> Layout:
    return Layout.of(*(cut.part for _, cut in row_cuts(layout, start, stop)))


def cut_columns(layout: Layout, start: int, stop: int) -> Layout:
    return Layout.of(*(column_cut(part, start, stop).part for part in layout.parts))


def row_block(part: Part) -> int:
    """Rows that can only be decoded together."""
    return max(part.output_hadamard, TRELLIS_STRIP if isinstance(part.matrix, Trellis) else 1)


@lru_cache(maxsize=MAX_CACHED)
def row_cuts(layout: Layout, start: int, stop: int) -> tuple[tuple[int, Cut], ...]:
    """The index of each part that has some of these outputs, and what is left of it."""
    require(0 <= start < stop <= layout.out_features, f"outputs {start}:{stop} are not among {layout.out_features}")
    found = []
    for index, part in enumerate(layout.parts):
        low = part.out_start + max(start, 0)
        high = part.out_start + min(stop, part.out_features)
        if low < high:
            first, last = low - low % row_block(part), round_up(high, row_block(part))
            matrix = replace(part.matrix, rows=last - first)
            kept = replace(part, matrix=matrix, out_start=low - first, out_features=high - low)
            found.append((index, Cut(kept, first)))
        start, stop = start - part.out_features, stop - part.out_features
    return tuple(found)


def column_cut(part: Part, start: int, stop: int) -> Cut:
    require(0 <= start < stop <= part.in_features, f"inputs {start}:{stop} are not among {part.in_features}")
    matrix, low, high = part.matrix, part.in_start + start, part.in_start + stop
    block = math.lcm(_column_block(part), part.input_hadamard or 1, part.rotation_span or 1)
    first, last = low - low % block, min(round_up(high, block), matrix.columns)
    if last - first == matrix.columns:
        first = 0
    elif not isinstance(matrix, Grouped):
        matrix = replace(matrix, columns=last - first)
    elif matrix.groups == 1 and not matrix.ragged_groups:
        matrix = replace(matrix, columns=last - first, group_size=last - first)
    elif part.permuted or matrix.ragged_groups:
        matrix = replace(matrix, columns=last - first, group_size=0, ragged_groups=matrix.groups)
    else:
        matrix = replace(matrix, columns=last - first)
    return Cut(replace(part, matrix=matrix, in_start=low - first, in_features=high - low), first)


def _column_block(part: Part) -> int:
    matrix = part.matrix
    if part.mix_order:
        return matrix.columns
    if isinstance(matrix, Dense):
        return 1
    if isinstance(matrix, Grouped) and not matrix.grid:
        scattered = part.permuted or matrix.ragged_groups or matrix.groups == 1
        return 1 if scattered else matrix.group_size * matrix.scale_span
    if isinstance(matrix, Grouped) and matrix.group_size and not part.permuted:
        return math.lcm(256, matrix.group_size * matrix.scale_span)
    return CHUNK if isinstance(matrix, Trellis) and not part.permuted else matrix.columns
