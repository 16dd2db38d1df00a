"""What an adapter changes in a checkpoint, whatever its format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.dense.views import row_runs
from quant_methods.quantize.hessian import Hessian
from quant_methods.quantize.merging.survival import Survival
from quant_methods.quantize.rtn import require_finite
from qx.quantizing.gguf.inputs import SinkHessian

Tensors = dict[str, Tensor]
Load = Callable[[str], Tensors]  # what `Target.merge` gave for the change of this name


class SplitHessian(SinkHessian):
    """Holds the last quarter of each row apart. Rounding is fitted to the rest, and always looks better there."""

    def __init__(self, width: int, device: torch.device | str = "cpu") -> None:
        super().__init__(width, device)
        self.held_out = SinkHessian(width, device)

    def add(self, inputs: Tensor) -> None:
        axis = 1 if inputs.dim() == 3 else 0
        fitted, held_out = inputs.tensor_split([inputs.shape[axis] - inputs.shape[axis] // 4], axis)
        super().add(fitted)
        if held_out.numel():
            self.held_out.add(held_out.flatten(0, -2))


def moments(seen: Hessian | None) -> tuple[Tensor | None, Tensor | None]:
    """The Hessian to fit a merge to, and the one to check its effect on, as far as there are any."""
    if seen is None:
        return None, None
    if isinstance(seen, SplitHessian) and seen.held_out.mean_magnitudes().sum() > 0:
        return seen.mean(), seen.held_out.mean()
    return seen.mean(), None


class Change(NamedTuple):
    name: str
    size: int  # in weights
    bits: float  # a weight, in the result
    readers: Sequence[nn.Module | None]  # for each of its matrices, the linear layer with the same input


class Target(ABC):
    """The checkpoint to be written. Making one refuses whatever cannot be merged."""

    changes: list[Change]
    advice: str  # how to get a result that keeps more

    @abstractmethod
    def staged(self, job: Mapping[str, Any]) -> AbstractContextManager[Path]:
        """A folder for work, which the same job finds again after a kill."""

    @abstractmethod
    def merge(self, change: Change, seen: Sequence[Hessian | None]) -> tuple[Tensors, Survival]:
        """`seen` has the inputs of each reader."""

    @abstractmethod
    def assemble(self, load: Load) -> Path:
        """The whole result, where it can be tried out."""

    @abstractmethod
    def publish(self) -> None:
        """Put what was assembled in its place."""


def differs(merged: StoredTensor, base: StoredTensor, name: str) -> bool:
    if merged.shape != base.shape:
        return True
    for rows in row_runs(base):
        values = merged.read(rows).float()
        if not torch.equal(values, base.read(rows).float()):
            require_finite(values, f"{name}, with the adapter merged,")
            return True
    return False
