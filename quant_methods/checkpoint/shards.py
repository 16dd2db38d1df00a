"""Finds a checkpoint's safetensors files and reads their headers. The safetensors library does not reveal offsets."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from quant_methods.checkpoint.documents import MAX_JSON_BYTES, parse_json, read_json, refuse_lfs_pointer
from quant_methods.checkpoint.gguf_names import weight_files
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.remote import File, RemoteFile, neighbours, size_of
from quant_methods.checkpoint.tensors import FileTensor, StoredTensor
from quant_methods.errors import CheckpointError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
MAX_AXES = 16
MAX_NOTE_BYTES = 256
DTYPES = {
    **{
        f"{letter}{bits}": f"{kind}{bits}" for letter, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}


def read_header(path: File) -> dict[str, StoredTensor]:
    """The tensors of one safetensors file."""
    size = size_of(path)
    with path.open("rb") as file:
        start = file.read(64)
        refuse_lfs_pointer(path, start)
        length = int.from_bytes(start[:8], "little")
        if length > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} is not a safetensors file: it claims a header of {length:,} bytes")
        if 8 + length > size:
            raise CheckpointError(f"{path} is truncated: it ends inside its header")
        file.seek(8)
        header = parse_json(file.read(length), f"the header of {path}")
    header.pop("__metadata__", None)
    tensors = [_entry(path, name, entry, 8 + length) for name, entry in header.items()]
    spans = sorted((entry["data_offsets"], name) for name, entry in header.items())
    for (_, stop), name in spans:
        if 8 + length + stop > size:
            raise CheckpointError(f"{path} is truncated: it ends before the end of {name}")
    for ((_, stop), first), ((start, _), second) in pairwise(spans):
        if stop > start:
            raise CheckpointError(f"{path}: the bytes of {first} and {second} overlap")
    return {tensor.name: tensor for tensor in tensors}


def _entry(path: File, name: str, entry: Any, data_start: int) -> FileTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, stop]} if _are_sizes(shape, start, stop):
            if dtype not in DTYPES:
                raise CheckpointError(f"{path}: {name} has the unsupported dtype {dtype!r}")
            tensor = FileTensor(name, DTYPES[dtype], tuple(shape), path, data_start + start)
            if tensor.nbytes != stop - start:
                raise CheckpointError(f"{path}: {tensor} needs {tensor.nbytes} bytes, but is given {stop - start}")
            return tensor
    raise CheckpointError(f"{path}: the header's entry for {name} is malformed")


def _are_sizes(shape: list[Any], start: Any, stop: Any) -> bool:
    numbers = [*shape, start, stop]
    return len(shape) <= MAX_AXES and set(map(type, numbers)) == {int} and min(numbers) >= 0 and max(numbers) < 2**63


def read_tensors(location: Location, base_name: str | None = None) -> dict[str, StoredTensor]:
    """All tensors of a safetensors checkpoint. `base_name` is what AutoGPTQ's config says that it named the file."""
    for stem in ("model", base_name) if base_name else ("model",):
        single = location.find_weights(f"{stem}.safetensors")
        if single:
            return location.once(read_header, single)
        index = location.find(f"{stem}.safetensors.index.json")
        if index:
            return _read_indexed(location, index)
    names = [name for name in location.list_files(or_cached=True) if "/" not in name]
    indexes = weight_files(names, ".safetensors.index.json")
    if len(indexes) == 1:
        return _read_indexed(location, location.require(indexes[0]))
    return _read_shards(location, _unindexed_shards(location, names), {})


def fetch_notes(location: Location, tensors: dict[str, StoredTensor]) -> None:
    """Some formats describe each module in a tiny tensor of integers. One request for each in turn takes minutes."""
    ranges = defaultdict(list)
    for tensor in tensors.values():
        is_note = "int" in tensor.dtype and tensor.nbytes <= MAX_NOTE_BYTES
        if is_note and isinstance(tensor, FileTensor) and isinstance(tensor.path, RemoteFile):
            ranges[tensor.path].append((tensor.offset, tensor.offset + tensor.nbytes))
    requests = [(file, run) for file, spans in ranges.items() for run in neighbours(spans)]
    location.map(lambda request: request[0].keep(request[1]), requests)


def _read_indexed(location: Location, index: Path) -> dict[str, StoredTensor]:
    homes = read_json(index).get("weight_map")
    if not (homes and isinstance(homes, dict) and all(isinstance(file, str) for file in homes.values())):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names")
    tensors = _read_shards(location, sorted(set(homes.values())), homes)
    for name, file in homes.items():
        if name not in tensors:
            raise CheckpointError(f"{index} puts {name} in {file}, which has no such tensor")
    return tensors


def _read_shards(location: Location, files: list[str], homes: dict[str, str]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    seen_in: dict[str, str] = {}
    headers = location.map(lambda file: location.once(read_header, location.require_weights(file)), files)
    for file, header in zip(files, headers, strict=True):
        for name, tensor in header.items():
            if name in tensors and homes.get(name) not in (file, seen_in[name]):
                raise CheckpointError(f"{location}: {name} is in both {seen_in[name]} and {file}")
            if name not in tensors or homes[name] == file:
                tensors[name], seen_in[name] = tensor, file
    return tensors


def _unindexed_shards(location: Location, names: list[str]) -> list[str]:
    files = weight_files(names, ".safetensors")
    sets = {re.sub(r"-\d+(-of-\d+\.safetensors)$", r"-*\1", file) for file in files}
    if len(sets) > 1:
        raise CheckpointError(f"{location} has no {SINGLE_FILE} or {INDEX_FILE} to choose among {', '.join(files)}")
    if files:
        count = re.search(r"-of-(\d+)\.safetensors$", files[0])
        if count and int(count[1]) > len(files):
            raise CheckpointError(f"{location} is missing a shard of {sets.pop()}: it has only {', '.join(files)}")
        return files
    location.list_files()  # if the list was only the cache's, the cause is the outage
    pickles = [name for name in names if name.endswith(PICKLE_SUFFIXES) and name != "training_args.bin"]
    if pickles:
        raise CheckpointError(
            f"{location} holds pickled weights ({pickles[0]}), which can run code when loaded. Convert them first: "
            f"safetensors.torch.save_file(torch.load({pickles[0]!r}, weights_only=True), {SINGLE_FILE!r})"
        )
    raise CheckpointError(f"{location} has no weights: no {SINGLE_FILE}, {INDEX_FILE} or .gguf file")
