"""A quantized checkpoint as the dense one that an engine expects: the architecture's modules, under its names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial

import torch

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.tensors import MemoryTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EXPERT_NAMINGS
from quant_methods.families.storage import storage_of
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.packed import PackedWeight
from qx.fusions import RowRange
from qx.serving.shapes import DenseShapes
from qx.serving.tracing import Source, StandIn, labelled

NUMBERED = {f".{spelled}.": f".{numbered}." for spelled, numbered in zip(*EXPERT_NAMINGS, strict=True)}


class DenseView:
    """`sources` holds the packed modules, and `tensors` all else."""

    def __init__(self, checkpoint: Checkpoint, weights: Mapping[str, StoredWeight], shapes: DenseShapes) -> None:
        self._checkpoint, self._weights, self._shapes = checkpoint, weights, shapes
        self._transposed = set(shapes["transposed"])
        # A fused weight is asked for once for each of its parts, in a row.
        self._load, self._join = lru_cache(1)(self._read_stored), lru_cache(1)(self._read_regrouped)
        packed = {key for stored in weights.values() for key in stored.tensors}
        self.tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in packed}
        self.sources = {name: Source(name, self._size(name), partial(self._load, name)) for name in weights}
        for name, runs in shapes["regrouped"].items():
            self._regroup(name, runs)

    def stream(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """In order of name, as the engines' loaders group by prefix."""
        for name in sorted({*self.tensors, *(f"{module}.weight" for module in self.sources)}):
            tensor = self.tensor(name, dtype)
            expert = re.search(r"\.experts\.\d+\.(\w+)\.weight$", name)
            if expert and storage_of(self._checkpoint.config).interleaved_gate:
                yield name, tensor.t()  # as in the dense model's stacks, where gate and up alternate
            elif expert and expert[1] == "gate_up_proj":
                for half, rows in zip(("gate", "up"), tensor.chunk(2), strict=True):
                    yield self._engine_name(name.replace("gate_up", half)), rows
            else:
                yield self._engine_name(name), tensor

    def tensor(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """A dense tensor, or the stand-in of a packed one."""
        module, _, kind = name.rpartition(".")
        source = self.sources.get(module)
        if source and kind == "weight":
            stand_in = StandIn.of(source, dtype)
            return stand_in.t() if module in self._transposed else stand_in
        tensor = labelled(self.tensors[name].read(), module)
        return tensor[: source.size[0]] if source and kind == "bias" else tensor  # padded along with its weight

    def _engine_name(self, name: str) -> str:
        """The engines know experts only by the names in each architecture's original checkpoints."""
        if storage_of(self._checkpoint.config).mixtral_names:
            name = name.replace(".mlp.", ".block_sparse_moe.")
        for spelled, numbered in NUMBERED.items():
            if ".block_sparse_moe.experts." in name:
                name = name.replace(spelled, numbered)
            elif ".mlp.experts." in name:
                name = name.replace(numbered, spelled)
        return name

    def _regroup(self, name: str, runs: Sequence[RowRange[str]]) -> None:
        """Put a module of the architecture in place of the stored ones that it is cut from."""
        parts = [source for source, *_ in runs]
        is_packed = any(part in self._weights for part in parts)
        if is_packed:
            size = sum(stop - start for _, start, stop, _ in runs), self._size(parts[0])[1]
            self.sources[name] = Source(name, size, partial(self._join, name))
        for suffix in ("bias",) if is_packed else ("bias", "weight"):
            stored = self._checkpoint.tensors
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
        stored = self._weights.get(name) or self._checkpoint.tensors[f"{name}.weight"]
        outputs, inputs = self._shapes["sizes"].get(name, stored.shape)
        return outputs, inputs

    def _read_stored(self, name: str) -> PackedWeight:
        if name not in self._weights:
            return PackedWeight.from_dense(self._checkpoint.tensors[f"{name}.weight"].read())
        weight = self._weights[name].load()
        is_padded = name in self._shapes["sizes"]
        return PackedWeight(weight.layout.cropped(*self._size(name)), weight.data) if is_padded else weight

    def _read_regrouped(self, name: str) -> PackedWeight:
        runs = self._shapes["regrouped"][name]
        return PackedWeight.concatenate([self._load(part).cut_rows(start, stop) for part, start, stop, _ in runs])
