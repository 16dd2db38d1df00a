"""The modules of qx's own format, which is how a GGUF file is opened and how a model that came from one is saved.

With T a block type of `ggml.py`, or for the parts of a module also a float dtype:

<module>.T                   uint8 [outputs, bytes a row]
<module>.input_order         int32 [inputs]: column c of those blocks takes the input input_order[c]
<module>.rows.<n>.T          the n-th run of rows, where the runs differ in type
<module>.head_keys.T         [heads, inputs, key size]    latent attention's matrix, whose rows are each head's
<module>.head_values.T       [heads, value size, inputs]  keys and then its values
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from quant_methods.checkpoint.contents import HEAD_KEYS, HEAD_VALUES, INPUT_ORDER, ROW_RUNS, join_heads
from quant_methods.checkpoint.tensors import FLOAT_DTYPES, MemoryTensor, StoredTensor, as_bits, from_bits
from quant_methods.errors import CheckpointError
from quant_methods.formats.ggml import TYPES, GgmlWeight
from quant_methods.formats.reader import Arrays, Blocks, Reader, Tensors
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.matrices import Dense

if TYPE_CHECKING:
    import torch

    from quant_methods.weights.packed import PackedWeight

_RUN = re.compile(rf"(.+)\.{ROW_RUNS}\.(\d{{1,9}})")


class PermutedWeight(GgmlWeight):
    """A block may span inputs that transformers keeps apart, so the blocks stay and the inputs move."""

    def __init__(self, name: str, tensors: Tensors, type_name: str) -> None:
        super().__init__(name, tensors, type_name)
        self.claim(tensors, INPUT_ORDER, ("int32",), self.shape[1:])

    def describe(self) -> Part:
        return replace(super().describe(), permuted=True)

    def load(self) -> PackedWeight:
        order = self.read(INPUT_ORDER)
        if not np.array_equal(np.sort(order), np.arange(len(order))):
            raise CheckpointError(f"{self.tensor(INPUT_ORDER)} does not name each input once")
        weight = super().load()
        weight.write({"order": from_bits(order, "int32")})
        return weight

    def encode(self, fields: Arrays) -> Arrays:
        return super().encode(fields) | {INPUT_ORDER: fields["order"]}


class FloatRows(Reader):
    """A dense run among packed ones."""

    def __init__(self, name: str, tensors: Tensors, dtype: str) -> None:
        super().__init__(name)
        rows, columns = self.claim(tensors, dtype, (dtype,), (None, None)).shape
        self.shape, self.format = (rows, columns), dtype

    def describe(self) -> Part:
        return Part(Dense(*self.shape, self.format))

    def decode(self) -> Blocks:
        yield 0, {"values": self.read(self.format)}

    def encode(self, fields: Arrays) -> Arrays:
        return {self.format: fields["values"]}


class MixedRows(StoredWeight):
    """One module of transformers that the file holds as several tensors, of different types."""

    def __init__(self, name: str, runs: dict[int, StoredWeight]) -> None:
        if sorted(runs) != list(range(len(runs))) or len({run.shape[1] for run in runs.values()}) > 1:
            raise CheckpointError(f"{name}.{ROW_RUNS} lacks a run, or its runs differ in width")
        self.name, self.runs = name, [runs[number] for number in range(len(runs))]
        self.tensors = {key: tensor for run in self.runs for key, tensor in run.tensors.items()}
        self.shape = (sum(run.shape[0] for run in self.runs), self.runs[0].shape[1])
        self.format = " + ".join(dict.fromkeys(run.format for run in self.runs))

    @cached_property
    def layout(self) -> Layout:
        return Layout(tuple(run.layout.parts[0] for run in self.runs))

    def load(self) -> PackedWeight:
        from quant_methods.weights.packed import PackedWeight

        return PackedWeight.concatenate([run.load() for run in self.runs])

    def save(self, weight: PackedWeight) -> dict[str, torch.Tensor]:
        saved = [run.save(part) for run, part in zip(self.runs, weight.parts, strict=True)]
        return {key: tensor for tensors in saved for key, tensor in tensors.items()}


class LatentHeadsWeight(Reader):
    """The keys' blocks run along the outputs, which no kernel takes. So it is held in float32, and saved as it came."""

    def __init__(self, name: str, tensors: Tensors, types: dict[str, str]) -> None:
        super().__init__(name)
        self.types = {kind: types.get(kind, "float32") for kind in (HEAD_KEYS, HEAD_VALUES)}
        shapes = []
        for kind, type_name in self.types.items():
            block, suffix = TYPES.get(type_name), f"{kind}.{type_name}"
            heads, rows, width = self.claim(tensors, suffix, ("uint8" if block else type_name,), (None,) * 3).shape
            shapes.append((heads, rows, width // block.nbytes * block.weights if block else width))
            self.keep(suffix)
        (heads, rank, key_size), (value_heads, value_size, value_rank) = shapes
        if (heads, rank) != (value_heads, value_rank):
            raise self.misshapen("the keys and values of the same heads")
        self.shape = (heads * (key_size + value_size), rank)
        self.format = f"GGUF {self.types[HEAD_KEYS].upper()}, held dense"

    def describe(self) -> Part:
        return Part(Dense(*self.shape, "float32"))

    def decode(self) -> Blocks:
        yield 0, {"values": as_bits(join_heads(self._floats(HEAD_KEYS), self._floats(HEAD_VALUES)))}

    def encode(self, fields: Arrays) -> Arrays:
        return {}

    def _floats(self, kind: str) -> torch.Tensor:
        type_name = self.types[kind]
        stored = self.tensor(f"{kind}.{type_name}")
        return stored.read().float() if type_name in FLOAT_DTYPES else block_values(stored, type_name)


def block_values(blocks: StoredTensor, type_name: str) -> torch.Tensor:
    """A tensor whose last axis holds blocks of this type, in float32."""
    import torch

    from quant_methods.kernels import ops

    rows = MemoryTensor.of(blocks.name, blocks.read().view(math.prod(blocks.shape[:-1]), -1))
    weight = GgmlWeight(blocks.name, {f"{blocks.name}.{type_name}": rows}, type_name).load()
    return ops.dequantize(weight.data, weight.layout, torch.float32).unflatten(0, blocks.shape[:-1])


def read_modules(tensors: Tensors) -> Iterator[StoredWeight]:
    runs: dict[str, dict[int, StoredWeight]] = defaultdict(dict)
    latent: dict[str, dict[str, str]] = defaultdict(dict)
    for key in tensors:
        name, _, type_name = key.rpartition(".")
        if type_name not in TYPES and type_name not in FLOAT_DTYPES:
            continue
        module, _, kind = name.rpartition(".")
        run = _RUN.fullmatch(name)
        if kind in (HEAD_KEYS, HEAD_VALUES):
            latent[module][kind] = type_name
        elif run:
            reader = GgmlWeight if type_name in TYPES else FloatRows
            runs[run[1]][int(run[2])] = reader(name, tensors, type_name)
        elif type_name in TYPES:
            reader = PermutedWeight if f"{name}.{INPUT_ORDER}" in tensors else GgmlWeight
            yield reader(name, tensors, type_name)
    yield from (MixedRows(module, found) for module, found in runs.items())
    yield from (LatentHeadsWeight(module, tensors, types) for module, types in latent.items())
