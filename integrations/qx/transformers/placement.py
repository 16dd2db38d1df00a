"""Gives each parameter of a model its source in a checkpoint, and fails unless the two account for each other."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from quant_methods.checkpoint import Checkpoint
from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.matrices import round_up
from quant_methods.weights.packed import PackedWeight
from qx.transformers import experts
from qx.transformers.config import QxConfig
from qx.transformers.modules import DtypeSource, matrix_shape, pack
from qx.transformers.names import Names, stacks_experts
from qx.transformers.rounding import round_matrices
from qx.transformers.saving import Origins, Piece


@dataclass
class LazyTensor:
    """Read when transformers indexes it, like a slice of a safetensors file."""

    read: Callable[[], torch.Tensor]
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = self.read()
        return tensor if index is Ellipsis else tensor[index].clone(memory_format=torch.contiguous_format)

    def get_shape(self) -> list[int]:
        return list(self.shape)


class Placement:
    """Packs the modules of a model on the meta device, and builds the lazy `state_dict` that fills it."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, settings: QxConfig, key_mapping: dict[str, str] | None
    ) -> None:
        self.model, self.exact, self.quantization = model, settings.exact, checkpoint.quantization
        self.names = Names(model, key_mapping)
        self.dtype_source = DtypeSource(torch.get_default_dtype())
        self.origins = Origins()
        self.state_dict: dict[str, LazyTensor] = {}

        weights = find_weights(checkpoint)
        claimed = {key for weight in weights.values() for key in weight.tensors}
        # What is yet to be placed, under the model's names.
        dense_keys = self._rename(key for key in checkpoint.tensors if key not in claimed)
        self.dense = {name: (key, checkpoint.tensors[key]) for name, key in dense_keys.items()}
        weight_keys = self._rename(f"{name}.weight" for name in weights)
        self.packed = {_module_of(name): weights[_module_of(key)] for name, key in weight_keys.items()}
        if settings.format and weights:
            raise CheckpointError(f"{model.name_or_path} is quantized already: load it with QxConfig(), and no format")

        self._split_experts(all_of_them=bool(settings.format))
        if settings.format:
            self.packed, self.quantization = round_matrices(model, self.dense, settings)
        self._place_packed()
        self._tie()
        self._place_dense()
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}

    @property
    def converters(self) -> list[Any]:
        return self.names.converters

    def finish(self) -> None:
        """Check what a converter made, whose shape was not known before. Older transformers do not."""
        self.dtype_source.follow(self.model)
        for key, tensor in self.model.state_dict().items():
            if not key.endswith("packed") and tensor.shape != self.shapes.get(key, tensor.shape):
                raise CheckpointError(f"{key} has the shape {list(tensor.shape)}, not {list(self.shapes[key])}")

    def _rename(self, keys: Iterable[str]) -> dict[str, str]:
        renamed: dict[str, str] = {}
        for key in keys:
            if (other := renamed.setdefault(self.names.in_model(key), key)) != key:
                raise CheckpointError(f"{other} and {key} are the same tensor of {type(self.model).__name__}")
        return renamed

    def _split_experts(self, all_of_them: bool) -> None:
        stacks = {name: module for name, module in self.model.named_modules() if experts.is_stacked(module)}
        prefixes = tuple(f"{name}." for name in stacks)
        if stacks and (all_of_them or any(name.startswith(prefixes) for name in self.packed)):
            for module in stacks.values():
                experts.split(module, self.names.expert_projections())
            self.names.converters = [item for item in self.names.converters if not stacks_experts(item)]

    def _place_packed(self) -> None:
        for name, module in self.model.named_modules():
            if (shape := matrix_shape(module)) is None or name not in self.packed:
                continue
            weight = self.packed.pop(name)
            if self.names.converted(f"{name}.weight"):
                raise CheckpointError(f"transformers rearranges {weight.name} as it loads, which qx cannot do packed")
            if weight.shape not in (shape, tuple(round_up(size, weight.padding) for size in shape)):
                raise CheckpointError(f"{_tensors_of(weight)} make a matrix {list(weight.shape)}, not {list(shape)}")
            layout = weight.layout if weight.shape == shape else weight.layout.cropped(*shape)
            pack(module, layout, self.exact, self.dtype_source)
            self.origins.packed[name] = [Piece(weight, 0, shape[0])]
            self.state_dict[f"{name}.packed"] = LazyTensor(partial(_read_packed, module, weight), (layout.nbytes,))
        for name, weight in self.packed.items():
            if not self.names.is_ignored(f"{name}.weight"):
                raise CheckpointError(f"{_tensors_of(weight)} are unused: {type(self.model).__name__} has no {name}")

    def _tie(self) -> None:
        """A packed weight is tied through its bytes. A head that is stored beside it wins over the config's flag."""
        tied = self.model.all_tied_weights_keys
        for keys in list(tied.items()):
            held = [name for name in map(_module_of, keys) if name in self.origins.packed]
            if not held or not keys[0].endswith(".weight"):
                continue
            del tied[keys[0]]
            absent = [_module_of(key) for key in keys if _module_of(key) not in held and key not in self.dense]
            if not absent:
                config = self.model.config
                config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
                continue
            layout = self.model.get_submodule(held[0]).layout
            pack(self.model.get_submodule(absent[0]), layout, self.exact, self.dtype_source)
            tied[f"{absent[0]}.packed"] = f"{held[0]}.packed"

    def _place_dense(self) -> None:
        wanted = self.model.state_dict()
        filled = set(self.state_dict)
        for name, (key, tensor) in self.dense.items():
            module = _module_of(name)
            if converted := self.names.converted(name):
                filled.update(converted)
            elif name in wanted:
                filled.add(name)
                shape = tuple(wanted[name].shape)
                padding = self.origins.packed[module][0].weight.padding if module in self.origins.packed else 1
                if tensor.shape not in (shape, tuple(round_up(size, padding) for size in shape)):
                    raise CheckpointError(f"{tensor} has the wrong shape: the config asks for {list(shape)}")
                self.origins.dense[name] = key, tensor
                rows = slice(shape[0]) if shape else slice(None)
                self.state_dict[name] = LazyTensor(partial(tensor.read, rows), shape)
                continue
            elif self.names.is_ignored(name):
                continue
            elif name.endswith(".bias") and module in self.origins.packed:
                self._require_zero(key, tensor, module)
                continue
            elif len(tensor.shape) < 2:
                self.origins.extras[key] = tensor.read()
            self.origins.dense[name] = key, tensor
            self.state_dict[name] = LazyTensor(tensor.read, tensor.shape)  # if unused, transformers reports it
        for pair in self.model.all_tied_weights_keys.items():
            if filled.intersection(pair):
                filled.update(pair)
        if missing := [key for key in wanted if key not in filled and not self.names.may_be_missing(key)]:
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise CheckpointError(
                f"{self.model.name_or_path} lacks {', '.join(missing[:3])}{more}, which "
                f"{type(self.model).__name__} needs, and qx leaves no weight randomly initialised"
            )

    def _require_zero(self, key: str, bias: StoredTensor, module: str) -> None:
        self.origins.extras[key] = bias.read()
        if self.origins.extras[key].any():
            raise CheckpointError(f"{bias} is not zero, but the config gives {module} no bias")


def _read_packed(module: nn.Module, weight: StoredWeight) -> torch.Tensor:
    shard = getattr(module, "shard", None)
    packed: PackedWeight = weight.load()
    return (packed if shard is None else shard.cut(packed)).data


def _module_of(key: str) -> str:
    return key.rpartition(".")[0]


def _tensors_of(weight: StoredWeight) -> str:
    return ", ".join(map(str, weight.tensors.values()))
