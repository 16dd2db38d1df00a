"""Quantized experts that lie together in one tensor, for E experts of N outputs and K inputs:

experts.<projection>_blocks  uint8 [E, N, K/32, 16]  gpt-oss's E2M1 codes, with `_scales` [E, N, K/32]
experts.<projection>         [E, N, K] or [E, K, N]  8-bit codes, or bytes of two 4-bit codes along K
  with `_scale_inv`, `_scale` or `_weight_scale`     a grid of blocks, with its axes in the order of the codes';
                                                     or one value for each output, for each expert, or for all

Granite calls the two stacks `input_linear.weight` and `output_linear.weight`.

Readers are shown each expert as a module of its own, `experts.<index>.<projection>`, with the usual tensors.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from quant_methods.checkpoint.contents import MAX_EXPERTS
from quant_methods.checkpoint.tensors import FLOAT_DTYPES, DerivedTensor, FileTensor, StoredTensor, transposed
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EXPERT_PROJECTIONS
from quant_methods.families.storage import storage_of
from quant_methods.formats.reader import Tensors
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.layout import Layout

if TYPE_CHECKING:
    import torch

    from quant_methods.weights.packed import PackedWeight

MAX_STACKED = 4096
STACK_KEY = re.compile(
    r"(?P<experts>(.*\.)?experts)\.(?P<projection>(gate_up|gate|up|down)_proj)([._](?P<suffix>\w+))?"
)
GRANITE_KEY = re.compile(r"(.*\.block_sparse_moe)\.(input|output)_linear\.(\w+)")
GRANITE_PROJECTIONS = {"input": "gate_up_proj", "output": "down_proj"}
SUFFIXES = {"blocks": "weight", "scales": "weight_scale", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}


@dataclass(frozen=True)
class Stack:
    """One tensor of the checkpoint, and how an expert's share is taken from it."""

    key: str
    tensor: StoredTensor
    is_shared: bool  # one value for all experts
    is_transposed: bool

    def share(self, index: int) -> StoredTensor:
        stack = self.tensor
        if self.is_shared:
            return stack
        shape = stack.shape[1:] if len(stack.shape) < 4 else (stack.shape[1], math.prod(stack.shape[2:]))
        share: StoredTensor
        if isinstance(stack, FileTensor):
            offset = stack.offset + index * (stack.nbytes // stack.shape[0])
            share = FileTensor(stack.name, stack.dtype, shape, stack.path, offset)
        else:
            share = DerivedTensor(stack.name, stack.dtype, shape, partial(_read_share, stack, index, shape))
        return transposed(share) if self.is_transposed else share

    def put(self, whole: torch.Tensor, index: int, share: torch.Tensor) -> None:
        target = whole if self.is_shared else whole[index]
        target.copy_((share.T if self.is_transposed else share).reshape(target.shape))


def _read_share(stack: StoredTensor, index: int, shape: tuple[int, ...], rows: slice) -> torch.Tensor:
    share = stack.read(slice(index, index + 1)).reshape(shape)
    return share[rows] if shape else share


class Position(NamedTuple):
    expert: int
    stacks: Mapping[str, Stack]  # by the suffix that a reader sees


class StackedExpert(StoredWeight):
    """Its `tensors` are its own shares of the stacks, with outputs first, under the stacks' keys."""

    def __init__(self, module: StoredWeight, position: Position) -> None:
        self.module, self.index = module, position.expert
        self.name, self.format, self.shape = module.name, module.format, module.shape
        self.stacks = {key: position.stacks[key.rpartition(".")[2]] for key in module.tensors}
        self.tensors = {self.stacks[key].key: tensor for key, tensor in module.tensors.items()}

    @property
    def layout(self) -> Layout:
        return self.module.layout

    def load(self) -> PackedWeight:
        return self.module.load()

    def save(self, weight: PackedWeight) -> dict[str, torch.Tensor]:
        return {self.stacks[key].key: tensor for key, tensor in self.module.save(weight).items()}


def unstack(
    tensors: Tensors, config: dict[str, Any], method: str
) -> tuple[dict[str, StoredTensor], dict[str, Position]]:
    """The tensors with each quantized stack replaced by its experts', and where each of those modules lies."""
    unstacked = dict(tensors)
    positions: dict[str, Position] = {}
    for experts, projections in _stack_keys(tensors).items():
        weights = {name: tensors[keys["weight"]] for name, keys in projections.items() if "weight" in keys}
        quantized = [name for name, weight in weights.items() if _is_quantized_stack(weight)]
        if not quantized:
            continue
        inputs_first = _has_inputs_first(weights, config, method)
        for projection in quantized:
            stacks = _stacks(tensors, projections[projection], inputs_first, method)
            if len(positions) > len(EXPERT_PROJECTIONS) * MAX_EXPERTS:
                raise CheckpointError(f"{weights[projection]} is past the limit of {MAX_EXPERTS} experts in all layers")
            for stack in stacks.values():
                del unstacked[stack.key]
            for index in range(weights[projection].shape[0]):
                name = f"{experts}.{index}.{projection}"
                if f"{name}.weight" in unstacked:
                    raise CheckpointError(f"the checkpoint has both {stacks['weight'].key} and {name}.weight")
                positions[name] = Position(index, stacks)
                unstacked |= {f"{name}.{suffix}": stack.share(index) for suffix, stack in stacks.items()}
    return unstacked, positions


def _is_quantized_stack(weight: StoredTensor) -> bool:
    return len(weight.shape) > 2 and weight.dtype not in (*FLOAT_DTYPES, "float64")


def _stack_keys(tensors: Tensors) -> dict[str, dict[str, dict[str, str]]]:
    """By the module that holds the experts, then by projection, then by the suffix that a reader sees."""
    found: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for key in tensors:
        granite = GRANITE_KEY.fullmatch(key) if "_linear." in key else None
        spelled = f"{granite[1]}.experts.{GRANITE_PROJECTIONS[granite[2]]}.{granite[3]}" if granite else key
        match = STACK_KEY.fullmatch(spelled)
        if not match or match["suffix"] == "bias":
            continue
        suffix = SUFFIXES.get(match["suffix"], match["suffix"] or "weight")
        other = found[match["experts"]][match["projection"]].setdefault(suffix, key)
        if other != key:
            raise CheckpointError(f"the checkpoint has both {other} and {key}")
    return found


def _has_inputs_first(weights: Mapping[str, StoredTensor], config: dict[str, Any], method: str) -> bool:
    """One stack may be square, but those of the first and the last projection fit together in only one order."""
    if any(len(weight.shape) == 4 for weight in weights.values()):
        return False
    for weight in weights.values():
        if len(weight.shape) != 3:
            raise CheckpointError(f"{weight} has the wrong shape for a stack of experts")
    text = config.get("text_config")
    hidden = (config | text if isinstance(text, dict) else config).get("hidden_size")
    widths = {order: _widths(weights, order, method) for order in (False, True)}
    fitting = [order for order, (outer, inner) in widths.items() if len(outer) == len(inner) == 1]
    if len(fitting) == 2:  # experts without a gate
        fitting = [order for order in fitting if list(widths[order][0]) == [hidden]]
    if not fitting:
        listed = " and ".join(map(str, weights.values()))
        raise CheckpointError(f"{listed} have the wrong shapes for experts with a hidden_size of {hidden}")
    return fitting[0] if len(fitting) == 1 else storage_of(config).inputs_first


def _widths(weights: Mapping[str, StoredTensor], inputs_first: bool, method: str) -> tuple[set[float], set[float]]:
    """The model's width and an expert's, according to each stack."""
    outer: set[float] = set()
    inner: set[float] = set()
    for projection, weight in weights.items():
        outputs, inputs = weight.shape[:0:-1] if inputs_first else weight.shape[1:]
        if "int8" in weight.dtype and method != "compressed-tensors":  # a byte holds two FP4 codes
            inputs *= 2
        if projection == "down_proj":
            outer.add(outputs)
            inner.add(inputs)
        else:
            outer.add(inputs)
            inner.add(outputs / 2 if projection == "gate_up_proj" else outputs)
    return outer, inner


def _stacks(tensors: Tensors, keys: Mapping[str, str], inputs_first: bool, method: str) -> dict[str, Stack]:
    codes, stacks = tensors[keys["weight"]], {}
    if 0 in codes.shape or codes.shape[0] > MAX_STACKED:
        raise CheckpointError(f"{codes} has the wrong shape for a stack of at most {MAX_STACKED} experts")
    if not keys.keys() & {"weight_scale", "weight_scale_inv", "qscale_weight"}:
        raise CheckpointError(f"{codes} is a stack of quantized experts, and lacks its tensor of scales")
    for suffix, key in keys.items():
        tensor = tensors[key]
        is_shared = tensor.shape[:1] != codes.shape[:1]
        if is_shared and math.prod(tensor.shape) != 1:
            raise CheckpointError(f"{tensor} has the wrong shape for the {codes.shape[0]} experts of {codes.name}")
        is_transposed = inputs_first and len(tensor.shape) == 3 and not is_shared
        if method == "fbgemm-fp8" and suffix == "weight_scale" and tensor.shape[-1:] == (1,):
            is_transposed = False  # its down projections have inputs first, but their scales have outputs first
        stacks[suffix] = Stack(key, tensor, is_shared, is_transposed)
    return stacks


def save_weights(weights: Iterable[tuple[StoredWeight, PackedWeight]]) -> dict[str, torch.Tensor]:
    """What each module's `save` gives, with experts put back in their stacks."""
    saved: dict[str, torch.Tensor] = {}
    missing: dict[str, set[int]] = {}
    for stored, weight in weights:
        tensors = stored.save(weight)
        if not isinstance(stored, StackedExpert):
            saved |= tensors
            continue
        for stack in stored.stacks.values():
            if stack.key not in saved:
                saved[stack.key] = tensors[stack.key].new_empty(stack.tensor.shape)
                missing[stack.key] = set() if stack.is_shared else set(range(stack.tensor.shape[0]))
            stack.put(saved[stack.key], stored.index, tensors[stack.key])
            missing[stack.key].discard(stored.index)
    for key, indexes in missing.items():
        if indexes:
            raise CheckpointError(f"{key} holds all of a layer's experts, and expert {min(indexes)} is not packed")
    return saved
