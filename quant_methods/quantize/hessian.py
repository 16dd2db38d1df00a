"""The second moments of a layer's inputs, and rounding that uses them to make errors cancel.

For LDLQ, see Chee et al., "QuIP: 2-Bit Quantization of Large Language Models With Guarantees", arXiv:2307.13304.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

DAMPING = 0.025  # added to the diagonal, as a share of its mean
BAND = 256  # rows of a Hessian that one product fills
BATCH = 128  # inputs whose feedback from all earlier ones takes one product


class Hessian:
    """The mean of x x^T, and of |x|, over the inputs seen so far."""

    def __init__(self, width: int, device: torch.device | str = "cpu") -> None:
        self.tokens = 0
        self._upper = torch.zeros(width, width, device=device)
        self._magnitudes = torch.zeros(width, device=device)

    def add(self, inputs: Tensor) -> None:
        x = inputs.reshape(-1, len(self._upper)).float()
        for start in range(0, x.shape[1], BAND):  # symmetry saves half of the work
            self._upper[start : start + BAND, start:].addmm_(x[:, start : start + BAND].T, x[:, start:])
        self._magnitudes += x.abs().sum(0)
        self.tokens += len(x)

    def mean(self) -> Tensor:
        return self._upper.triu().add_(self._upper.triu(1).T).div_(self.tokens)

    def mean_magnitudes(self) -> Tensor:
        return self._magnitudes / self.tokens

    def divide_inputs(self, scales: Tensor) -> None:
        self._upper.div_(scales).div_(scales[:, None])
        self._magnitudes /= scales


def damp(hessian: Tensor, damping: float) -> Tensor:
    """A copy with `damping` times the mean of the diagonal added to it."""
    damped = hessian.clone()
    damped.diagonal().add_(damping * hessian.diagonal().mean())
    return damped


def feedback_factor(damped: Callable[[float], Tensor], damping: float, step: int) -> tuple[Tensor, float]:
    """L of the block LDL^T of `damped(damping)`, and the damping that made it positive definite."""
    while True:
        factor, failed = torch.linalg.cholesky_ex(damped(damping))
        if not failed and factor.isfinite().all():
            break
        if damping > 1e3:
            raise ValueError("no damping makes the Hessian positive definite")
        damping = max(4 * damping, 1e-3)
    columns = factor.unflatten(1, (-1, step)).transpose(0, 1)  # [blocks, width, step]
    diagonal = factor.unflatten(0, (-1, step)).unflatten(2, (-1, step)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    unit = torch.linalg.solve_triangular(diagonal, columns, upper=False, left=False)
    return unit.transpose(0, 1).flatten(1).contiguous(), damping


def round_with_feedback(
    weight: Tensor, factor: Tensor | None, step: int, round_strip: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """Round `weight` [in, out] from its last `step` inputs to its first, each making up for the errors so far.

    `round_strip(start, targets)` returns the rounded values. This is LDLQ, and with a step of 1 it is GPTQ.
    """
    errors = torch.empty_like(weight, memory_format=torch.contiguous_format)
    for first in reversed(range(0, len(weight), BATCH)):
        end = min(first + BATCH, len(weight))
        targets = weight[first:end].clone(memory_format=torch.contiguous_format)
        if factor is not None:
            targets.addmm_(factor[end:, first:end].T, errors[end:])
        for start in reversed(range(first, end, step)):
            stop = start + step
            strip = targets[start - first : stop - first]
            if factor is not None:
                strip.addmm_(factor[stop:end, start:stop].T, errors[stop:end])
            torch.sub(weight[start:stop], round_strip(start, strip), out=errors[start:stop])
    return weight - errors


def output_error(weight: Tensor, rounded: Tensor, hessian: Tensor | None) -> float:
    """The relative L2 error of a layer [out, in] on the inputs behind `hessian`; without one, of its weights."""
    error, signal = (((m if hessian is None else m @ hessian) * m).sum().abs() for m in (weight - rounded, weight))
    return (error / signal).sqrt().item() if signal else 0.0
