"""Reading the runs of stored rows that make up a model's module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from quant_methods.checkpoint.tensors import DerivedTensor, StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.cuts import cut_rows
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import Dense
from quant_methods.weights.packed import PackedWeight
from qx.fusions import RowRange
from qx.transformers.experts import SplitExperts, Stack


class NamedTensor(NamedTuple):
    """A dense tensor and its key in the checkpoint."""

    key: str
    tensor: StoredTensor


class DenseWeight(StoredWeight):
    """An unquantized part of a fused module whose other parts are packed."""

    def __init__(self, key: str, tensor: StoredTensor) -> None:
        if len(tensor.shape) != 2:
            raise CheckpointError(f"{tensor} has the wrong shape: expected a matrix")
        self.name, self.format, self.tensors = key.removesuffix(".weight"), tensor.dtype, {key: tensor}
        self.tensor, self.shape = tensor, (tensor.shape[0], tensor.shape[1])

    @property
    def layout(self) -> Layout:
        return Layout.of(Dense(*self.shape, self.tensor.dtype))

    def load(self) -> PackedWeight:
        return PackedWeight.from_dense(self.tensor.read())

    def save(self, weight: PackedWeight) -> dict[str, torch.Tensor]:
        return {f"{self.name}.weight": weight.read()["values"].clone()}


def cropped_layout(piece: RowRange[StoredWeight], columns: int) -> Layout:
    """The source's layout without its writer's padding."""
    stored = piece.source
    return stored.layout if stored.shape == (piece.total, columns) else stored.layout.cropped(piece.total, columns)


def _layout_of(piece: RowRange[StoredWeight], columns: int) -> Layout:
    layout = cropped_layout(piece, columns)
    return layout if piece.is_whole else cut_rows(layout, piece.start, piece.stop)


def joined_layout(pieces: Sequence[RowRange[StoredWeight]], columns: int) -> Layout:
    if _is_one_module(pieces, columns):
        return pieces[0].source.layout
    return Layout(tuple(part for piece in pieces for part in _layout_of(piece, columns).parts))


def _is_one_module(pieces: Sequence[RowRange[StoredWeight]], columns: int) -> bool:
    """Whether the model takes a stored module as it is. Nearly all are, and a mixture has tens of thousands."""
    source, start, stop, total = pieces[0]
    return len(pieces) == 1 and stop - start == total and source.shape == (total, columns)


def read_packed(
    pieces: Sequence[RowRange[StoredWeight]], columns: int, load_shared: Callable[[StoredWeight], PackedWeight]
) -> PackedWeight:
    """`load_shared` reads a source of which other modules take rows too."""
    if _is_one_module(pieces, columns):
        return pieces[0].source.load()
    weights = []
    for piece in pieces:
        loaded = piece.source.load() if piece.is_whole else load_shared(piece.source)
        weight = PackedWeight(cropped_layout(piece, columns), loaded.data)
        weights.append(weight if piece.is_whole else weight.cut_rows(piece.start, piece.stop))
    return PackedWeight.concatenate(weights)


def read_dense(pieces: Sequence[RowRange[NamedTensor]]) -> torch.Tensor:
    runs = [piece.source.tensor.read(slice(piece.start, piece.stop)) for piece in pieces]
    return runs[0] if len(runs) == 1 else torch.cat(runs)


def joined_stack(gates: StoredTensor, ups: StoredTensor) -> StoredTensor:
    if gates.shape != ups.shape or len(gates.shape) != 3:
        raise CheckpointError(f"{gates} and {ups} have the wrong shapes for a layer's gates and ups")
    count, rows, columns = gates.shape
    return DerivedTensor(gates.name, gates.dtype, (count, 2 * rows, columns), partial(_read_joined, gates, ups))


def _read_joined(gates: StoredTensor, ups: StoredTensor, experts: slice) -> torch.Tensor:
    return torch.cat([gates.read(experts), ups.read(experts)], 1)


def unstack_experts(name: str, experts: SplitExperts, dense: dict[str, NamedTensor]) -> None:
    """Where `dense` holds a layer's experts in stacks, put each expert's matrices in their place."""
    stored = {stack: dense.pop(f"{name}.{stack.name}") for stack in experts.stacks if f"{name}.{stack.name}" in dense}
    shapes, wanted = [named.tensor.shape for named in stored.values()], [stack.shape for stack in stored]
    is_flipped = shapes != wanted  # as Qwen3-VL's are
    if is_flipped and shapes != [(shape[0], *shape[:0:-1]) for shape in wanted]:
        found = " and ".join(str(named.tensor) for named in stored.values())
        raise CheckpointError(f"{found} have the wrong shapes: the config asks for {wanted}")
    for stack, (key, tensor) in stored.items():
        parent = _stored_parent(key, stack) or name
        for leaf in stack.leaves:
            shape, run = tuple(experts.get_parameter(f"0.{leaf}.weight").shape), experts.rows_of(stack, leaf)
            for index in range(experts.count):
                read = partial(_read_expert, tensor, index, experts.count, stack.transposed != is_flipped, run)
                matrix = DerivedTensor(f"{tensor.name}[{index}]", tensor.dtype, shape, read)
                dense[f"{name}.{index}.{leaf}.weight"] = NamedTensor(f"{parent}.{index}.{leaf}.weight", matrix)


def _stored_parent(key: str, stack: Stack) -> str | None:
    """What the checkpoint calls the module of experts, if it has one."""
    return key.removesuffix(f".{stack.name}") if key.endswith(f".experts.{stack.name}") else None


def _read_expert(
    stack: StoredTensor, index: int, count: int, transposed: bool, run: slice, rows: slice
) -> torch.Tensor:
    step = stack.shape[0] // count  # 1, unless the stack is flat
    matrix = stack.read(slice(index * step, (index + 1) * step)).flatten(0, -2)
    return (matrix.T if transposed else matrix)[run][rows].clone(memory_format=torch.contiguous_format)
