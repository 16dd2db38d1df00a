"""Merges an adapter into dense tensors as they are read, so that the result gives the unmerged model's logits.

The updates are those of LoRA (Hu et al., arXiv:2106.09685) and DoRA (Liu et al., arXiv:2402.09353).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache

import torch

from quant_methods.checkpoint.tensors import FLOAT_DTYPES, DerivedTensor, StoredTensor
from quant_methods.dense import experts, views
from quant_methods.dense.adapter import Adapter, Lora
from quant_methods.dense.blueprint import Blueprint
from quant_methods.dense.views import Tensors
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EXPERT_KEY, EXPERT_STACKS, FUSED, common_name


def merge(tensors: Tensors, blueprint: Blueprint, adapter: Adapter) -> Tensors:
    merger = _Merger(blueprint.for_merging(tensors, adapter), blueprint, adapter)
    merger.untie()
    for name, tensor in adapter.replacements.items():
        merger.replace(name, tensor, with_twins=True)
    for name, tensor in adapter.copies.items():
        merger.replace(name, tensor)
    for name, (tokens, rows) in adapter.token_rows.items():
        merger.replace_rows(name, tokens, rows)
    for lora in adapter.loras:
        merger.add(lora)
    return merger.restacked()


class _Merger:
    def __init__(self, tensors: Tensors, blueprint: Blueprint, adapter: Adapter) -> None:
        self._blueprint, self._adapter, self._source = blueprint, adapter, adapter.source
        self._tensors: Tensors = {}
        self._keys: dict[str, list[str]] = {}  # by common name
        self._twins: dict[str, list[str]] = {}  # what each key was tied to
        self._unstacked: set[str] = set()
        self._insert(tensors)

    def _insert(self, tensors: Tensors) -> None:
        for key in tensors.keys() - self._tensors.keys():
            self._keys.setdefault(common_name(key), []).append(key)
        self._tensors |= tensors

    def _find(self, name: str) -> list[str]:
        """The tensors that an adapter's name may mean."""
        for spelling in name, self._blueprint.in_model(name):
            keys = [spelling] if spelling in self._tensors else self._keys.get(common_name(spelling))
            if keys:
                return sorted(keys)
        return []

    def _key(self, name: str) -> str:
        keys = self._find(name)
        if len(keys) != 1:
            found = " and ".join(keys) or "no such tensor"
            raise CheckpointError(f"the adapter {self._source} changes {name}, but the model has {found}")
        return keys[0]

    def _misfit(self, tensor: StoredTensor, key: str) -> CheckpointError:
        shape = list(self._tensors[key].shape)
        return CheckpointError(f"the adapter {self._source} is for another model: {tensor} does not fit {key} {shape}")

    def untie(self) -> None:
        """Tied modules are adapted separately, so each needs a tensor of its own."""
        touched = {common_name(name) for name in self._adapter.changed_keys()}
        touched |= {common_name(self._blueprint.in_model(name)) for name in self._adapter.changed_keys()}
        for group in self._blueprint.ties(self._tensors):
            stored = [key for key in group if key in self._tensors]
            if stored and touched.intersection(map(common_name, group)):
                absent = [key for key in group if key not in stored]
                self._insert(dict.fromkeys(absent, self._tensors[stored[0]]))
                tied = [stored[0], *absent]
                self._twins |= dict.fromkeys(tied, tied)

    def replace(self, name: str, tensor: StoredTensor, with_twins: bool = False) -> None:
        parent, _, stack = name.rpartition(".")
        if stack in EXPERT_STACKS and len(tensor.shape) == 3 and not self._find(name):
            for key, matrix in experts.unstacked(name, tensor, self._stacking(parent)).items():
                self.replace(key, matrix)
            return
        self._unstack_for(name)
        if self._blueprint.is_new_head(name):
            self._insert({self._blueprint.in_model(name): tensor})
            return
        key = self._key(name)
        first_fixed_axis = 1 if self._blueprint.has_a_row_for_each_token(key) else 0  # tokens may have been added
        if tensor.shape[first_fixed_axis:] != self._tensors[key].shape[first_fixed_axis:]:
            raise self._misfit(tensor, key)
        if (tensor.dtype in FLOAT_DTYPES) != (self._tensors[key].dtype in FLOAT_DTYPES):
            raise self._misfit(tensor, key)
        twins = self._twins_without_own(key, self._adapter.replacements) if with_twins else []
        self._tensors |= dict.fromkeys([key, *twins], tensor)

    def _twins_without_own(self, key: str, names: Iterable[str]) -> list[str]:
        """Those that were tied to it, and that the adapter does not name too."""
        if key not in self._twins:
            return []
        own = {found for name in names for found in self._find(name)}
        return [twin for twin in self._twins[key] if twin not in own]

    def replace_rows(self, name: str, tokens: list[int], rows: StoredTensor) -> None:
        key = self._key(name)
        count, *width = self._tensors[key].shape
        is_listed = isinstance(tokens, list) and all(type(token) is int and 0 <= token < count for token in tokens)
        if not is_listed:
            raise CheckpointError(
                f"{self._source}: trainable_token_indices does not name rows of {key}, which has {count}"
            )
        if rows.shape != (len(tokens), *width):
            raise self._misfit(rows, key)
        for target in key, *self._twins_without_own(key, self._adapter.token_rows):
            self._tensors[target] = _with_rows(self._tensors[target], tokens, rows)

    def add(self, lora: Lora) -> None:
        parent, _, projection = lora.module.rpartition(".")
        if parent.endswith(".experts") and projection in EXPERT_STACKS:
            self._add_to_experts(lora, parent, projection)
            return
        self._unstack_for(f"{lora.module}.weight")
        if projection == "gate_up_proj" and not self._find(f"{lora.module}.weight"):
            for half in halves_of(lora, self._stacking(parent.rpartition(".")[0]).interleaved):
                self._add_to_matrix(half)
        else:
            self._add_to_matrix(lora)

    def _stacking(self, module: str) -> experts.Stacking:
        keys = self._find(f"{module}.down_proj") or self._find(f"{module}.0.down_proj.weight")
        return self._blueprint.stacking(keys[0].rpartition(".experts.")[0] + ".experts" if keys else module)

    def _add_to_experts(self, lora: Lora, parent: str, projection: str) -> None:
        """A LoRA on a stack, which the checkpoint may hold as a module for each expert."""
        count = lora.a.shape[0] // lora.rank
        if not self._find(lora.module):
            if self._find(f"{parent}.{count}.down_proj.weight"):
                raise CheckpointError(f"the adapter {self._source} has {count} experts in {parent}, and the model more")
            for index in range(count):
                self.add(replace(expert_of(lora, index), module=f"{parent}.{index}.{projection}"))
            return
        key = self._key(lora.module)
        base = self._tensors[key]
        inputs_first = self._stacking(parent).lora_inputs_first
        self._check(lora, key, (count,), inputs_first)
        merged = [_merged(views.slab(base, index), expert_of(lora, index), inputs_first) for index in range(count)]
        self._tensors[key] = views.stacked(key, merged)

    def _add_to_matrix(self, lora: Lora) -> None:
        key = self._key(f"{lora.module}.weight")
        inputs_first = lora.is_embedding or self._blueprint.is_conv1d(key.removesuffix(".weight"))
        self._check(lora, key, (), inputs_first)
        self._tensors[key] = _merged(self._tensors[key], lora, inputs_first)
        extra = lora.bias
        if extra:
            key = self._key(f"{lora.module}.bias")
            bias = self._tensors[key]
            self._tensors[key] = _computed(
                bias, lambda rows: bias.read(rows).float() + lora.scale * extra.read(rows).float()
            )

    def _check(self, lora: Lora, key: str, experts: tuple[int, ...], inputs_first: bool) -> None:
        outputs, inputs = lora.b.shape[0], lora.a.shape[1]
        shape = (inputs, outputs) if inputs_first else (outputs, inputs)
        found = self._tensors[key].shape
        if found != (*experts, *shape):
            raise self._misfit(lora.b if lora.b.shape[0] not in found else lora.a, key)
        for vector in lora.magnitude, lora.bias:
            if vector and vector.shape != lora.b.shape[:1]:
                raise self._misfit(vector, key)

    def _unstack_for(self, name: str) -> None:
        """An adapter that was trained on packed experts names each one, though the dense model stacks them."""
        match = EXPERT_KEY.fullmatch(name)
        if not match or self._find(name):
            return
        for stack in EXPERT_STACKS:
            for key in self._find(f"{match['experts']}.{stack}"):
                parent = key.rpartition(".")[0]
                self._insert(experts.unstacked(key, self._tensors.pop(key), self._blueprint.stacking(parent)))
                self._keys[common_name(key)].remove(key)
                self._unstacked.add(parent)

    def restacked(self) -> Tensors:
        return experts.stacked(self._tensors, {parent: self._blueprint.stacking(parent) for parent in self._unstacked})


def _computed(like: StoredTensor, reader: Callable[[slice], torch.Tensor]) -> StoredTensor:
    return DerivedTensor(like.name, "float32", like.shape, reader)


def _with_rows(base: StoredTensor, tokens: list[int], rows: StoredTensor) -> StoredTensor:
    def read(run: slice) -> torch.Tensor:
        values = base.read(run).float()
        first_row = run.indices(base.shape[0])[0]
        places = torch.tensor(tokens) - first_row
        inside = (places >= 0) & (places < len(values))
        return values.index_copy_(0, places[inside], rows.read()[inside].float())

    return _computed(base, read)


def halves_of(lora: Lora, interleaved: bool) -> Iterator[Lora]:
    """A LoRA on a fused gate and up projection, as one on each. They share its A."""
    parent = lora.module.rpartition(".")[0]
    for position, part in enumerate(FUSED["gate_up_proj"]):
        b = views.halves(lora.b, interleaved)[position]
        magnitude, bias = (
            vector and views.halves(vector, interleaved)[position] for vector in (lora.magnitude, lora.bias)
        )
        yield replace(lora, module=f"{parent}.{part}", b=b, magnitude=magnitude, bias=bias)


def expert_of(lora: Lora, index: int) -> Lora:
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
