"""Stored tensors, cut, joined and changed as they are read. A packed row moves whole, so it stays packed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, NamedTuple

from quant_methods.checkpoint.contents import join_heads
from quant_methods.checkpoint.tensors import ITEM_SIZES, DerivedTensor, FileTensor, StoredTensor, from_bits
from quant_methods.errors import CheckpointError
from quant_methods.families.transforms import RowOrder

if TYPE_CHECKING:
    import numpy as np
    import torch


SIDECARS = ("scale", "input_scale")
SCALED_TYPES = ("nvfp4", "f8_e4m3")
MAX_OVERREAD = 4  # rows read for each one wanted, where that makes many reads one


class Typed(NamedTuple):
    """A tensor of numbers, or of ggml's blocks as bytes."""

    type: str  # a dtype, or the name of a block type
    tensor: StoredTensor
    input_order: tuple[int, ...] | None = None  # column c of a packed matrix takes the input input_order[c]
    sidecars: tuple[tuple[str, StoredTensor], ...] = ()  # the scales of a whole FP8 or NVFP4 matrix, by suffix

    @property
    def is_packed(self) -> bool:
        return self.type not in ITEM_SIZES

    @property
    def rows(self) -> int:
        return self.tensor.shape[0]

    def with_tensor(self, tensor: StoredTensor) -> Typed:
        return self._replace(type=self.type if self.is_packed else tensor.dtype, tensor=tensor)


def row_run(tensor: StoredTensor, start: int, count: int) -> StoredTensor:
    shape = (count, *tensor.shape[1:])
    if isinstance(tensor, FileTensor):
        return replace(tensor, shape=shape, offset=tensor.offset + start * (tensor.nbytes // tensor.shape[0]))
    return DerivedTensor(tensor.name, tensor.dtype, shape, partial(_read_run, tensor, range(start, start + count)))


def moved_rows(tensor: StoredTensor, order: RowOrder | None, to_gguf: bool = False) -> StoredTensor:
    if order is None:
        return tensor
    return DerivedTensor(tensor.name, tensor.dtype, tensor.shape, partial(_read_moved, tensor, order, to_gguf))


def joined(tensors: Sequence[StoredTensor]) -> StoredTensor:
    """Tensors of one dtype and width, one below another."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    shape = (sum(tensor.shape[0] for tensor in tensors), *first.shape[1:])
    return DerivedTensor(first.name, first.dtype, shape, partial(_read_joined, tuple(tensors)))


def changed(
    tensor: StoredTensor, change: Callable[[torch.Tensor], torch.Tensor], shape: tuple[int, ...], dtype: str = ""
) -> StoredTensor:
    """A tensor that is read whole, converted to `dtype` and changed. `change` must pickle."""
    dtype = dtype or tensor.dtype
    return DerivedTensor(tensor.name, dtype, shape, partial(_read_changed, tensor, change, dtype))


def moved_columns(tensor: StoredTensor, columns: Sequence[int]) -> StoredTensor:
    return changed(tensor, partial(_select_columns, columns), tensor.shape)


@lru_cache(32)  # every expert and every block of rows asks again
def row_numbers(order: RowOrder | None, count: int, to_gguf: bool = False) -> np.ndarray:
    """For each row of the result, that of the source. Callers share the array, and must not change it."""
    import numpy as np

    rows = np.array(order.stored_rows(count)) if order else np.arange(count)
    return rows.argsort() if to_gguf else rows


def runs_by_source(sources: Sequence[Typed], rows: np.ndarray) -> list[Typed]:
    """Take `rows` of the sources, counted one below another, as runs of neighbouring rows of one source each."""
    starts = list(accumulate((source.rows for source in sources), initial=0))
    homes = [index for index, source in enumerate(sources) for _ in range(source.rows)]
    runs = []
    for (home, _), members in groupby(enumerate(rows.tolist()), lambda pair: (homes[pair[1]], pair[1] - pair[0])):
        numbers = [row for _, row in members]
        source = sources[home]
        runs.append(source.with_tensor(row_run(source.tensor, numbers[0] - starts[home], len(numbers))))
    return runs


def of_one_type(parts: Sequence[Typed]) -> Typed | None:
    """The parts one below another, unless they are packed in different ways."""
    if len({(part.type, part.sidecars) for part in parts}) == 1:
        return parts[0].with_tensor(joined([part.tensor for part in parts]))
    if any(part.is_packed for part in parts):
        return None
    return Typed("float32", joined([as_float32(part.tensor) for part in parts]))


def as_float32(tensor: StoredTensor) -> StoredTensor:
    return DerivedTensor(tensor.name, "float32", tensor.shape, partial(_read_float32, tensor))


def expanded(blocks: StoredTensor, type_name: str, shape: tuple[int, ...]) -> StoredTensor:
    """The values of a packed tensor."""
    return DerivedTensor(blocks.name, "float32", shape, partial(_read_expanded, blocks, type_name))


def joined_heads(keys: StoredTensor, values: StoredTensor) -> StoredTensor:
    """Latent attention's matrix, from dense [heads, rank, key size] and [heads, value size, rank]."""
    heads, rank, key_size = keys.shape
    dtype = keys.dtype if keys.dtype == values.dtype else "float32"
    return changed(keys, partial(_join_stored_heads, values), (heads * (key_size + values.shape[1]), rank), dtype)


def integers(name: str, values: Sequence[int]) -> StoredTensor:
    return DerivedTensor(name, "int32", (len(values),), partial(_read_integers, values))


def zeros(name: str, shape: tuple[int, ...]) -> StoredTensor:
    return DerivedTensor(name, "float16", shape, partial(_read_zeros, shape))


def _read_zeros(shape: tuple[int, ...], rows: slice) -> torch.Tensor:
    import torch

    return torch.zeros(shape, dtype=torch.float16, device="cpu")[rows]


def _read_expanded(blocks: StoredTensor, type_name: str, rows: slice) -> torch.Tensor:
    from quant_methods.formats.ggml_modules import block_values  # which imports this package

    return block_values(blocks, type_name)[rows]


def _read_run(tensor: StoredTensor, run: range, rows: slice) -> torch.Tensor:
    wanted = run[rows]
    return tensor.read(slice(wanted.start, wanted.stop))


def _read_moved(tensor: StoredTensor, order: RowOrder, to_gguf: bool, rows: slice) -> torch.Tensor:
    """In numpy, as glibc does not reuse torch's aligned blocks here, and a 1B model would hold 70 MB more."""
    import numpy as np

    wanted = row_numbers(order, tensor.shape[0], to_gguf)[rows]
    if not len(wanted):
        return tensor.read(slice(0, 0))
    # Only the spans that hold wanted rows are read, so that a matrix taken in blocks is read once.
    ascending = np.sort(wanted)
    first, stop = int(ascending[0]), int(ascending[-1]) + 1
    if stop - first <= MAX_OVERREAD * len(wanted):  # such as every other row
        return from_bits(tensor.read_bits(slice(first, stop))[wanted - first], tensor.dtype)
    spans = np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1)
    pieces = [tensor.read_bits(slice(int(span[0]), int(span[-1]) + 1)) for span in spans]
    return from_bits(np.concatenate(pieces)[np.searchsorted(ascending, wanted)], tensor.dtype)


def _read_joined(tensors: tuple[StoredTensor, ...], rows: slice) -> torch.Tensor:
    import torch

    start, stop, _ = rows.indices(sum(tensor.shape[0] for tensor in tensors))
    pieces = []
    for tensor in tensors:
        pieces.append(tensor.read(slice(max(start, 0), max(stop, 0))))
        start, stop = start - tensor.shape[0], stop - tensor.shape[0]
    return torch.cat(pieces)


def _read_changed(
    tensor: StoredTensor, change: Callable[[torch.Tensor], torch.Tensor], dtype: str, rows: slice
) -> torch.Tensor:
    import torch

    values = tensor.read().to(getattr(torch, dtype))
    try:
        values = change(values)
    except ValueError as error:
        raise CheckpointError(f"{tensor.name} {error}") from error
    return (values[rows] if values.ndim else values).clone(memory_format=torch.contiguous_format)


def _join_stored_heads(values: StoredTensor, keys: torch.Tensor) -> torch.Tensor:
    return join_heads(keys, values.read())


def _read_float32(tensor: StoredTensor, rows: slice) -> torch.Tensor:
    return tensor.read(rows).float()


def _read_integers(values: Sequence[int], rows: slice) -> torch.Tensor:
    import torch

    return torch.tensor(values[rows], dtype=torch.int32, device="cpu")


def _select_columns(columns: Sequence[int], tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:, list(columns)]
