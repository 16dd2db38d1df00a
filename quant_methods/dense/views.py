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
from quant_methods.weights.packed import PackedWeight

Tensors = dict[str, StoredTensor]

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
        self._last: tuple[StoredWeight, PackedWeight] | None = None

    def __call__(self, weight: StoredWeight, shape: tuple[int, int]) -> StoredTensor:
        """`shape` is the layer's, without any padding that the writer added."""
        return DerivedTensor(f"{weight.name}.weight", self._dtype, shape, partial(self._read, weight, shape))

    def _read(self, weight: StoredWeight, shape: tuple[int, int], rows: slice) -> torch.Tensor:
        if self._last is None or self._last[0] is not weight:
            self._last = None  # free it before the next is read
            loaded = weight.load()
            self._last = weight, PackedWeight(loaded.layout, loaded.data.to(self._device))
        start, stop, _ = rows.indices(shape[0])
        runs = []
        for piece in self._last[1].parts:
            part = piece.part
            first, last = max(start, 0), min(stop, part.out_features)
            if first < last:
                window = replace(
                    part, out_start=part.out_start + first, out_features=last - first, in_features=shape[1]
                )
                runs.append(ops.dequantize(piece.data, Layout.of(window), getattr(torch, self._dtype)).cpu())
            start, stop = start - part.out_features, stop - part.out_features
        return runs[0] if len(runs) == 1 else torch.cat(runs)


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


def slab(stack: StoredTensor, index: int) -> StoredTensor:
    """One entry of the first axis."""
    return DerivedTensor(
        stack.name, stack.dtype, stack.shape[1:], lambda rows: stack.read(slice(index, index + 1))[0, rows]
    )


def transposed_slabs(stack: StoredTensor) -> StoredTensor:
    count, rows, columns = stack.shape
    return DerivedTensor(stack.name, stack.dtype, (count, columns, rows), lambda run: stack.read(run).mT.contiguous())


def halves(tensor: StoredTensor, interleaved: bool = False) -> list[StoredTensor]:
    """The first and the second half of the rows, or the even and the odd ones."""
    count = tensor.shape[0] // 2
    if not interleaved:
        return [narrowed(tensor, 0, count), narrowed(tensor, count, tensor.shape[0] - count)]

    def read(parity: int, rows: slice) -> torch.Tensor:
        start, stop, _ = rows.indices(count)
        return tensor.read(slice(2 * start, 2 * stop))[parity::2].contiguous()

    shape = (count, *tensor.shape[1:])
    return [DerivedTensor(tensor.name, tensor.dtype, shape, partial(read, parity)) for parity in (0, 1)]


def interleaved(name: str, even: StoredTensor, odd: StoredTensor) -> StoredTensor:
    if even.shape != odd.shape:
        raise CheckpointError(f"{even} and {odd} do not fit together as {name}")
    joined = concatenated(name, [even, odd])
    return DerivedTensor(
        name, joined.dtype, joined.shape, lambda rows: torch.stack(joined.read().chunk(2), 1).flatten(0, 1)[rows]
    )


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
