"""The parts of a weight, each with the bytes that a kernel reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from quant_methods.weights.layout import Layout, Part


class Routing(NamedTuple):
    """A slot is one of a token's top_k choices of an expert."""

    ids: Tensor  # int32 [slots]; -1 where the id was out of range
    slots: Tensor  # int32 [blocks, tokens]: the slots of one expert, then -1


class Operand(NamedTuple):
    part: Part
    data: Tensor  # with a routing: the address of each expert's bytes, or 0 to skip that expert
    routing: Routing | None = None


def operands(data: Tensor, layout: Layout) -> Iterator[tuple[Operand, slice]]:
    """Each part, and which outputs it gives."""
    data, first = aligned(data), 0
    for part, offset in zip(layout.parts, layout.offsets, strict=True):
        yield Operand(part, data[offset:] if offset else data), slice(first, first + part.out_features)
        first += part.out_features


def aligned(data: Tensor) -> Tensor:
    return data.clone() if data.data_ptr() % 16 else data
