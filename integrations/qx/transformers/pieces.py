"""Reading the runs of stored rows that make up a model's module."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from quant_methods.checkpoint.tensors import DerivedTensor, StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.cuts import cut_rows
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import Dense
from quant_methods.weights.packed import PackedWeight
from qx.fusions import Piece
from qx.transformers.experts import stacked_names


class Keyed(NamedTuple):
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


def cropped_layout(piece: Piece[StoredWeight], columns: int) -> Layout:
    """The source's layout without its writer's padding."""
    stored = piece.source
    return stored.layout if stored.shape == (piece.total, columns) else stored.layout.cropped(piece.total, columns)


def joined_layout(pieces: Sequence[Piece[StoredWeight]], columns: int) -> Layout:
    layouts = [(cropped_layout(piece, columns), piece) for piece in pieces]
    return Layout.of(*((it if p.is_whole else cut_rows(it, p.start, p.stop)).parts[0] for it, p in layouts))


def read_packed(pieces: Sequence[Piece[StoredWeight]], columns: int) -> PackedWeight:
    weights = [(PackedWeight(cropped_layout(piece, columns), piece.source.load().data), piece) for piece in pieces]
    return PackedWeight.concatenate([it if p.is_whole else it.cut_rows(p.start, p.stop) for it, p in weights])


def read_dense(pieces: Sequence[Piece[Keyed]]) -> torch.Tensor:
    runs = [piece.source.tensor.read(slice(piece.start, piece.stop)) for piece in pieces]
    return runs[0] if len(runs) == 1 else torch.cat(runs)


def unstack_experts(name: str, experts: Any, dense: dict[str, Keyed]) -> None:
    """Where `dense` holds a layer's experts as two 3-D tensors, put each expert's matrices in their place."""
    keys = [f"{name}.{stack}" for stack in stacked_names(experts)]
    if not all(key in dense for key in keys):
        return
    first, last = (dense.pop(key).tensor for key in keys)
    *firsts, down = dict(experts.get_submodule("0").named_children())
    hidden, width = experts.get_submodule(f"0.{down}").weight.shape
    rows = experts.get_submodule(f"0.{firsts[0]}").out_features
    upright = [(experts.count, len(firsts) * rows, hidden), (experts.count, hidden, width)]
    flipped = [(count, b, a) for count, a, b in upright]
    if [first.shape, last.shape] not in (upright, flipped):
        raise CheckpointError(f"{first} and {last} have the wrong shapes: the config asks for {upright}")
    transposed = experts.is_transposed if upright == flipped else [first.shape, last.shape] == flipped
    runs = [(leaf, first, at * rows, (rows, hidden)) for at, leaf in enumerate(firsts)]
    for index in range(experts.count):
        for leaf, stack, start, shape in [*runs, (down, last, 0, (hidden, width))]:
            read = partial(_read_expert, stack, index, transposed, slice(start, start + shape[0]))
            key = f"{name}.{index}.{leaf}.weight"
            dense[key] = Keyed(key, DerivedTensor(f"{stack.name}[{index}]", stack.dtype, shape, read))


def _read_expert(stack: StoredTensor, index: int, transposed: bool, run: slice, rows: slice) -> torch.Tensor:
    matrix = stack.read(slice(index, index + 1))[0]
    return (matrix.T if transposed else matrix)[run][rows].clone(memory_format=torch.contiguous_format)
