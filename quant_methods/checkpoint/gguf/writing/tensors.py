"""A checkpoint's tensors under llama.cpp's names and conventions, by the family table's entries."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from typing import TYPE_CHECKING

from quant_methods.checkpoint.contents import HEAD_KEYS, HEAD_VALUES, INPUT_ORDER, ROW_RUNS
from quant_methods.checkpoint.gguf import views
from quant_methods.checkpoint.gguf.header import TensorInfo
from quant_methods.checkpoint.gguf.types import BLOCK_TYPES, DENSE_TYPES
from quant_methods.checkpoint.gguf.views import Typed
from quant_methods.checkpoint.gguf.writing.container import Outgoing
from quant_methods.checkpoint.tensors import StoredTensor, transposed
from quant_methods.errors import CheckpointError
from quant_methods.families.spec import Entries, Entry, Fused, LatentHeads, Shape, Tensor
from quant_methods.families.transforms import Columns, Conv1D, RowOrder, Transform, ValueTransform

if TYPE_CHECKING:
    import torch

TYPE_NUMBERS = {block.name: kind for kind, block in BLOCK_TYPES.items()} | {v: k for k, v in DENSE_TYPES.items()}
# llama.cpp adds these, or multiplies by them element by element, and does that in float32 only.
FLOAT32_MATRICES = ("position_embd.weight", "token_types.weight")
CHUNK_BYTES = 2**26


class Unwritten:
    """The tensors of a checkpoint that have not been taken yet."""

    def __init__(self, tensors: dict[str, StoredTensor]) -> None:
        self.tensors = dict(tensors)

    def take_typed(self, prefix: str) -> Typed | None:
        for type_name in TYPE_NUMBERS:
            if f"{prefix}.{type_name}" in self.tensors:
                suffixes = [suffix for suffix in views.SIDECARS if f"{prefix}.{suffix}" in self.tensors]
                sidecars = tuple((suffix, self.tensors.pop(f"{prefix}.{suffix}")) for suffix in suffixes)
                return Typed(type_name, self.tensors.pop(f"{prefix}.{type_name}"), sidecars=sidecars)
        return None

    def take(self, name: str) -> list[Typed]:
        """A tensor as runs of rows: one, unless they differ in type, and none if it is absent."""
        if name in self.tensors:
            tensor = self.tensors.pop(name)
            if tensor.dtype not in TYPE_NUMBERS:
                raise CheckpointError(f"{tensor} has a type that GGUF lacks")
            return [Typed(tensor.dtype, tensor)]
        if not name.endswith(".weight"):
            return []
        module = name.removesuffix(".weight")
        if packed := self.take_typed(module):
            order = self.tensors.pop(f"{module}.{INPUT_ORDER}", None)
            return [packed._replace(input_order=tuple(order.read().tolist())) if order else packed]
        runs = []
        for number in count():
            run = self.take_typed(f"{module}.{ROW_RUNS}.{number}")
            if run is None:
                break
            runs.append(run)
        return runs


def outgoing_tensors(tensors: dict[str, StoredTensor], entries: Entries, out: Path) -> list[Outgoing]:
    """One that is missing shows when the file is read back."""
    source = Unwritten(tensors)
    outgoing = []
    for entry in entries:
        for name, shape, values in _converted(source, entry):
            if values:
                outgoing += [_outgoing(name, shape, values, out), *_outgoing_sidecars(name, values, out)]
    if source.tensors:
        raise CheckpointError(f"{next(iter(source.tensors.values()))} has no place in a GGUF file")
    return outgoing


def _converted(source: Unwritten, entry: Entry) -> Iterator[tuple[str, Shape, list[Typed]]]:
    """Each tensor of the file: its name, its shape, and its values, whole or for each expert."""
    if isinstance(entry, Tensor):
        taken = [source.take(name) for name in _names(entry.name, entry)]
        yield entry.gguf, entry.shape, [_to_part(runs, entry) for runs in taken if runs]
    elif isinstance(entry, Fused):
        yield from _converted_fused(source, entry)
    elif isinstance(entry, LatentHeads):
        yield from _converted_heads(source, entry)


def _names(pattern: str, entry: Tensor) -> list[str]:
    return [pattern.format(index) for index in range(entry.shape[0] if entry.is_stack else 1)]


def _converted_fused(source: Unwritten, entry: Fused) -> Iterator[tuple[str, Shape, list[Typed]]]:
    taken = [source.take(name) for name in _names(entry.name, entry.parts[0])]
    wholes = [runs for runs in taken if runs]
    if not wholes:
        for part in entry.parts:
            yield from _converted(source, part)
        return
    splits = [_split(runs, entry) for runs in wholes]
    joined = [views.of_one_type(parts) for parts in splits]
    if entry.gguf and entry.in_file and not entry.order and all(joined):
        yield entry.gguf, entry.shape, [whole for whole in joined if whole]
        return
    for position, part in enumerate(entry.parts):
        yield part.gguf, part.shape, [parts[position] for parts in splits]


def _split(runs: list[Typed], entry: Fused) -> list[Typed]:
    """The file's parts of what transformers holds as one."""
    shapes = [_shapes(part.via, part.shape[part.is_stack :])[-1] for part in entry.parts]
    sizes = [shape[0] for shape in shapes]
    if entry.via:
        runs = [_to_gguf(_single(runs), entry.via, (sum(sizes), *shapes[0][1:]))]
    if sum(run.rows for run in runs) != sum(sizes):
        raise CheckpointError(f"{runs[0].tensor} does not fit config.json, which implies {sum(sizes)} rows")
    starts = accumulate(sizes, initial=0)
    if len(runs) == 1:
        in_order = views.moved_rows(runs[0].tensor, entry.order, to_gguf=True)
        pieces = [[runs[0].with_tensor(views.row_run(in_order, *run))] for run in zip(starts, sizes, strict=False)]
    else:
        rows = views.row_numbers(entry.order, sum(sizes), to_gguf=True)
        pieces = [views.runs_by_source(runs, rows[at : at + size]) for at, size in zip(starts, sizes, strict=False)]
    return [_to_part(piece, part) for piece, part in zip(pieces, entry.parts, strict=True)]


def _converted_heads(source: Unwritten, entry: LatentHeads) -> Iterator[tuple[str, Shape, list[Typed]]]:
    halves = [source.take_typed(f"{entry.module}.{kind}") for kind in (HEAD_KEYS, HEAD_VALUES)]
    if runs := source.take(f"{entry.module}.weight"):
        whole, (heads, rank, key_size) = _single(runs), entry.keys.shape
        if whole.is_packed or whole.tensor.shape != (heads * (key_size + entry.values.shape[1]), rank):
            raise CheckpointError(f"{whole.tensor} does not fit config.json, which cuts it into heads")
        halves = [
            whole.with_tensor(views.changed(whole.tensor, partial(cut, heads, key_size), half.shape))
            for cut, half in ((_head_keys, entry.keys), (_head_values, entry.values))
        ]
    for half, value in zip((entry.keys, entry.values), halves, strict=True):
        yield half.gguf, half.shape, [value] if value else []


def _head_keys(heads: int, key_size: int, whole: torch.Tensor) -> torch.Tensor:
    return whole.unflatten(0, (heads, -1))[:, :key_size].transpose(1, 2)


def _head_values(heads: int, key_size: int, whole: torch.Tensor) -> torch.Tensor:
    return whole.unflatten(0, (heads, -1))[:, key_size:]


def _single(runs: list[Typed]) -> Typed:
    scales = {tuple((suffix, scale.read().item()) for suffix, scale in run.sidecars) for run in runs}
    whole = views.of_one_type([run._replace(sidecars=runs[0].sidecars) for run in runs])
    if whole is None or len(scales) > 1:
        raise CheckpointError(f"{runs[0].tensor} and the rows after it differ in type, but are one tensor in GGUF")
    return whole


def _to_part(runs: list[Typed], entry: Tensor) -> Typed:
    return _to_gguf(_single(runs), entry.via, entry.shape[entry.is_stack :])


def _shapes(transforms: Sequence[Transform], stored: Shape) -> list[Shape]:
    """The shape before each transform of reading, and after the last."""
    shapes = [stored]
    for transform in transforms:
        shapes.append(transform.model_shape(shapes[-1]) if isinstance(transform, ValueTransform) else shapes[-1])
    return shapes


def _to_gguf(value: Typed, transforms: Sequence[Transform], stored: Shape) -> Typed:
    *shapes, wanted = _shapes(transforms, stored)
    if not value.is_packed and any(isinstance(transform, Conv1D) for transform in transforms):
        value = value.with_tensor(transposed(value.tensor) if len(value.tensor.shape) == 2 else value.tensor)
    if (value.rows != wanted[0]) if value.is_packed else (value.tensor.shape != wanted):
        raise CheckpointError(f"{value.tensor} does not fit config.json, which implies {list(wanted)}")
    file_order = None
    for transform, shape in reversed(list(zip(transforms, shapes, strict=True))):
        if isinstance(transform, RowOrder):
            value = value.with_tensor(views.moved_rows(value.tensor, transform, to_gguf=True))
        elif isinstance(transform, Columns):
            columns = views.row_numbers(transform.order, shape[-1], to_gguf=True).tolist()
            if not value.is_packed:
                value = value.with_tensor(views.moved_columns(value.tensor, columns))
            elif columns != sorted(columns):
                file_order = tuple(columns)
        elif isinstance(transform, ValueTransform):
            change = partial(transform.to_gguf, stored_shape=shape)
            value = value.with_tensor(views.changed(value.tensor, change, shape, "float32"))
    if value.input_order != file_order:
        raise CheckpointError(f"{value.tensor} has its columns in another order than config.json implies")
    return value


def _outgoing(name: str, shape: Shape, values: list[Typed], out: Path) -> Outgoing:
    first = values[0]
    is_stack = len(first.tensor.shape) < len(shape)
    if is_stack and (len(values) < shape[0] or len({value.type for value in values}) > 1):
        raise CheckpointError(f"{first.tensor}: GGUF needs all of a layer's experts, and in one type")
    is_matrix = len(shape) > 1 and name.endswith(".weight") and not name.endswith(FLOAT32_MATRICES)
    type_name = first.type if first.is_packed or is_matrix else "float32"
    info = TensorInfo(name, TYPE_NUMBERS[type_name], shape, out, 0)
    stored = info.stored()
    for value in values:
        if value.tensor.shape != stored.shape[is_stack:] or (value.tensor.dtype == "uint8") != info.is_packed:
            wanted = list(stored.shape[is_stack:])
            raise CheckpointError(f"{value.tensor} does not fit config.json, which implies {stored.dtype} {wanted}")
    return Outgoing(info, _chunks(values, stored.dtype))


def _outgoing_sidecars(name: str, values: list[Typed], out: Path) -> Iterator[Outgoing]:
    for suffix, _ in values[0].sidecars:
        scales = array("f", [dict(value.sidecars)[suffix].read().item() for value in values])
        info = TensorInfo(f"{name.removesuffix('.weight')}.{suffix}", TYPE_NUMBERS["float32"], (len(scales),), out, 0)
        yield Outgoing(info, [scales.tobytes()])


def _chunks(values: list[Typed], dtype: str) -> Iterator[bytes]:
    import torch

    for value in values:
        step = max(1, CHUNK_BYTES * value.rows // value.tensor.nbytes)
        for start in range(0, value.rows, step):
            rows = value.tensor.read(slice(start, start + step)).to(getattr(torch, dtype))
            yield rows.contiguous().view(torch.uint8).numpy().tobytes()
