"""gpt-oss's MXFP4 experts, for E experts of N outputs and K inputs:

experts.<projection>_blocks  uint8 [E, N, K/32, 16]  E2M1 codes
experts.<projection>_scales  uint8 [E, N, K/32]      E8M0

Each expert becomes the module `experts.<index>.<projection>`. The rows of `gate_up_proj` alternate gate and up.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from quant_methods.checkpoint.tensors import DerivedTensor, FileTensor, StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats.reader import Tensors
from quant_methods.formats.scaled import MXFP4, ScaledWeight
from quant_methods.formats.stored import StoredWeight

if TYPE_CHECKING:
    import torch

    from quant_methods.weights.packed import PackedWeight

MAX_EXPERTS = 4096


class StackedExpert(ScaledWeight):
    """Its `tensors` are its own slices of the stacks, as matrices, under the stacks' keys."""

    def __init__(self, stack: str, index: int, tensors: Tensors) -> None:
        self.stack, self.index = stack, index
        parent, _, projection = stack.rpartition(".")
        self.stack_shapes = {key: tensors[key].shape for key in (self.key("blocks"), self.key("scales"))}
        slices = {key: _slice(tensors[key], index) for key in self.stack_shapes}
        super().__init__(f"{parent}.{index}.{projection}", slices, replace(MXFP4, codes="blocks", scale="scales"))

    def key(self, suffix: str) -> str:
        return f"{self.stack}_{suffix}"


def read_stack(stack: str, tensors: Tensors) -> Iterator[StackedExpert]:
    blocks, scales = tensors[f"{stack}_blocks"], tensors.get(f"{stack}_scales")
    if scales is None:
        raise CheckpointError(f"{blocks} lacks its tensor {stack}_scales")
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16) or not 0 < scales.shape[0] <= MAX_EXPERTS:
        raise CheckpointError(f"{blocks} and {scales} have the wrong shape for a stack of MXFP4 experts")
    return (StackedExpert(stack, index, tensors) for index in range(scales.shape[0]))


def _slice(stack: StoredTensor, index: int) -> StoredTensor:
    shape = (stack.shape[1], math.prod(stack.shape[2:]))
    if isinstance(stack, FileTensor):
        return replace(stack, shape=shape, offset=stack.offset + index * (stack.nbytes // stack.shape[0]))
    return DerivedTensor(stack.name, stack.dtype, shape, partial(_read_slice, stack, index))


def _read_slice(stack: StoredTensor, index: int, rows: slice) -> torch.Tensor:
    return stack.read(slice(index, index + 1))[0].flatten(1)[rows]


def save_weights(weights: Iterable[tuple[StoredWeight, PackedWeight]]) -> dict[str, torch.Tensor]:
    """What each module's `save` gives, with experts put back in their stacks."""
    saved: dict[str, torch.Tensor] = {}
    missing: dict[str, set[int]] = {}
    for stored, weight in weights:
        for key, tensor in stored.save(weight).items():
            if not isinstance(stored, StackedExpert):
                saved[key] = tensor
                continue
            if key not in saved:
                saved[key] = tensor.new_empty(stored.stack_shapes[key])
                missing[key] = set(range(len(saved[key])))
            saved[key][stored.index] = tensor.view(saved[key].shape[1:])
            missing[key].discard(stored.index)
    for key, indexes in missing.items():
        if indexes:
            raise CheckpointError(f"{key} holds all of a layer's experts, and expert {min(indexes)} is not packed")
    return saved
