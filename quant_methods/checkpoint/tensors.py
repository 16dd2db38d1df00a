"""Tensors known by their header and read on demand.

Reads go into fresh memory and not through a mapping, whose pages would count against the process beside the packed
copy. torch is imported on the first read, so that headers alone open quickly.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from quant_methods.errors import CheckpointError

if TYPE_CHECKING:
    import torch

ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("uint16", "int16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("uint32", "int32", "float32"), 4),
    **dict.fromkeys(("uint64", "int64", "float64"), 8),
}
FLOAT_DTYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class StoredTensor(ABC):
    name: str  # as the file spells it, for messages
    dtype: str  # torch's name for it
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @abstractmethod
    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        """The tensor, or a run of its first axis, in fresh CPU memory."""

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} {list(self.shape)})"


@dataclass(frozen=True)
class FileTensor(StoredTensor):
    """Row-major, little-endian bytes at an offset in a file."""

    path: Path
    offset: int

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        import torch

        shape, start = self.shape, 0
        if shape:
            start, stop, _ = rows.indices(shape[0])
            shape = (stop - start, *shape[1:])
        tensor = torch.empty(shape, dtype=getattr(torch, self.dtype), device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + start * math.prod(shape[1:]) * ITEM_SIZES[self.dtype])
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise CheckpointError(f"{self.path} is truncated: it ends inside {self.name}")
        return tensor


@dataclass(frozen=True)
class DerivedTensor(StoredTensor):
    """A tensor computed from stored ones. `reader` must pickle, as a model keeps it: use `functools.partial`."""

    reader: Callable[[slice], torch.Tensor]

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        return self.reader(rows)
