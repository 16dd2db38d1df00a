"""A quantized checkpoint as the dense one that an engine expects: the architecture's modules, under its names."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial

import torch

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.tensors import MemoryTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EXPERT_KEY, EXPERT_NAMINGS
from quant_methods.families.storage import storage_of
from quant_methods.formats.stored import StoredWeight
from quant_methods.inspection.architecture import without_quantization
from quant_methods.weights.packed import PackedWeight
from qx.fusions import RowRange
from qx.serving.models import served
from qx.serving.shapes import DenseShapes
from qx.serving.tracing import Joined, Source, StandIn, labelled

NOTES = ("_name_or_path", "transformers_version", "use_cache")  # keys of a config that change no result
NUMBERED = {f".{spelled}.": f".{numbered}." for spelled, numbered in zip(*EXPERT_NAMINGS, strict=True)}


def _is_in(layer: str, name: str) -> bool:
    return name.startswith(f"{layer}.") and EXPERT_KEY.fullmatch(name) is not None


class DenseView:
    """`sources` holds the packed modules, and `tensors` all else."""

    def __init__(self, checkpoint: Checkpoint, weights: Mapping[str, StoredWeight], shapes: DenseShapes) -> None:
        self.checkpoint, self.weights, self.shapes = checkpoint, weights, shapes
        self._transposed = set(shapes["transposed"])
        # A fused weight is asked for once for each of its parts, in a row.
        self._load, self._join = lru_cache(1)(self._read_stored), lru_cache(1)(self._read_regrouped)
        packed = {key for stored in weights.values() for key in stored.tensors}
        self.tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in packed}
        self.sources = {name: Source(name, self._size(name), partial(self._load, name)) for name in weights}
        for name, runs in shapes["regrouped"].items():
            self._regroup(name, runs)

    def form(self) -> str:
        """A digest of all but the values."""
        config = {key: value for key, value in without_quantization(self.checkpoint.config).items() if key not in NOTES}
        dense = {name: tensor.shape for name, tensor in self.tensors.items()}
        packed = {name: stored.layout.key for name, stored in self.weights.items()}
        return hashlib.sha256(json.dumps([config, dense, packed], sort_keys=True).encode()).hexdigest()

    def stream(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """In order of name, as the engines' loaders group by prefix."""
        stacks_experts = storage_of(self.checkpoint.config).stacked_experts
        names, layers = {*self.tensors, *(f"{module}.weight" for module in self.sources)}, set()
        for name in sorted(names):
            expert = EXPERT_KEY.fullmatch(name)
            if expert and stacks_experts:
                if expert["experts"] not in layers:
                    layers.add(expert["experts"])
                    yield from self._stacks(expert["experts"], names, dtype)
            elif expert and expert["projection"] == "gate_up_proj" and expert["kind"] == "weight":
                for half, rows in zip(("gate", "up"), self.tensor(name, dtype).chunk(2), strict=True):
                    yield self._engine_name(name.replace("gate_up", half)), rows
            else:
                yield self._engine_name(name), self.tensor(name, dtype)

    def tensor(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """A dense tensor, or the stand-in of a packed one."""
        module, _, kind = name.rpartition(".")
        source = self.sources.get(module)
        if source and kind == "weight":
            stand_in = StandIn.of(source, dtype)
            return stand_in.t() if module in self._transposed else stand_in
        tensor = labelled(self.tensors[name].read(), module)
        return tensor[: source.size[0]] if source and kind == "bias" else tensor  # padded along with its weight

    def _stacks(self, layer: str, names: set[str], dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """A layer's experts as the dense checkpoints of such a model have them: all in one tensor."""
        storage = storage_of(self.checkpoint.config)
        count = 1 + max(int(name.removeprefix(layer).split(".")[1]) for name in names if _is_in(layer, name))
        gate_up = ["gate_up_proj"] if f"{layer}.0.gate_up_proj.weight" in names else ["gate_proj", "up_proj"]
        if storage.interleaved_gate and len(gate_up) > 1:
            raise CheckpointError(f"{layer} has its gate and up apart, and the engines need their rows to alternate")
        for stack, parts in ("gate_up_proj", gate_up), ("down_proj", ["down_proj"]):
            for kind, suffix in ("weight", ""), ("bias", "_bias"):
                keys = [f"{layer}.{index}.{part}.{kind}" for index in range(count) for part in parts]
                missing = [key for key in keys if key not in names]
                if kind == "bias" and len(missing) == len(keys):
                    continue
                if missing:
                    raise CheckpointError(f"the checkpoint has no {missing[0]}")
                members = [self.tensor(key, dtype) for key in keys]
                tensor = (torch.cat(members) if kind == "bias" else Joined.of(members)).unflatten(0, (count, -1))
                is_turned = (storage.inputs_first or served(self.checkpoint.config).inputs_first) and kind == "weight"
                yield self._engine_name(f"{layer}.{stack}{suffix}"), tensor.mT if is_turned else tensor

    def _engine_name(self, name: str) -> str:
        """The engines know only the names in each architecture's original checkpoints."""
        if storage_of(self.checkpoint.config).mixtral_names:
            name = name.replace(".mlp.", ".block_sparse_moe.")
        for spelled, numbered in NUMBERED.items():
            if ".block_sparse_moe.experts." in name:
                name = name.replace(spelled, numbered)
            elif ".mlp.experts." in name:
                name = name.replace(numbered, spelled)
        for part, published in served(self.checkpoint.config).names.items():
            name = name.replace(part, published)
        first = name.partition(".")[0]
        return self.shapes["nested"].get(first, first) + name.removeprefix(first)

    def _regroup(self, name: str, runs: Sequence[RowRange[str]]) -> None:
        """Put a module of the architecture in place of the stored ones that it is cut from."""
        parts = [source for source, *_ in runs]
        is_packed = any(part in self.weights for part in parts)
        if is_packed:
            size = sum(stop - start for _, start, stop, _ in runs), self._size(parts[0])[1]
            self.sources[name] = Source(name, size, partial(self._join, name))
        for suffix in ("bias",) if is_packed else ("bias", "weight"):
            stored = self.checkpoint.tensors
            if all(f"{part}.{suffix}" in stored for part in parts):
                rows = [stored[f"{part}.{suffix}"].read(slice(start, stop)) for part, start, stop, _ in runs]
                self.tensors[f"{name}.{suffix}"] = MemoryTensor.of(f"{name}.{suffix}", torch.cat(rows))
            elif any(stored[key].read().any() for part in parts if (key := f"{part}.{suffix}") in stored):
                raise CheckpointError(f"only some of {', '.join(parts)} have a bias, and the model fuses them")
        for part in parts:
            self.sources.pop(part, None)
            self.tensors.pop(f"{part}.weight", None)
            self.tensors.pop(f"{part}.bias", None)

    def _size(self, name: str) -> tuple[int, int]:
        stored = self.weights.get(name) or self.checkpoint.tensors[f"{name}.weight"]
        outputs, inputs = self.shapes["sizes"].get(name, stored.shape)
        return outputs, inputs

    def _read_stored(self, name: str) -> PackedWeight:
        if name not in self.weights:
            return PackedWeight.from_dense(self.checkpoint.tensors[f"{name}.weight"].read())
        weight = self.weights[name].load()
        is_padded = name in self.shapes["sizes"]
        return PackedWeight(weight.layout.cropped(*self._size(name)), weight.data) if is_padded else weight

    def _read_regrouped(self, name: str) -> PackedWeight:
        runs = self.shapes["regrouped"][name]
        return PackedWeight.concatenate([self._load(part).cut_rows(start, stop) for part, start, stop, _ in runs])
