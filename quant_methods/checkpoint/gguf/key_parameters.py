"""Parameters that a file keeps in its metadata, and not in tensors: see `Family.in_keys`."""

from __future__ import annotations

import math
from array import array
from functools import partial
from typing import TYPE_CHECKING

from quant_methods.checkpoint.gguf.config import GgufFile
from quant_methods.checkpoint.tensors import DerivedTensor, StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.spec import Family, Keys, Shape

if TYPE_CHECKING:
    import torch


def read_key_parameters(file: GgufFile, family: Family) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for key, (name, shape) in family.in_keys.items():
        stated = file.metadata.get(key)
        # llama.cpp also takes one number for all layers.
        values = [stated] * file.layers if type(stated) is float else file.metadata.numbers(key, file.layers)
        if not all(map(math.isfinite, values)):
            raise file.metadata.error(key, "must be finite")
        for index, value in enumerate(values):
            tensors[name.format(index)] = DerivedTensor(key, "float32", shape, partial(_read_number, value, shape))
    return tensors


def take_key_parameters(tensors: dict[str, StoredTensor], family: Family, layers: int) -> Keys:
    """Removes them from `tensors`."""
    keys: Keys = {}
    for key, (name, _) in family.in_keys.items():
        names = [name.format(index) for index in range(layers)]
        if absent := [name for name in names if name not in tensors]:
            raise CheckpointError(f"the checkpoint lacks {absent[0]}, which a GGUF file needs")
        keys[key] = array("f", [tensors.pop(name).read().item() for name in names])
    return keys


def _read_number(value: float, shape: Shape, rows: slice) -> torch.Tensor:
    import torch

    return torch.full(shape, value, dtype=torch.float32, device="cpu")
