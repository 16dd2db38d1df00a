"""How much of an update a rounded matrix holds, and the error that rounding is to keep small."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from quant_methods.errors import CheckpointError

OWN_DAMPING = 0.05  # of each entry of the Hessian's diagonal
COMMON_DAMPING = 0.02  # of its median
# An error in the directions that the update reads costs this many times one in a mean input. Less would lose the
# update on text unlike the calibration, and more adds noise.
EMPHASIS = 40.0
TOLERANCE = 0.03  # of the share kept
ATTEMPTS = 10
MEASURED_ROWS = 64

Result = TypeVar("Result")


@dataclass(frozen=True)
class Survival:
    """The sums of change x update and of the update squared, then of the outputs squared: their errors, and whole."""

    sums: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)

    @staticmethod
    def of(result: Tensor, base: Tensor, update: Tensor, hessian: Tensor | None = None) -> Survival:
        change = result.float() - base
        sample = slice(None, None, max(1, len(base) // MEASURED_ROWS))
        parts = change[sample] - update[sample], base[sample] + update[sample]
        outputs = (((part if hessian is None else part @ hessian) * part).sum().abs() for part in parts)
        return Survival(tuple(total.item() for total in ((change * update).sum(), update.square().sum(), *outputs)))

    def __add__(self, other: Survival) -> Survival:
        return Survival(tuple(a + b for a, b in zip(self.sums, other.sums, strict=True)))

    @property
    def error(self) -> float:
        """Relative L2, of the outputs."""
        return (self.sums[2] / self.sums[3]) ** 0.5 if self.sums[3] else 0.0


def share_kept(survivals: Iterable[Survival]) -> float:
    """The change made, projected on the update. One tensor's excess makes up for no other's loss."""
    pairs = [survival.sums[:2] for survival in survivals]
    size = sum(size for _, size in pairs)
    return sum(min(pair) for pair in pairs) / size if size else 1.0


def objective(update: Tensor, hessian: Tensor | None) -> Tensor:
    """M, such that an error E costs the trace of E M E^T. Its diagonal has a mean of about 1."""
    metric = torch.eye(update.shape[1]) if hessian is None else hessian / hessian.diagonal().mean()
    metric.diagonal().mul_(1 + OWN_DAMPING).add_(COMMON_DAMPING * metric.diagonal().median() + 1e-6)
    if update.any():
        unit = update / update.abs().max()
        directions = unit.T @ unit
        metric.add_(directions, alpha=(EMPHASIS * directions.trace() / directions.square().sum()).item())
    return metric


def amplified(attempt: Callable[[float], tuple[Result, Tensor]], update: Tensor, probe: Tensor | None = None) -> Result:
    """Rounding shrinks an update, so this looks for the gain on it after which it arrives whole.

    `attempt(gain)` gives a result and the change that it makes, which is measured along `probe`, or else the update.
    """
    probe = update if probe is None else probe
    size = (update * probe).sum().item()
    low, high, gain = (0.0, 0.0), None, 1.0  # a bound is a gain and the share that it kept
    best: tuple[float, Result] | None = None
    for _ in range(ATTEMPTS):
        result, change = attempt(gain)
        kept = (change * probe).sum().item() / size if size else 1.0
        if best is None or abs(kept - 1) < best[0]:
            best = abs(kept - 1), result
        if abs(kept - 1) <= TOLERANCE:
            break
        if kept < 1:
            low = gain, kept
        else:
            high = gain, kept
        if high is None:
            gain *= min(3.0, max(kept, 1e-3) ** -0.8)
        else:
            share = (1 - low[1]) / (high[1] - low[1])
            gain = low[0] + (high[0] - low[0]) * min(0.95, max(0.15, share))
    assert best
    return best[1]


def merge_floats(held: Tensor, update: Tensor, dtype: torch.dtype, name: str) -> tuple[Tensor, Survival]:
    """16 bits are a grid too."""
    base = held.float()

    def attempt(gain: float) -> tuple[Tensor, Tensor]:
        values = (base + gain * update).to(dtype)
        return values, values.float() - base

    if not attempt(1)[0].isfinite().all():
        raise CheckpointError(f"{name}, with the adapter merged, is too large for {dtype}")
    is_on_grid = held.dtype == dtype
    values = amplified(attempt, update) if is_on_grid else attempt(1)[0]
    return values, Survival.of(*map(torch.atleast_2d, (values, base, update)))
