"""Joining the parts of a fused weight that differ only in their rows, so that one kernel multiplies them all."""

from __future__ import annotations

from dataclasses import replace

import torch

from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.packed import PackedWeight


def merged_parts(*weights: PackedWeight) -> list[PackedWeight]:
    """The weights' parts in order, with each run of like ones as a single part. No value changes."""
    runs: list[list[PackedWeight]] = []
    for piece in (piece for weight in weights for piece in weight.parts):
        if runs and _can_follow(runs[-1][-1], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return [_stack(run) for run in runs]


def _can_follow(first: PackedWeight, second: PackedWeight) -> bool:
    part, other = first.part, second.part
    if part.out_features != part.matrix.rows or other.out_features != other.matrix.rows:
        return False
    if part.output_hadamard != other.output_hadamard or type(part.matrix) is not type(other.matrix):
        return False
    if _with_rows(other, part.matrix.rows) != part:
        return False
    for name, (field, _) in part.sections.items():
        if field.shape[0] % field.strip:
            return False
        if field.packing == "shared" and not torch.equal(first.section(name), second.section(name)):
            return False
    return True


def _with_rows(part: Part, rows: int) -> Part:
    return replace(part, matrix=replace(part.matrix, rows=rows), out_features=rows)


def _stack(run: list[PackedWeight]) -> PackedWeight:
    if len(run) == 1:
        return run[0]
    part = _with_rows(run[0].part, sum(piece.layout.out_features for piece in run))
    stacked = PackedWeight.empty(Layout.of(part), run[0].data.device)
    for name, (field, _) in part.sections.items():
        sources = run[:1] if field.packing == "shared" else run
        torch.cat([piece.section(name) for piece in sources], out=stacked.section(name))
    return stacked
