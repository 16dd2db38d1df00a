"""A GGUF file's tensors under transformers' names, with the converter's changes undone, by the family table's entries.

`formats/ggml_modules.py` lists the forms in which a packed module appears.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, dropwhile

from quant_methods.checkpoint.contents import HEAD_KEYS, HEAD_VALUES, INPUT_ORDER, ROW_RUNS
from quant_methods.checkpoint.gguf import views
from quant_methods.checkpoint.gguf.config import GgufFile
from quant_methods.checkpoint.gguf.header import TensorInfo
from quant_methods.checkpoint.gguf.views import Typed
from quant_methods.checkpoint.tensors import StoredTensor, transposed
from quant_methods.errors import CheckpointError
from quant_methods.families.spec import Entries, Entry, Fused, LatentHeads, Shape, Tensor, Unused
from quant_methods.families.transforms import Columns, Conv1D, RowOrder, Transform

Named = Iterator[tuple[str, StoredTensor]]


def read_tensors(file: GgufFile, entries: Entries, unused: tuple[str, ...], model: str) -> dict[str, StoredTensor]:
    """Every tensor of the file must have an entry, or start like one of `unused`. `model` is for messages."""
    placed = {name for entry in entries for name in _file_names(file, entry)}
    file.read_tensors |= placed
    sidecars = {sidecar for name in placed for sidecar in _sidecars(file, name).values()}
    for name in file.header.tensors:
        if not (name in sidecars or file.is_skipped(name) or name.startswith(unused)):
            raise CheckpointError(f"{file.header.path} has the tensor {name}, for which {model} has no place")
    tensors: dict[str, StoredTensor] = {}
    for entry in entries:
        if isinstance(entry, Tensor):
            tensors.update(_read_plain(file, entry))
        elif isinstance(entry, Fused):
            tensors.update(_read_fused(file, entry))
        elif isinstance(entry, LatentHeads):
            tensors.update(_read_latent_heads(file, entry))
    return tensors


def from_gguf(value: Typed, transforms: Sequence[Transform], columns: int) -> Typed:
    for transform in transforms:
        tensor = value.tensor
        if isinstance(transform, RowOrder):
            value = value.with_tensor(views.moved_rows(tensor, transform))
        elif isinstance(transform, Columns) and value.is_packed:
            order = views.row_numbers(transform.order, columns, to_gguf=True).tolist()
            value = value._replace(input_order=None if order == sorted(order) else tuple(order))
        elif isinstance(transform, Columns):
            value = value.with_tensor(views.moved_columns(tensor, transform.order.stored_rows(columns)))
        elif isinstance(transform, Conv1D):
            value = value if value.is_packed or len(tensor.shape) == 1 else value.with_tensor(transposed(tensor))
        else:
            dtype = "float32" if transform.is_arithmetic else tensor.dtype
            shape = transform.model_shape(tensor.shape)
            value = value.with_tensor(views.changed(tensor, transform.from_gguf, shape, dtype))
    return value


def _file_names(file: GgufFile, entry: Entry) -> list[str]:
    if isinstance(entry, Tensor | Unused):
        return [entry.gguf]
    if isinstance(entry, LatentHeads):
        return [entry.keys.gguf, entry.values.gguf]
    return [entry.gguf] if file.has_tensor(entry.gguf) else [part.gguf for part in entry.parts]


def _sidecars(file: GgufFile, name: str) -> dict[str, str]:
    """The names of a matrix's scales, by suffix. One that has an entry of its own is something else."""
    if not (file.has_tensor(name) and file.info(name).type_name in views.SCALED_TYPES):
        return {}
    names = {suffix: f"{name.removesuffix('.weight')}.{suffix}" for suffix in views.SIDECARS}
    return {suffix: key for suffix, key in names.items() if file.has_tensor(key) and key not in file.read_tensors}


def _checked(file: GgufFile, name: str, shape: Shape) -> TensorInfo:
    """To ggml, a leading axis of 1 is no axis, and llama-quantize drops it."""
    info = file.info(name)
    if info.shape == shape:
        return info
    if list(dropwhile((1).__eq__, info.shape)) != list(dropwhile((1).__eq__, shape)):
        raise CheckpointError(
            f"{info.path}: {name} has the shape {list(info.shape)}, but the metadata implies {list(shape)}"
        )
    return replace(info, shape=shape)


def _values(file: GgufFile, name: str, shape: Shape, entry: Tensor) -> list[Typed]:
    """The tensor, or each expert's matrix of a stack."""
    info = _checked(file, name, shape)
    if (info.type_name == "int32") != entry.holds_integers:
        wanted = "integers" if entry.holds_integers else "floats"
        raise CheckpointError(f"{info.path}: {info.name} is {info.type_name}, but this tensor must hold {wanted}")
    if info.is_packed and entry.expands and not _sidecars(file, name):
        return [Typed("float32", views.expanded(info.stored(), info.type_name, shape))]
    if info.is_packed and not entry.can_be_packed:
        raise CheckpointError(f"{info.path}: {info.name} is {info.type_name.upper()}, but this tensor must be dense")
    stored, count = info.stored(), shape[0] if entry.is_stack else 1
    scales = {suffix: _checked(file, key, (count,)).stored() for suffix, key in _sidecars(file, name).items()}
    if not entry.is_stack:
        return [Typed(info.type_name, stored, sidecars=tuple(scales.items()))]
    values, stride = [], stored.nbytes // count
    for index in range(count):
        matrix = replace(stored, name=f"{name}[{index}]", shape=stored.shape[1:], offset=stored.offset + index * stride)
        sidecars = tuple((suffix, views.row_run(scale, index, 1)) for suffix, scale in scales.items())
        values.append(Typed(info.type_name, matrix, sidecars=sidecars))
    return values


def _named(name: str, value: Typed) -> Named:
    if value.is_packed:
        yield from _typed(name.removesuffix(".weight"), value)
    else:
        yield name, value.tensor


def _typed(module: str, value: Typed) -> Named:
    yield f"{module}.{value.type}", value.tensor
    yield from ((f"{module}.{suffix}", scale) for suffix, scale in value.sidecars)
    if value.input_order:
        yield f"{module}.{INPUT_ORDER}", views.integers(f"the order of {value.tensor.name}", value.input_order)


def _read_plain(file: GgufFile, entry: Tensor) -> Named:
    if entry.optional and not file.has_tensor(entry.gguf):
        return
    for index, value in enumerate(_values(file, entry.gguf, entry.shape, entry)):
        yield from _named(entry.name.format(index), from_gguf(value, entry.via, entry.shape[-1]))


def _parts(file: GgufFile, entry: Fused) -> Iterator[Sequence[Typed]]:
    """The file's parts: once, or for each expert."""
    if not file.has_tensor(entry.gguf):
        stacks = [_values(file, part.gguf, part.shape, part) for part in entry.parts]
        yield from zip(*stacks, strict=True)
        return
    runs = list(zip(accumulate(entry.part_rows, initial=0), entry.part_rows, strict=False))
    for whole in _values(file, entry.gguf, entry.shape, entry.parts[0]):
        in_order = views.moved_rows(whole.tensor, entry.order, to_gguf=True)
        yield [whole.with_tensor(views.row_run(in_order, start, count)) for start, count in runs]


def _read_fused(file: GgufFile, entry: Fused) -> Named:
    parts_have_names = all(part.name for part in entry.parts)
    joins = entry.name and (entry.in_model or file.has_tensor(entry.gguf))
    for index, stored in enumerate(_parts(file, entry)):
        values = [from_gguf(value, part.via, part.shape[-1]) for value, part in zip(stored, entry.parts, strict=True)]
        whole = views.of_one_type(values) if joins else None
        if whole is not None:
            whole = whole.with_tensor(views.moved_rows(whole.tensor, entry.order))
            yield from _named(entry.name.format(index), from_gguf(whole, entry.via, entry.shape[-1]))
        elif parts_have_names:
            for part, value in zip(entry.parts, values, strict=True):
                yield from _named(part.name.format(index), value)
        else:
            module = entry.name.format(index).removesuffix(".weight")
            rows = views.row_numbers(entry.order, sum(entry.part_rows))
            for number, run in enumerate(views.runs_by_source(values, rows)):
                yield from _typed(f"{module}.{ROW_RUNS}.{number}", run)


def _read_latent_heads(file: GgufFile, entry: LatentHeads) -> Named:
    keys, values = (_checked(file, half.gguf, half.shape) for half in (entry.keys, entry.values))
    for half in keys, values:
        if half.type_name == "int32":
            raise file.fault(f"{half.name} is int32, but this tensor must hold floats")
        if _sidecars(file, half.name):
            raise file.fault(f"{half.name} has a scale of its own, which qx does not apply to latent attention")
    if keys.is_packed or values.is_packed:
        yield f"{entry.module}.{HEAD_KEYS}.{keys.type_name}", keys.stored()
        yield f"{entry.module}.{HEAD_VALUES}.{values.type_name}", values.stored()
    else:
        yield f"{entry.module}.weight", views.joined_heads(keys.stored(), values.stored())
