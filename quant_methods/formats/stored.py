"""What every format reader returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.weights.layout import Layout

if TYPE_CHECKING:
    import torch

    from quant_methods.weights.packed import PackedWeight


class StoredWeight(ABC):
    """One quantized module of a checkpoint: recognised and checked from its headers, not yet read. It pickles."""

    name: str  # of the module, as the checkpoint spells it
    format: str  # for people, such as "GPTQ 4-bit" or "GGUF Q4_K"
    tensors: dict[str, StoredTensor]  # all that it accounts for, by their keys in the checkpoint; never the bias
    shape: tuple[int, int]  # outputs, inputs
    padding = 1  # the writer may have rounded both up to a multiple of this; see Layout.cropped

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """One part, or several whose outputs follow one another. Finding it may read small tensors, like zeros."""

    @abstractmethod
    def load(self) -> PackedWeight:
        """Read and repack, a block of rows at a time, on the CPU."""

    @abstractmethod
    def save(self, weight: PackedWeight) -> dict[str, torch.Tensor]:
        """The inverse of `load`: `tensors`, bit for bit, without opening the source again.

        Experts that lie in one stacked tensor each give their slice of it; `save_weights` puts those together.
        """
