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

Tensors = dict[str, Tensor]
Load = Callable[[str], Tensors]  # what `Target.merge` gave for the change of this name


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
