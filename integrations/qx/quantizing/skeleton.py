"""A transformers model without weights, whose parts are filled from a dense checkpoint one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.tensors import DerivedTensor, StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.quantize.layouts import HEAD
from qx.transformers import experts
from qx.transformers.names import Names

ROUTERS = {"gate", "router", "shared_expert_gate"}
NARROWEST = 32  # a thinner matrix steers something, and takes no room

Layers = dict[str, nn.Module]


def matrix(layer: Any) -> Tensor:
    """A view [out, in] of a layer's weight."""
    return layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data


class Skeleton:
    """Names are those to be written: the checkpoint's own, with one module for each expert."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.device, self.tensors = device, dict(checkpoint.tensors)
        if (model_type := str(checkpoint.config.get("model_type"))) not in CONFIG_MAPPING:
            raise CheckpointError(f"transformers does not know the model_type {model_type!r} of config.json")
        config = CONFIG_MAPPING[model_type].from_dict(dict(checkpoint.config))
        with init_empty_weights(include_buffers=False):
            self.model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        names = Names(self.model, None)
        inner = (key for key in self.tensors if key.endswith(".weight") and not key.startswith(HEAD))
        if all(names.in_model(key) == names.prefix + key for key in inner):
            # Saved from the base model, as GPT-2 was. Readers of quantized files expect the full names.
            self.tensors = {
                key if key.startswith(HEAD) else names.prefix + key: tensor for key, tensor in self.tensors.items()
            }
        self._split_experts(names)
        self.model.eval()
        self._keys = {names.in_model(key): key for key in self.tensors}
        self._paths = {module: name for name, module in self.model.named_modules()}
        self.is_tied = f"{HEAD}.weight" not in self.tensors
        for pair in self.model.all_tied_weights_keys.items():
            for name, twin in pair, pair[::-1]:
                if twin in self._keys:
                    self._keys.setdefault(name, self._keys[twin])
        self._check_parameters()
        for name, buffer in self.model.named_buffers():
            stored = self.tensors[self._keys[name]].read().to(buffer.dtype) if name in self._keys else buffer
            buffer.data = stored.to(device)

        lists = [module for module in self.model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
        self.blocks = list(max(lists, key=lambda module: sum(p.numel() for p in module.parameters()), default=()))
        if not any(map(self.layers, self.blocks)):
            raise CheckpointError(f"{type(self.model).__name__} has no list of blocks with linear layers")
        head = self.model.get_output_embeddings()
        is_plain = self._paths.get(head) == HEAD and self.is_tied == bool(self.model.all_tied_weights_keys)
        self.head: nn.Module | None = head if is_plain or f"{HEAD}.weight" in self.tensors else None

    def key(self, module: nn.Module, parameter: str = "weight") -> str:
        return self._keys[f"{self._paths[module]}.{parameter}"]

    def layers(self, block: nn.Module) -> Layers:
        """The linear layers to quantize. Routers stay dense."""
        return {
            self.key(layer).removesuffix(".weight"): layer
            for name, layer in block.named_modules()
            if isinstance(layer, nn.Linear | Conv1D)
            and ROUTERS.isdisjoint(name.split("."))
            and min(layer.weight.shape) >= NARROWEST
        }

    @contextmanager
    def filled(self, root: nn.Module, skip: Callable[[nn.Module], bool] = lambda module: False) -> Iterator[None]:
        """Holds the parameters of `root` and its descendants, as float32."""
        slots = [
            (module, name, parameter)
            for module in root.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if not skip(module)
        ]
        for module, name, _ in slots:
            values = self.tensors[self.key(module, name)].read().to(self.device, torch.float32)
            setattr(module, name, nn.Parameter(values, requires_grad=False))
        yield
        for slot in slots:
            setattr(*slot)

    def _check_parameters(self) -> None:
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if name not in self._keys:
                raise CheckpointError(f"the checkpoint has no tensor for {name} of {type(self.model).__name__}")
            if (tensor := self.tensors[self._keys[name]]).shape != parameter.shape:
                raise CheckpointError(f"{tensor} has the wrong shape: the config asks for {list(parameter.shape)}")
            if "experts" in name and parameter.dim() == 3:
                raise CheckpointError(f"qx cannot quantize the stacked experts of {type(self.model).__name__} ({name})")

    def _split_experts(self, names: Names) -> None:
        keys = {names.in_model(key): key for key in self.tensors}
        for path, module in list(self.model.named_modules()):
            if not experts.is_stacked(module):
                continue
            if module.has_bias:  # no other reader would find stacked biases beside separate experts
                raise CheckpointError(f"qx cannot quantize {type(module).__name__} ({path}), whose experts have biases")
            stacks = [keys.get(f"{path}.{name}") for name in experts.stacked_names(module)]
            experts.split(module, names.expert_projections)
            if not all(stacks):
                continue
            first, down = (self.tensors.pop(str(key)) for key in stacks)
            for index in range(module.count):
                *firsts, last = module.get_submodule(str(index)).named_children()
                for order, (name, layer) in enumerate([*firsts, last]):
                    stack, start = (down, 0) if order == len(firsts) else (first, order * layer.out_features)
                    key = f"{str(stacks[0]).rpartition('.')[0]}.{index}.{name}.weight"
                    reader = partial(_read_expert, stack, index, module.is_transposed, start, layer.out_features)
                    self.tensors[key] = DerivedTensor(key, stack.dtype, tuple(layer.weight.shape), reader)


def _read_expert(stack: StoredTensor, index: int, transposed: bool, start: int, count: int, rows: slice) -> Tensor:
    stored = stack.read(slice(index, index + 1))[0]
    return (stored.T if transposed else stored)[start : start + count][rows].contiguous()
