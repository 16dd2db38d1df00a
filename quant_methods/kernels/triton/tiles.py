"""How a product is divided among programs. The sizes come from reading the compiled code, not from timing it."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch

from quant_methods.kernels.triton.description import Coding
from quant_methods.weights.matrices import ceil_div, round_up

FUSED_TOKENS = 128  # beyond this, 16-bit products decode into scratch memory and call torch's dense product
SCRATCH_WEIGHTS = 1 << 26  # decoded at a time
PROGRAMS_PER_PROCESSOR = 4  # wanted, so that some compute while others wait for memory
SHORTEST_SPAN = 256  # of a split


class Tile(NamedTuple):
    tokens: int
    rows: int
    columns: int
    warps: int = 4
    stages: int = 3


# The first that holds all the tokens is used, or else the last.
TILES = {
    "light": (Tile(16, 64, 128, stages=4), Tile(32, 64, 128), Tile(64, 64, 64)),
    "heavy": (Tile(16, 64, 64), Tile(32, 64, 64), Tile(64, 64, 64)),  # for codings that need many registers
    "scattered": (Tile(16, 64, 32), Tile(64, 64, 32)),  # for those that load something for every weight
    "float32": (Tile(16, 32, 64, stages=2), Tile(64, 32, 32, stages=2)),
}
TRANSPOSED_TILES = (Tile(16, 32, 64, stages=2), Tile(64, 32, 64, stages=2))
DECODE_TILE = Tile(0, 32, 128)
LOOKUP_TILE = Tile(0, 8, 128)


class Hardware(NamedTuple):
    processors: int
    hopper: bool


@cache
def hardware(device: torch.device) -> Hardware:
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.multi_processor_count, properties.major == 9)


def product_tile(coding: Coding, dtype: torch.dtype, tokens: int) -> Tile:
    if dtype is torch.float32:
        kind = "float32"
    elif coding.family == "row_trellis" or (coding.family == "grouped" and coding.run < 16):
        kind = "scattered"
    else:
        kind = "light" if coding.family == "grouped" and coding.run >= 32 and coding.values != "grid" else "heavy"
    return smallest(TILES[kind], tokens)


def smallest(tiles: tuple[Tile, ...], tokens: int) -> Tile:
    return next((tile for tile in tiles if tokens <= tile.tokens), tiles[-1])


def is_fused(dtype: torch.dtype, tokens: int) -> bool:
    """float32 always is, as torch's product may be set to round it to TF32."""
    return tokens <= FUSED_TOKENS or dtype is torch.float32


def split_span(length: int, programs: int, device: torch.device) -> int:
    """How much of a sum of `length` terms one program takes, if there are `programs` without splitting it."""
    splits = max(PROGRAMS_PER_PROCESSOR * hardware(device).processors // programs, 1)
    return round_up(ceil_div(length, splits), SHORTEST_SPAN)
