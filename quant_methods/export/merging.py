"""Merges an adapter into dense tensors as they are read, so that the result gives the unmerged model's logits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from quant_methods.checkpoint.tensors import FLOAT_DTYPES, DerivedTensor, StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.export import views
from quant_methods.export.adapter import Adapter, Lora
from quant_methods.export.architecture import EMBEDDINGS, HEADS, common_name, find_module, is_conv1d, leaf, text_config
from quant_methods.export.naming import Tensors


def merge(tensors: Tensors, config: dict[str, Any], adapter: Adapter) -> Tensors:
    merger = _Merger(_untied(tensors, adapter), config, adapter.source)
    for name, tensor in adapter.replacements.items():
        merger.replace(name, tensor)
    for whole in adapter.loras:
        for lora in merger.per_expert(whole):
            merger.add(lora)
    return merger.tensors


def _untied(tensors: Tensors, adapter: Adapter) -> Tensors:
    """A tied head and embedding are adapted separately, so the head needs a tensor of its own."""
    touched = [*(f"{lora.module}.weight" for lora in adapter.loras), *map(common_name, adapter.replacements)]
    embedding = find_module(tensors, EMBEDDINGS)
    if not embedding or not find_module(touched, HEADS + EMBEDDINGS) or find_module(tensors, HEADS):
        return tensors
    prefix = "language_model." if embedding.startswith("language_model.") else ""
    return tensors | {f"{prefix}lm_head.weight": tensors[embedding]}


class _Merger:
    def __init__(self, tensors: Tensors, config: dict[str, Any], source: Path) -> None:
        self.tensors, self._config, self._source = dict(tensors), config, source
        self._keys: dict[str, list[str]] = {}
        for key in tensors:
            self._keys.setdefault(common_name(key), []).append(key)

    def _key(self, name: str) -> str:
        keys = [name] if name in self.tensors else self._keys.get(common_name(name), [])
        if len(keys) != 1:
            found = " and ".join(keys) or "no such tensor"
            raise CheckpointError(f"the adapter {self._source} changes {name}, but the model has {found}")
        return keys[0]

    def _misfit(self, tensor: StoredTensor, key: str) -> CheckpointError:
        shape = list(self.tensors[key].shape)
        return CheckpointError(f"the adapter {self._source} is for another model: {tensor} does not fit {key} {shape}")

    def replace(self, name: str, tensor: StoredTensor) -> None:
        key = self._key(name)
        resizable = leaf(key.rpartition(".")[0]) in HEADS + EMBEDDINGS
        if tensor.shape[resizable:] != self.tensors[key].shape[resizable:] or tensor.dtype not in FLOAT_DTYPES:
            raise self._misfit(tensor, key)
        self.tensors[key] = tensor

    def per_expert(self, lora: Lora) -> Iterator[Lora]:
        """A LoRA on stacked experts, as one for each expert's module if that is how the model holds them."""
        experts, _, parameter = lora.module.rpartition(".")
        if not experts.endswith(".experts") or common_name(lora.module) in self._keys:
            yield lora
            return
        count = lora.a.shape[0] // lora.rank
        parts = ("gate_proj", "up_proj") if parameter == "gate_up_proj" else (parameter,)
        if common_name(f"{experts}.{count}.{parts[0]}.weight") in self._keys:
            raise CheckpointError(f"the adapter {self._source} has {count} experts in {experts}, and the model more")
        rows = lora.b.shape[0] // len(parts)
        for index in range(count):
            expert = _expert_of(lora, index)
            for position, part in enumerate(parts):
                yield replace(
                    expert, module=f"{experts}.{index}.{part}", b=views.narrowed(expert.b, position * rows, rows)
                )

    def add(self, lora: Lora) -> None:
        is_stack = common_name(lora.module) in self._keys
        key = self._key(lora.module if is_stack else f"{lora.module}.weight")
        base = self.tensors[key]
        inputs_first = lora.is_embedding or is_conv1d(lora.module, self._config)
        if is_stack:
            inputs_first = text_config(self._config).get("model_type") == "gpt_oss"
        shape = (lora.b.shape[0], lora.a.shape[1])[:: -1 if inputs_first else 1]
        if base.shape != ((lora.a.shape[0] // lora.rank, *shape) if is_stack else shape):
            raise self._misfit(lora.b if lora.b.shape[0] not in base.shape else lora.a, key)
        for vector in lora.magnitude, lora.bias:
            if vector and vector.shape != lora.b.shape[:1]:
                raise self._misfit(vector, key)
        if is_stack:
            experts = [_merged(_slab(base, i), _expert_of(lora, i), inputs_first) for i in range(base.shape[0])]
            self.tensors[key] = views.stacked(key, experts)
        else:
            self.tensors[key] = _merged(base, lora, inputs_first)
        if extra := lora.bias:
            key = self._key(f"{lora.module}.bias")
            bias = self.tensors[key]
            self.tensors[key] = _computed(
                bias, lambda rows: bias.read(rows).float() + lora.scale * extra.read(rows).float()
            )


def _computed(like: StoredTensor, reader: Callable[[slice], torch.Tensor]) -> StoredTensor:
    return DerivedTensor(like.name, "float32", like.shape, reader)


def _slab(stack: StoredTensor, index: int) -> StoredTensor:
    return DerivedTensor(
        stack.name, stack.dtype, stack.shape[1:], lambda rows: stack.read(slice(index, index + 1))[0, rows]
    )


def _expert_of(lora: Lora, index: int) -> Lora:
    """PEFT stacks A as [experts * rank, in] and B as [out, rank * experts]."""
    b, count = lora.b, lora.a.shape[0] // lora.rank
    return replace(
        lora,
        a=views.narrowed(lora.a, index * lora.rank, lora.rank),
        b=DerivedTensor(b.name, b.dtype, (b.shape[0], lora.rank), lambda rows: b.read(rows)[:, index::count]),
    )


def _merged(base: StoredTensor, lora: Lora, inputs_first: bool) -> StoredTensor:
    def added(rows: slice) -> torch.Tensor:
        left, right = (lora.a.read().T[rows], lora.b.read().T) if inputs_first else (lora.b.read(rows), lora.a.read())
        return base.read(rows).float().addmm_(left.float(), right.float(), alpha=lora.scale)

    @cache
    def column_norms() -> torch.Tensor:
        return torch.stack([added(rows).norm(dim=0) for rows in views.row_runs(base)]).norm(dim=0)

    def read(rows: slice) -> torch.Tensor:
        if lora.magnitude is None:
            return added(rows)
        if inputs_first:
            factors = lora.magnitude.read().float() / column_norms()
            return added(rows).mul_(factors)
        weight = added(rows)
        return weight.mul_((lora.magnitude.read(rows).float() / weight.norm(dim=1))[:, None])

    return _computed(base, read)
