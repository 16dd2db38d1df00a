"""Dense tensors that are computed as they are read, a run of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from quant_methods.checkpoint.tensors import DerivedTensor, StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats.stored import StoredWeight
from quant_methods.kernels import ops
from quant_methods.weights.layout import Layout

BLOCK_ELEMENTS = 2**21  # small enough for the allocator to reuse: fresh pages cost more than filling them
_ROW_MULTIPLE = 128  # a cut here falls between strips, and between EXL3's Hadamard blocks


def row_runs(tensor: StoredTensor) -> Iterator[slice]:
    """Runs of the first axis that cover the tensor, each small enough to hold in memory."""
    if not tensor.shape:
        yield slice(None)
        return
    step = max(1, BLOCK_ELEMENTS // max(1, math.prod(tensor.shape[1:])))
    step -= step % _ROW_MULTIPLE if step > _ROW_MULTIPLE else 0
    yield from (slice(start, min(start + step, tensor.shape[0])) for start in range(0, tensor.shape[0], step))


class Dequantizer:
    """Holds the last packed weight, since its runs of rows are asked for one after another."""

    def __init__(self, dtype: str, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._last: tuple[StoredWeight, torch.Tensor] | None = None

    def __call__(self, weight: StoredWeight, shape: tuple[int, int]) -> StoredTensor:
        """`shape` is the layer's, without any padding that the writer added."""
        return DerivedTensor(f"{weight.name}.weight", self._dtype, shape, partial(self._read, weight, shape))

    def _read(self, weight: StoredWeight, shape: tuple[int, int], rows: slice) -> torch.Tensor:
        if self._last is None or self._last[0] is not weight:
            self._last = None  # free it before the next is read
            self._last = weight, weight.load().data.to(self._device)
        start, stop, _ = rows.indices(shape[0])
        (part,) = weight.layout.parts
        window = replace(part, out_start=part.out_start + start, out_features=stop - start, in_features=shape[1])
        return ops.dequantize(self._last[1], Layout.of(window), getattr(torch, self._dtype)).cpu()


def narrowed(tensor: StoredTensor, start: int, count: int) -> StoredTensor:
    def read(rows: slice) -> torch.Tensor:
        first, last, _ = rows.indices(count)
        return tensor.read(slice(start + first, start + last))

    return DerivedTensor(tensor.name, tensor.dtype, (count, *tensor.shape[1:]), read)


def concatenated(name: str, pieces: Sequence[StoredTensor]) -> StoredTensor:
    if len({piece.shape[1:] for piece in pieces}) > 1:
        raise CheckpointError(f"{', '.join(map(str, pieces))} do not fit together as {name}")
    dtype = pieces[0].dtype if len({piece.dtype for piece in pieces}) == 1 else "float32"
    shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])

    def read(rows: slice) -> torch.Tensor:
        start, stop, _ = rows.indices(shape[0])
        runs = []
        for piece in pieces:
            if start < piece.shape[0] and stop > 0:
                runs.append(piece.read(slice(max(start, 0), min(stop, piece.shape[0]))).to(getattr(torch, dtype)))
            start, stop = start - piece.shape[0], stop - piece.shape[0]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    return DerivedTensor(name, dtype, shape, read)


def stacked(name: str, pieces: Sequence[StoredTensor]) -> StoredTensor:
    def lifted(piece: StoredTensor) -> StoredTensor:
        return DerivedTensor(piece.name, piece.dtype, (1, *piece.shape), lambda _: piece.read()[None])

    return concatenated(name, [lifted(piece) for piece in pieces])


def converted(tensor: StoredTensor, dtype: str, computed: bool) -> StoredTensor:
    """In `dtype`, or an error if it does not fit. A `computed` tensor must be finite; a stored mask need not be."""

    def read(rows: slice) -> torch.Tensor:
        source = tensor.read(rows)
        result = source.to(getattr(torch, dtype))
        if not result.numel() or all(map(math.isfinite, result.aminmax())):
            return result
        if (source.isfinite() & ~result.isfinite()).any() or (computed and tensor.dtype == "float16"):
            wider = "bfloat16 or float32" if dtype == "float16" else "float32"
            raise CheckpointError(f"{tensor.name} has values that overflow {dtype}: choose {wider} as the dtype")
        if computed:
            raise CheckpointError(f"{tensor.name} has values that overflow {dtype} or are not numbers")
        return result

    return DerivedTensor(tensor.name, dtype, tensor.shape, read)
