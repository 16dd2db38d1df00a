"""How llama.cpp's converter lays out the weights that take a patch of pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quant_methods.families.transforms import RowOrder, ValueTransform

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Frames(ValueTransform):
    """A convolution over two frames, of which the file holds one kernel after the other."""

    def from_gguf(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unflatten(0, (2, -1)).movedim(0, 2)

    def to_gguf(self, tensor: torch.Tensor, stored_shape: tuple[int, ...]) -> torch.Tensor:
        return tensor.movedim(2, 0).reshape(stored_shape)

    def model_shape(self, stored_shape: tuple[int, ...]) -> tuple[int, ...]:
        return stored_shape[0] // 2, stored_shape[1], 2, *stored_shape[2:]


@dataclass(frozen=True)
class MovedAxis(ValueTransform):
    stored: int
    in_model: int

    def from_gguf(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(self.stored, self.in_model)

    def to_gguf(self, tensor: torch.Tensor, stored_shape: tuple[int, ...]) -> torch.Tensor:
        return tensor.movedim(self.in_model, self.stored)

    def model_shape(self, stored_shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = list(stored_shape)
        sizes.insert(self.in_model, sizes.pop(self.stored))
        return tuple(sizes)


@dataclass(frozen=True)
class ByColour(RowOrder):
    """The file holds one colour after another, and transformers one pixel after another."""

    colours: int

    def stored_rows(self, count: int) -> list[int]:
        pixels = count // self.colours
        return [colour * pixels + pixel for pixel in range(pixels) for colour in range(self.colours)]
