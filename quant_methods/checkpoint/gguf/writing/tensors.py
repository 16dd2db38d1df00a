"""A checkpoint's tensors under llama.cpp's names and conventions, by the family table's entries."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import partial
from itertools import accumulate, count
from typing import TYPE_CHECKING

from quant_methods.checkpoint.contents import HEAD_KEYS, HEAD_VALUES, INPUT_ORDER, ROW_RUNS
from quant_methods.checkpoint.gguf import views
from quant_methods.checkpoint.gguf.views import Typed
from quant_methods.checkpoint.gguf.writing.planned import TYPE_NUMBERS, Planned
from quant_methods.checkpoint.tensors import StoredTensor, transposed
from quant_methods.errors import CheckpointError
from quant_methods.families.spec import Entries, Entry, Fused, LatentHeads, Shape, Tensor
from quant_methods.families.transforms import Columns, Conv1D, Indices, RowOrder, Transform, ValueTransform

if TYPE_CHECKING:
    import torch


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
            if tensor.dtype not in (*TYPE_NUMBERS, "int64"):  # indices, which are narrowed
                raise CheckpointError(f"{tensor} has a type that GGUF lacks")
            return [Typed(tensor.dtype, tensor)]
        if not name.endswith(".weight"):
            return []
        module = name.removesuffix(".weight")
        packed = self.take_typed(module)
        if packed:
            order = self.tensors.pop(f"{module}.{INPUT_ORDER}", None)
            return [packed._replace(input_order=tuple(order.read().tolist())) if order else packed]
        runs = []
        for number in count():
            run = self.take_typed(f"{module}.{ROW_RUNS}.{number}")
            if run is None:
                break
            runs.append(run)
        return runs


def plan_tensors(
    tensors: dict[str, StoredTensor], entries: Entries, names: Container[str] | None = None
) -> list[Planned]:
    """`names` are the tensors of a file whose choices between whole and parts are to be followed."""
    source = Unwritten(tensors)
    planned = [tensor for entry in entries for tensor in _planned(source, entry, names) if tensor.values]
    if source.tensors:
        raise CheckpointError(f"{next(iter(source.tensors.values()))} has no place in a GGUF file")
    return planned


def _planned(source: Unwritten, entry: Entry, names: Container[str] | None) -> Iterator[Planned]:
    if isinstance(entry, Tensor):
        yield _planned_plain(source, entry)
    elif isinstance(entry, Fused):
        yield from _planned_fused(source, entry, names)
    elif isinstance(entry, LatentHeads):
        yield from _planned_heads(source, entry)
    elif entry.shape:
        yield Planned(entry.gguf, entry.shape, [Typed("float16", views.zeros(entry.gguf, entry.shape))], [])


def _keys(pattern: str, entry: Tensor) -> list[str]:
    return [pattern.format(index) for index in range(entry.shape[0] if entry.is_stack else 1)]


def _planned_plain(source: Unwritten, entry: Tensor) -> Planned:
    keys = _keys(entry.name, entry)
    values = [_to_part(runs, entry) for runs in map(source.take, keys) if runs]
    moves = [transform.order for transform in entry.via if isinstance(transform, Columns)]
    return Planned(entry.gguf, entry.shape, values, keys, moves[0] if moves else None)


def _planned_fused(source: Unwritten, entry: Fused, names: Container[str] | None) -> list[Planned]:
    keys = _keys(entry.name, entry.parts[0])
    splits = [_split(runs, entry) for runs in map(source.take, keys) if runs]
    if splits:
        stacks = zip(entry.parts, zip(*splits, strict=True), strict=True)
        parts = [Planned(part.gguf, part.shape, list(values), keys) for part, values in stacks]
    else:
        parts = [_planned_plain(source, part) for part in entry.parts]
    joins = (entry.gguf and entry.in_file and splits) if names is None else entry.gguf in names
    if not joins or len({len(part.values) for part in parts}) > 1:
        return parts
    wholes = [views.of_one_type(values) for values in zip(*(part.values for part in parts), strict=True)]
    if not all(wholes):
        return parts
    values = [whole.with_tensor(views.moved_rows(whole.tensor, entry.order)) for whole in wholes if whole]
    return [Planned(entry.gguf, entry.shape, values, parts[0].sources)]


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


def _planned_heads(source: Unwritten, entry: LatentHeads) -> Iterator[Planned]:
    halves = [source.take_typed(f"{entry.module}.{kind}") for kind in (HEAD_KEYS, HEAD_VALUES)]
    runs = source.take(f"{entry.module}.weight")
    if runs:
        whole, (heads, rank, key_size) = _single(runs), entry.keys.shape
        if whole.is_packed or whole.tensor.shape != (heads * (key_size + entry.values.shape[1]), rank):
            raise CheckpointError(f"{whole.tensor} does not fit config.json, which cuts it into heads")
        halves = [
            whole.with_tensor(views.changed(whole.tensor, partial(cut, heads, key_size), half.shape))
            for cut, half in ((_head_keys, entry.keys), (_head_values, entry.values))
        ]
    for half, value in zip((entry.keys, entry.values), halves, strict=True):
        yield Planned(half.gguf, half.shape, [value] if value else [], [])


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
            dtype = "int32" if isinstance(transform, Indices) else "float32"
            value = value.with_tensor(views.changed(value.tensor, change, shape, dtype))
    if value.input_order != file_order:
        raise CheckpointError(f"{value.tensor} has its columns in another order than config.json implies")
    return value
