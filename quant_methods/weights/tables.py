"""The values that a Table weight's codes stand for."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from quant_methods.weights.matrices import GRIDS


@cache
def grid_values(name: str) -> Tensor:
    """One of ggml's vector tables, as float32 [entries, width]."""
    from gguf import quants

    block_type = getattr(quants, name.upper())
    block_type.init_grid()
    with torch.inference_mode(False):
        values = torch.tensor(block_type.grid, dtype=torch.float32, device="cpu").view(-1, GRIDS[name].width)
        return torch.cat([values + 0.125, values - 0.125]) if name == "iq1_s" else values


@cache
def grid_nibbles(name: str) -> tuple[Tensor, tuple[float, ...]]:
    """A grid as one int32 an entry, and the 16 values that its nibbles select.

    Element j is the low nibble of byte j, and element 4 + j its high nibble. Bit 3 of a nibble is left for the sign.
    """
    values, indices = grid_values(name).unique(return_inverse=True)
    shifts = torch.tensor([0, 8, 16, 24, 4, 12, 20, 28], device="cpu")[: indices.shape[1]]
    magnitudes = values.tolist() + [0.0] * (8 - len(values))
    return (indices << shifts).sum(1).int(), (*magnitudes, *(-value for value in magnitudes))


def as_int8(table: tuple[float, ...]) -> tuple[list[int], float]:
    """Integers within ±127 and the unit that turns them into the table: exactly where it can be done."""
    largest = max(map(abs, table)) or 1.0
    for unit in (2.0**-exponent for exponent in range(8)):
        if largest / unit <= 127 and all((value / unit).is_integer() for value in table):
            return [int(value / unit) for value in table], unit
    # The largest entries are the rarest, so every unit near the finest is tried.
    units = (largest / (127 - step / 16) for step in range(256))
    unit = min(units, key=lambda unit: sum((round(value / unit) * unit - value) ** 2 for value in table))
    return [round(value / unit) for value in table], unit
