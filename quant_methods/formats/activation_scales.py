"""AWQ's `act.scales`. Where an activation function alone precedes a layer, as in Falcon, BLOOM or StarCoder, AWQ has no
weight to fold its scales into, and divides the function's output by them. Here that layer scales its own input.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from quant_methods.checkpoint.tensors import FLOAT_DTYPES, StoredTensor, from_bits
from quant_methods.errors import CheckpointError
from quant_methods.formats.bits import as_float32
from quant_methods.formats.reader import Tensors, check_finite
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.layout import Layout

if TYPE_CHECKING:
    import torch

    from quant_methods.weights.packed import PackedWeight

SCALES_KEY = re.compile(r"(.*)\.(act|act_fn|activation_fn|gelu_impl)\.scales")
NEXT_LAYERS = ("dense_4h_to_h", "down_proj", "fc_out", "c_proj", "fc2")


class ScaledInputWeight(StoredWeight):
    def __init__(self, module: StoredWeight, key: str, scales: StoredTensor) -> None:
        if scales.dtype not in FLOAT_DTYPES or scales.shape != module.shape[1:]:
            raise CheckpointError(f"{scales} should hold a float for each of {module.name}'s {module.shape[1]} inputs")
        self.module, self.key = module, key
        self.name, self.format, self.shape = module.name, module.format, module.shape
        self.tensors = module.tensors | {key: scales}

    @cached_property
    def bits(self) -> np.ndarray:
        """Kept for saving, as the reciprocals cannot give them back."""
        scales = self.tensors[self.key]
        return check_finite(scales.read_bits(), scales.dtype, scales.name)

    @property
    def divisors(self) -> np.ndarray:
        return as_float32(self.bits, self.tensors[self.key].dtype)

    @cached_property
    def layout(self) -> Layout:
        if abs(self.divisors).min() < np.finfo(np.float32).tiny:
            raise CheckpointError(f"{self.key} holds a zero, and the activations are divided by it")
        if (self.divisors == 1).all():  # as AutoAWQ leaves those that it does not search
            return self.module.layout
        return Layout.of(replace(self.module.layout.parts[0], input_scale_dtype="float32"))

    def load(self) -> PackedWeight:
        weight = _under(self.layout, self.module.load())
        if weight.part.input_scale_dtype:
            weight.write({"input_scales": from_bits(1 / self.divisors, "float32")})
        return weight

    def save(self, weight: PackedWeight) -> dict[str, torch.Tensor]:
        tensors = self.module.save(_under(self.module.layout, weight))
        return tensors | {self.key: from_bits(self.bits.copy(), self.tensors[self.key].dtype)}


def _under(layout: Layout, weight: PackedWeight) -> PackedWeight:
    """A copy of the fields that both layouts have."""
    result = type(weight).empty(layout, weight.data.device)
    for name in result.part.sections.keys() & weight.part.sections.keys():
        result.section(name).copy_(weight.section(name))
    return result


def with_activation_scales(weights: Iterable[StoredWeight], tensors: Tensors) -> Iterator[StoredWeight]:
    matches = (SCALES_KEY.fullmatch(key) for key in tensors if key.endswith(".scales"))
    keys = {match[1]: match[0] for match in matches if match}
    for weight in weights:
        parent, _, leaf = weight.name.rpartition(".")
        key = keys.pop(parent, None) if leaf in NEXT_LAYERS else None
        yield ScaledInputWeight(weight, key, tensors[key]) if key else weight


def without_activation_scales(weights: Mapping[str, StoredWeight]) -> dict[str, StoredWeight]:
    """The modules as AWQ's own readers see them, which apply `act.scales` themselves."""
    return {name: it.module if isinstance(it, ScaledInputWeight) else it for name, it in weights.items()}
