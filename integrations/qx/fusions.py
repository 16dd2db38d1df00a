"""A model's module as runs of rows of a checkpoint's, which may be fused or split differently."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from quant_methods.families.names import FUSIONS

Source = TypeVar("Source")


class RowRange(NamedTuple, Generic[Source]):
    source: Source
    start: int
    stop: int
    total: int  # the rows that the source must have, padding aside

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.total


def find_pieces(
    name: str, shapes: dict[str, tuple[int, int]], is_stored: Callable[[str], bool]
) -> list[RowRange[str]] | None:
    """The stored modules that make up one of the model's. `shapes` has the outputs and inputs of all of those."""
    rows = shapes[name][0]
    if is_stored(name):
        return [RowRange(name, 0, rows, rows)]
    parent, _, leaf = name.rpartition(".")
    for fused, leaves in FUSIONS:
        members = [f"{parent}.{member}" for member in leaves]
        if leaf == fused and all(map(is_stored, members)):
            # The output projection takes what the queries give, and the rest is shared evenly.
            first = shapes.get(f"{parent}.o_proj", (0, rows // 3))[1] if len(leaves) == 3 else rows // 2
            sizes = [first] + [(rows - first) // (len(leaves) - 1)] * (len(leaves) - 1)
            return [RowRange(member, 0, size, size) for member, size in zip(members, sizes, strict=True)]
        if leaf in leaves and is_stored(f"{parent}.{fused}") and all(member in shapes for member in members):
            return split_rows(f"{parent}.{fused}", {member: shapes[member][0] for member in members})[name]
    return None


def split_rows(source: str, rows: dict[str, int]) -> dict[str, list[RowRange[str]]]:
    """The run that each of these modules takes from a stored one, which holds all of their rows in turn."""
    bounds = [0, *accumulate(rows.values())]
    return {name: [RowRange(source, bounds[at], bounds[at + 1], bounds[-1])] for at, name in enumerate(rows)}
