"""A GGUF file's tensors, tied to the modules of the skeleton that they come from."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quant_methods.checkpoint.gguf.views import row_numbers
from quant_methods.checkpoint.gguf.writing.planned import Planned
from quant_methods.checkpoint.tensors import DerivedTensor, StoredTensor
from quant_methods.families.names import EXPERT_KEY, EXPERT_PROJECTIONS
from quant_methods.quantize.ggml.mixes import EMBEDDING, HEAD
from qx.quantizing.gguf_source import plan_model
from qx.quantizing.skeleton import Skeleton

LINEAR = nn.Linear | Conv1D


class Layout:
    """While a block is filled, the plan reads its parameters as they are then, with whatever was folded into them."""

    def __init__(
        self, skeleton: Skeleton, tokenizer: Any, generation_config: dict[str, Any] | None, like: Container[str] | None
    ) -> None:
        self._skeleton, self.head = skeleton, skeleton.head
        self._modules: dict[str, nn.Module] = dict(skeleton.model.named_modules())
        self.names = {module: name for name, module in self._modules.items()}
        self._stand_ins: Mapping[nn.Module, Tensor] = {}
        inner = tuple(f"{self.names[block]}." for block in skeleton.blocks)
        live: dict[str, StoredTensor] = {}
        for name, _ in skeleton.model.named_parameters():
            stored = skeleton.values.get(name)
            if stored and name.startswith(inner):
                live[name] = DerivedTensor(stored.name, "float32", stored.shape, partial(self._read, name, stored))
        self.plan = plan_model(skeleton, tokenizer, generation_config, live, like)
        self.shapes = {tensor.name: tensor.shape for tensor in self.plan.tensors}
        self._head_name = HEAD if HEAD in self.shapes else EMBEDDING
        self.stages = self._stages()

    def readers(self, tensor: Planned) -> list[nn.Module | None]:
        """For each of its matrices, the linear layer that takes the same input, if there is one."""
        if tensor.name == self._head_name:
            return [self.head]
        layers = [self._module(key) for key in tensor.sources] or [None] * len(tensor.values)
        return [layer if isinstance(layer, LINEAR) else None for layer in layers]

    def tables(self, tensor: Planned) -> list[nn.Module]:
        """The embeddings that look up its rows. An encoder and a decoder may each have one."""
        first = self._module(tensor.sources[0]) if tensor.sources else None
        if not isinstance(first, nn.Embedding):
            return []
        stored = {
            module: self._skeleton.values.get(f"{name}.weight")
            for module, name in self.names.items()
            if isinstance(module, nn.Embedding)
        }
        return [module for module in stored if stored[module] is stored[first]]

    def is_observable(self, tensor: Planned) -> bool:
        """Whether every use of it is that of a module which calibration can watch."""
        is_head = tensor.name == self._head_name and self._skeleton.model.can_generate()
        return all(self.readers(tensor)) or (bool(self.tables(tensor)) and not is_head)

    def in_file_order(self, tensor: Planned, hessian: Tensor) -> Tensor:
        if tensor.columns is None:
            return hessian
        columns = row_numbers(tensor.columns, len(hessian), to_gguf=True)
        return hessian[columns][:, columns]

    @contextmanager
    def showing(self, row_values: Mapping[nn.Module, Tensor]) -> Iterator[None]:
        """Meanwhile each row of these layers reads as one number, which the plan moves as it does the row."""
        self._stand_ins = row_values
        try:
            yield
        finally:
            self._stand_ins = {}

    def _read(self, name: str, stored: StoredTensor, rows: slice) -> Tensor:
        path, _, leaf = name.rpartition(".")
        module = self._modules[path]
        values = getattr(module, leaf).data
        if leaf == "weight" and module in self._stand_ins:
            numbers = self._stand_ins[module]
            values = (numbers if isinstance(module, Conv1D) else numbers[:, None]).expand(values.shape)
        if values.is_meta:
            return stored.read(rows).float()
        return (values[rows] if values.dim() else values).to("cpu", torch.float32, copy=True)

    def _module(self, key: str) -> nn.Module | None:
        """An encoder's keys lack its prefix, and an expert's layers may be fused or go by other names."""
        match = EXPERT_KEY.fullmatch(key)
        expert = self._modules.get(key.rsplit(".", 2)[0])
        if match and expert:
            layers = list(expert.children())
            return layers[-1 if match["projection"] == EXPERT_PROJECTIONS[-1] else 0]
        path = key.rpartition(".")[0]
        return self._modules.get(path, self._modules.get(f"{self._skeleton.model.base_model_prefix}.{path}"))

    def _stages(self) -> dict[nn.Module | None, list[Planned]]:
        """The tensors of each block, of the head, and under None all others."""
        owners: dict[Any, nn.Module] = {inner: block for block in self._skeleton.blocks for inner in block.modules()}
        groups: dict[str, list[Planned]] = {}
        for tensor in self.plan.tensors:
            prefix = re.match(r".*blk\.\d+\.", tensor.name)
            groups.setdefault(prefix[0] if prefix else tensor.name, []).append(tensor)
        stages: dict[nn.Module | None, list[Planned]] = {}
        for group in groups.values():
            modules = (self._module(key) for tensor in group for key in tensor.sources)
            root = next((owners[module] for module in modules if module in owners), None)
            if self.readers(group[0]) == [self.head]:
                root = root or self.head
            stages.setdefault(root, []).extend(group)
        return stages
