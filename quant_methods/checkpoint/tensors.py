"""Tensors known by their header and read on demand.

Reads go into fresh memory and not through a mapping, whose pages would count against the process beside the packed
copy. torch is imported on the first read, so that headers alone open quickly.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from io import RawIOBase
from typing import TYPE_CHECKING

from quant_methods.checkpoint.remote import File
from quant_methods.errors import CheckpointError

if TYPE_CHECKING:
    import numpy as np
    import torch

ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("uint16", "int16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("uint32", "int32", "float32"), 4),
    **dict.fromkeys(("uint64", "int64", "float64"), 8),
}
FLOAT_DTYPES = ("float16", "bfloat16", "float32")

_last_file: ContextVar[dict[File, RawIOBase] | None] = ContextVar("last_file", default=None)


@contextmanager
def keeping_files_open() -> Iterator[None]:
    """Meanwhile this thread closes a file only to read another. Opening one costs more than a small tensor does."""
    held: dict[File, RawIOBase] = {}
    token = _last_file.set(held)
    try:
        yield
    finally:
        _last_file.reset(token)
        _close(held)


def _close(held: dict[File, RawIOBase]) -> None:
    while held:
        held.popitem()[1].close()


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

    def read_bits(self, rows: slice = slice(None)) -> np.ndarray:
        """Like `read`, as unsigned integers of the same width."""
        return as_bits(self.read(rows))

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} {list(self.shape)})"


@dataclass(frozen=True)
class FileTensor(StoredTensor):
    """Row-major, little-endian bytes at an offset in a file."""

    path: File
    offset: int

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        import torch

        tensor = torch.empty(self._shape_of(rows), dtype=getattr(torch, self.dtype), device="cpu")
        self._fill(tensor.view(-1).view(torch.uint8).numpy(), rows)
        return tensor

    def read_bits(self, rows: slice = slice(None)) -> np.ndarray:
        import numpy as np

        array = np.empty(self._shape_of(rows), f"u{ITEM_SIZES[self.dtype]}")
        self._fill(array, rows)
        return array

    def _shape_of(self, rows: slice) -> tuple[int, ...]:
        return (len(range(self.shape[0])[rows]), *self.shape[1:]) if self.shape else ()

    def _fill(self, buffer: np.ndarray, rows: slice) -> None:
        held = _last_file.get()
        if held is None:
            with self.path.open("rb", buffering=0) as file:
                return self._fill_from(file, buffer, rows)
        kept = held.get(self.path)
        if kept is None:
            _close(held)
            kept = held[self.path] = self.path.open("rb", buffering=0)
        self._fill_from(kept, buffer, rows)

    def _fill_from(self, file: RawIOBase, buffer: np.ndarray, rows: slice) -> None:
        if not buffer.size:
            return
        skipped = rows.indices(self.shape[0])[0] * self.nbytes // self.shape[0] if self.shape and rows.start else 0
        file.seek(self.offset + skipped)
        rest = buffer.data.cast("B")
        while count := file.readinto(rest):  # one call reads at most 2 GB
            if count == len(rest):
                return
            rest = rest[count:]
        raise CheckpointError(f"{self.path} is truncated: it ends inside {self.name}")


@dataclass(frozen=True)
class DerivedTensor(StoredTensor):
    """A tensor computed from stored ones. `reader` must pickle, as a model keeps it: use `functools.partial`."""

    reader: Callable[[slice], torch.Tensor]

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        return self.reader(rows)


@dataclass(frozen=True, eq=False)
class MemoryTensor(StoredTensor):
    """A tensor that was never written to a file."""

    tensor: torch.Tensor

    @staticmethod
    def of(name: str, tensor: torch.Tensor) -> MemoryTensor:
        return MemoryTensor(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor)

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        return (self.tensor[rows] if self.shape else self.tensor).to("cpu", copy=True)


def transposed(tensor: StoredTensor) -> StoredTensor:
    return DerivedTensor(tensor.name, tensor.dtype, tensor.shape[::-1], partial(_read_transposed, tensor))


def _read_transposed(tensor: StoredTensor, rows: slice) -> torch.Tensor:
    return tensor.read().T[rows].contiguous()


def as_bits(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's bits as unsigned integers, which NumPy can hold for every dtype."""
    import torch

    return tensor.detach().cpu().view(getattr(torch, f"uint{8 * tensor.element_size()}")).numpy()


def from_bits(bits: np.ndarray, dtype: str) -> torch.Tensor:
    """The inverse of `as_bits`. The last axis is reinterpreted if the widths differ."""
    import numpy as np
    import torch

    return torch.from_numpy(np.require(bits, requirements=["C", "W"]).view(f"u{ITEM_SIZES[dtype]}")).view(
        getattr(torch, dtype)
    )
