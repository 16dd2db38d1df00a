"""How much of an update a rounded matrix holds, and the error that rounding is to keep small."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from quant_methods.errors import CheckpointError

OWN_DAMPING = 0.05  # of each entry of the Hessian's diagonal
COMMON_DAMPING = 0.02  # of its median
# An error in the directions that the update reads costs this many times one in a mean input. With less, the update is
# overdone on the calibration text, and more adds noise.
EMPHASIS = 10.0
EMPHASIS_WITHOUT_TEXT = 40.0
AIM, TOLERANCE = 1.015, 0.025  # of the share kept. The search comes from below, so an aim of 1 would fall short
ATTEMPTS = 10
# Of the share in the held-out outputs, over that in the weights. Text of another kind sees less than they do.
EFFECT_AIM, EFFECT_TOLERANCE = 1.05, 0.04
LEANINGS = 5
MEASURED_ROWS = 64

Result = TypeVar("Result")
Attempt = Callable[[float, Tensor], tuple[Result, Tensor]]  # gives a result, and the change that it makes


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
        emphasis = EMPHASIS_WITHOUT_TEXT if hessian is None else EMPHASIS
        metric.add_(directions, alpha=(emphasis * directions.trace() / directions.square().sum()).item())
    return metric


class Probes(NamedTuple):
    """Matrices like the update. A change is projected on each, to find a share of the update."""

    weights: Tensor
    outputs: Tensor  # on the inputs that rounding is fitted to
    held_out: Tensor  # on other inputs, which tell what new text will see

    @staticmethod
    def of(update: Tensor, hessian: Tensor | None, held_out: Tensor | None) -> Probes:
        def through(moments: Tensor) -> Tensor:
            diagonal = moments.diagonal()
            return (update @ moments + COMMON_DAMPING * diagonal.median() * update) / diagonal.mean()

        outputs = update if hessian is None else through(hessian)
        return Probes(update, outputs, outputs if held_out is None else through(held_out.cpu()))

    def changed(self, change: Callable[[Tensor], Tensor]) -> Probes:
        return Probes(*map(change, self))


def carried(attempt: Attempt[Result], update: Tensor, pull: Tensor, probes: Probes) -> Result:
    """The result in which the update arrives whole, both in the weights and in the layer's outputs.

    The codes of loud inputs cost most to move, so quiet inputs tend to carry the update in their place, and its effect
    falls short. The pull then leans towards the outputs' probe, as by a Lagrange multiplier, until it is whole.

    Args:
        attempt: rounds, given a gain on the update, and the pull for that gain.
        pull: the update times the metric.
    """
    gain, leaning = 1.0, 0.0
    low, high = None, None  # a bound is a leaning and the effect that it had
    best: tuple[float, Result] | None = None
    towards_outputs = _share(pull, probes.outputs, update) * probes.outputs

    def leaning_attempt(gain: float) -> tuple[Result, Tensor]:
        return attempt(gain, gain * (pull + leaning * towards_outputs))

    for _ in range(LEANINGS):
        gain, result, change = _search_gain(leaning_attempt, update, probes.weights, gain)
        kept = _share(change, update, probes.weights)
        effect = _share(change, update, probes.held_out) / kept / EFFECT_AIM if kept > 0 else 1.0
        if best is None or abs(effect - 1) < best[0]:
            best = abs(effect - 1), result
        if abs(effect - 1) <= EFFECT_TOLERANCE:
            break
        if effect < 1:
            low = leaning, effect
        else:
            high = leaning, effect
        leaning = _between(low, high) if low and high else 2 * leaning + 0.6 * (1 - effect)
    assert best
    return best[1]


def _share(change: Tensor, update: Tensor, probe: Tensor) -> float:
    size = (update * probe).sum().item()
    return (change * probe).sum().item() / size if size else AIM


def _between(low: tuple[float, float], high: tuple[float, float]) -> float:
    """Where the line through two points reaches 1, but not too near either."""
    share = (1 - low[1]) / (high[1] - low[1])
    return low[0] + (high[0] - low[0]) * min(0.95, max(0.15, share))


def _search_gain(
    attempt: Callable[[float], tuple[Result, Tensor]], update: Tensor, probe: Tensor, gain: float = 1.0
) -> tuple[float, Result, Tensor]:
    """Rounding shrinks an update. This finds the gain that makes up for that, with its result and change."""
    low, high = (0.0, 0.0), None  # a bound is a gain and the share that it kept
    best: tuple[float, tuple[float, Result, Tensor]] | None = None
    for _ in range(ATTEMPTS):
        result, change = attempt(gain)
        kept = _share(change, update, probe) / AIM
        if best is None or abs(kept - 1) < best[0]:
            best = abs(kept - 1), (gain, result, change)
        if abs(kept - 1) <= TOLERANCE:
            break
        if kept < 1:
            low = gain, kept
        else:
            high = gain, kept
        gain = _between(low, high) if high else gain * min(3.0, max(kept, 1e-3) ** -0.8)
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
    values = _search_gain(attempt, update, update)[1] if is_on_grid else attempt(1)[0]
    return values, Survival.of(*map(torch.atleast_2d, (values, base, update)))
