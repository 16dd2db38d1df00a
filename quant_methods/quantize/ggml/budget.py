"""The types that lose least within a number of bytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from quant_methods.weights.matrices import ceil_div

STEPS = 1 << 17  # into which the bytes above the smallest choice are cut
WIDE_CHOICES = ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")
NARROW_CHOICES = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")


class Option(NamedTuple):
    nbytes: int
    loss: float


def choices(columns: int) -> tuple[str, ...]:
    """From the smallest type to the largest."""
    return NARROW_CHOICES if columns % 256 else WIDE_CHOICES


def spend(options: Mapping[str, Mapping[str, Option]], budget: int) -> dict[str, str]:
    """One option for each tensor, by dynamic programming. The budget must hold the smallest of each."""
    floors = {name: min(option.nbytes for option in own.values()) for name, own in options.items()}
    spare = budget - sum(floors.values())
    unit = max(1, ceil_div(spare, STEPS))
    least = np.zeros(spare // unit + 1)  # the loss of the tensors so far, within each number of units
    trail = []
    for name, own in options.items():
        prices = [ceil_div(option.nbytes - floors[name], unit) for option in own.values()]
        totals = np.full((len(own), len(least)), np.inf)
        for total, price, option in zip(totals, prices, own.values(), strict=True):
            total[price:] = least[: max(0, len(least) - price)] + option.loss
        least = totals.min(0)
        trail.append((name, prices, totals.argmin(0).astype(np.uint8)))
    chosen, left = {}, len(least) - 1
    for name, prices, best in reversed(trail):
        chosen[name] = list(options[name])[best[left]]
        left -= prices[best[left]]
    return chosen
