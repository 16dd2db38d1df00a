"""How a product is divided among programs. The sizes come from reading the compiled code, not from timing it."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Literal, NamedTuple

import torch

from quant_methods.kernels.triton.description import Coding
from quant_methods.weights.matrices import ceil_div, round_up

# Beyond these many rows, a product decodes into scratch memory and calls torch's dense product.
FUSED_TOKENS = 512
NARROW_TOKENS = 128  # without a wide tile: backward, and for dense and scattered codings
SCALAR_TOKENS = 16  # without tensor cores
SCRATCH_WEIGHTS = 1 << 26  # decoded at a time
WARPS_PER_PROCESSOR = 16  # wanted, so that some compute while others wait for memory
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
    "scalar": (Tile(16, 32, 64, stages=2), Tile(64, 32, 32, stages=2)),  # without tensor cores
}
# For more than 64 tokens. Each decoded weight serves 128, so that tensor cores set the pace and not the decoding.
WIDE_TILE = Tile(128, 128, 64, warps=8)
# On Ampere, warps that lie side by side along the tokens each decode the same weights. With four, only two do.
# Heavy codings have no registers left for a quarter of the sums.
AMPERE_WIDE_TILES = {"light": Tile(128, 128, 32), "heavy": Tile(128, 128, 32, warps=8)}
TRANSPOSED_TILES = (Tile(16, 32, 64, stages=2), Tile(64, 32, 64, stages=2))
DECODE_TILE = Tile(0, 32, 128)
LOOKUP_TILE = Tile(0, 8, 128)


class Hardware(NamedTuple):
    processors: int
    # Of its tensor cores. Ada and the consumer Blackwells have Ampere's, and Triton does not use Turing's.
    generation: Literal["turing", "ampere", "hopper", "blackwell", "amd"]

    @staticmethod
    def of(processors: int, major: int, is_amd: bool) -> Hardware:
        if is_amd:
            return Hardware(processors, "amd")
        if major < 8:
            return Hardware(processors, "turing")
        return Hardware(processors, "hopper" if major == 9 else "blackwell" if major in (10, 11) else "ampere")


@cache
def hardware(device: torch.device) -> Hardware:
    properties = torch.cuda.get_device_properties(device)
    found = Hardware.of(properties.multi_processor_count, properties.major, bool(torch.version.hip))
    if found.generation == "turing":
        warnings.warn(
            f"Triton uses no tensor cores on {properties.name}, so qx's own kernels will be slow: above "
            f"{SCALAR_TOKENS} rows they decode each weight to memory for torch's dense product.",
            stacklevel=2,
        )
    return found


def product_tile(coding: Coding, x: torch.Tensor, tokens: int) -> Tile:
    kind = _kind(coding, x)
    if tokens > TILES[kind][-1].tokens and _has_wide_tile(coding, x):
        return AMPERE_WIDE_TILES[kind] if hardware(x.device).generation == "ampere" else WIDE_TILE
    return smallest(TILES[kind], tokens)


def smallest(tiles: tuple[Tile, ...], tokens: int) -> Tile:
    return next((tile for tile in tiles if tokens <= tile.tokens), tiles[-1])


def is_fused(coding: Coding, x: torch.Tensor, tokens: int) -> bool:
    if tokens > FUSED_TOKENS:
        return False
    return _has_wide_tile(coding, x) or tokens <= (SCALAR_TOKENS if _kind(coding, x) == "scalar" else NARROW_TOKENS)


def split_span(length: int, programs: int, tile: Tile, device: torch.device) -> int:
    """How much of a sum of `length` terms one program takes, if there are `programs` without splitting it."""
    warps = WARPS_PER_PROCESSOR // 2 if tile.tokens >= WIDE_TILE.tokens else WARPS_PER_PROCESSOR  # registers run out
    splits = max(warps // tile.warps * hardware(device).processors // programs, 1)
    return round_up(ceil_div(length, splits), SHORTEST_SPAN)


def launch_options(tile: Tile, device: torch.device) -> dict[str, int]:
    generation = hardware(device).generation
    options = {"num_warps": tile.warps, "num_stages": 2 if generation == "amd" else tile.stages}
    # Left to itself, the assembler spills a few registers there in order to stay within 128.
    return {**options, "maxnreg": 255} if generation == "blackwell" else options


def _has_wide_tile(coding: Coding, x: torch.Tensor) -> bool:
    return _kind(coding, x) in ("light", "heavy") and coding.family != "dense"


def _kind(coding: Coding, x: torch.Tensor) -> str:
    if x.dtype is torch.float32 or hardware(x.device).generation == "turing":
        return "scalar"
    if coding.family == "row_trellis" or (coding.family == "grouped" and coding.run < 16):
        return "scattered"
    return "light" if coding.family == "grouped" and coding.run >= 32 and coding.values != "grid" else "heavy"
