"""What llama.cpp's converter does to a tensor, and how to undo it. Moves of rows or columns leave a matrix packed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class RowOrder(ABC):
    @abstractmethod
    def stored_rows(self, count: int) -> list[int]:
        """Where the file keeps each of transformers' `count` rows."""


@dataclass(frozen=True)
class Interleave(RowOrder):
    """Within each head, the file alternates between the two halves that transformers rotates against each other."""

    head_size: int

    def stored_rows(self, count: int) -> list[int]:
        within = [*range(0, self.head_size, 2), *range(1, self.head_size, 2)]
        return [start + row for start in range(0, count, self.head_size) for row in within]


@dataclass(frozen=True)
class HeadOrder(RowOrder):
    """transformers groups value heads by their key head. The file has the first of each group, then the second..."""

    key_heads: int
    value_heads: int
    first_row: int = 0  # of the value heads; those before it stay

    def stored_rows(self, count: int) -> list[int]:
        size = (count - self.first_row) // self.value_heads
        heads = [head for key in range(self.key_heads) for head in range(key, self.value_heads, self.key_heads)]
        moved = [self.first_row + head * size + row for head in heads for row in range(size)]
        return [*range(self.first_row), *moved]


@dataclass(frozen=True)
class ByGroup(RowOrder):
    """The file holds one kind of rows after another. transformers holds each group's share of every kind together."""

    groups: int
    sizes: tuple[int, ...]  # rows of each kind in one group

    def stored_rows(self, count: int) -> list[int]:
        starts = accumulate((self.groups * size for size in self.sizes), initial=0)
        kinds = list(zip(starts, self.sizes, strict=False))
        return [
            start + group * size + row for group in range(self.groups) for start, size in kinds for row in range(size)
        ]


@dataclass(frozen=True)
class Columns:
    """A move of a matrix's columns. Packed blocks stay as they are, and the layer permutes its input instead."""

    order: RowOrder


@dataclass(frozen=True)
class Conv1D:
    """transformers holds this matrix as [inputs, outputs] when it is dense."""


class ValueTransform(ABC):
    """A change that only a dense tensor can take."""

    is_arithmetic = False  # it then works in float32

    @abstractmethod
    def from_gguf(self, tensor: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def to_gguf(self, tensor: torch.Tensor, stored_shape: tuple[int, ...]) -> torch.Tensor: ...

    def model_shape(self, stored_shape: tuple[int, ...]) -> tuple[int, ...]:
        return stored_shape


@dataclass(frozen=True)
class PlusOne(ValueTransform):
    """transformers scales by 1 + weight, and the file holds the sum."""

    is_arithmetic = True

    def from_gguf(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor - 1

    def to_gguf(self, tensor: torch.Tensor, stored_shape: tuple[int, ...]) -> torch.Tensor:
        return tensor + 1


@dataclass(frozen=True)
class NegExp(ValueTransform):
    """The file holds a state-space decay as -exp(A_log)."""

    is_arithmetic = True

    def from_gguf(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor <= 0).all():
            raise ValueError("holds a decay that is not negative")
        return tensor.double().neg().log().float()

    def to_gguf(self, tensor: torch.Tensor, stored_shape: tuple[int, ...]) -> torch.Tensor:
        return -tensor.exp()


@dataclass(frozen=True)
class Indices(ValueTransform):
    """Integers that each pick one of `count` things."""

    count: int

    def from_gguf(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.min() < 0 or tensor.max() >= self.count:
            raise ValueError(f"holds an index outside 0 to {self.count - 1}")
        return tensor

    def to_gguf(self, tensor: torch.Tensor, stored_shape: tuple[int, ...]) -> torch.Tensor:
        return self.from_gguf(tensor)


@dataclass(frozen=True)
class Reshape(ValueTransform):
    shape: tuple[int, ...]  # in transformers

    def from_gguf(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(self.shape)

    def to_gguf(self, tensor: torch.Tensor, stored_shape: tuple[int, ...]) -> torch.Tensor:
        return tensor.reshape(stored_shape)

    def model_shape(self, stored_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.shape


@dataclass(frozen=True)
class Transpose(ValueTransform):
    def from_gguf(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.T

    def to_gguf(self, tensor: torch.Tensor, stored_shape: tuple[int, ...]) -> torch.Tensor:
        return tensor.T

    def model_shape(self, stored_shape: tuple[int, ...]) -> tuple[int, ...]:
        return stored_shape[::-1]


Transform = RowOrder | Columns | Conv1D | ValueTransform
PLUS_ONE = (PlusOne(),)
