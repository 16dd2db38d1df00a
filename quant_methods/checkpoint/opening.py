"""Opens a folder, a Hub repository or a GGUF file, reading only configs and headers."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from quant_methods.checkpoint.contents import MAX_EXPERTS, MAX_LAYERS, Checkpoint
from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf_names import choose_gguf, weight_files
from quant_methods.checkpoint.location import SMALL_FILE_BYTES, Location, locate
from quant_methods.checkpoint.settings import Settings, read_quantization
from quant_methods.checkpoint.shards import fetch_notes, read_tensors
from quant_methods.errors import CheckpointError

LAYER_COUNT = re.compile(r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth")
EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(\w+_)?experts")


def find_checkpoint(
    path: str | Path | Location, gguf_file: str | Path | None = None, **options: Any
) -> tuple[Location, str | None]:
    """The location, and the GGUF file to read there: the one named, or the only one of a folder without safetensors."""
    location, name = locate(path, gguf_file, **options)
    if name is not None:
        if name.endswith((".safetensors", ".json")):
            raise CheckpointError(f"{location}/{name} is one file of a checkpoint: name its folder, {location}")
        return location, name
    names = location.list_files(or_cached=True)
    if weight_files(names, ".safetensors"):
        return location, None
    name = choose_gguf(names, str(location))
    if name is None and not location.find("config.json"):
        location.list_files()  # if the list was only the cache's, the cause is the outage
    return location, name


def open_checkpoint(
    path: str | Path | Location, gguf_file: str | Path | None = None, *, mmproj_file: str | None = None, **options: Any
) -> Checkpoint:
    """A GGUF file appears as a safetensors checkpoint under transformers' names. With its `mmproj_file`, as
    `find_mmproj` gives it, that is the image model's.

    Weights on the Hub are downloaded, unless their config or headers show that they cannot be read.
    """
    location, name = find_checkpoint(path, gguf_file, **options)
    if not location.is_local:
        preview = preview_checkpoint(location, name, mmproj_file=mmproj_file)
        if not location.has_remote_weights:
            return preview
        from quant_methods.formats import find_weights

        with warnings.catch_warnings(action="ignore"):  # the caller looks through the checkpoint too
            find_weights(preview)
    return _open(location, name, mmproj_file)


def preview_checkpoint(
    location: Location,
    gguf_file: str | None,
    largest_download: float = SMALL_FILE_BYTES,
    mmproj_file: str | None = None,
) -> Checkpoint:
    """Like `open_checkpoint`, but large files stay on the Hub, and a tensor in one is fetched when it is read."""
    location = location.in_ranges(largest_download)
    if location.is_local:
        return _open(location, gguf_file, mmproj_file)
    if gguf_file is None:
        from quant_methods.formats import check_quantization

        check_quantization(read_quantization(location, read_config(location)))
    else:
        from quant_methods.checkpoint.gguf.config import read_architecture
        from quant_methods.checkpoint.gguf.parts import open_first_header

        read_architecture(open_first_header(location, gguf_file))
    return _open(location, gguf_file, mmproj_file)


def read_config(location: Location) -> dict[str, Any]:
    """A safetensors checkpoint's config.json."""
    if location.is_local and not location.find("config.json"):
        from quant_methods.checkpoint.staging import unfinished_move

        reason = unfinished_move(location.folder)
        if reason:
            raise CheckpointError(reason)
    file = location.require("config.json")
    config = location.once(read_json, file)
    _check_counts(config, file)
    return config


def _open(location: Location, gguf_file: str | None, mmproj_file: str | None) -> Checkpoint:
    if gguf_file is not None:
        return _open_gguf(location, gguf_file, mmproj_file)
    config = read_config(location)
    quantization = read_quantization(location, config)
    generation = _generation_config(location, "")
    tensors = read_tensors(location, Settings(quantization).get("model_file_base_name", ""))
    if location.has_remote_weights:
        fetch_notes(location, tensors)
    return Checkpoint(config, quantization, tensors, generation)


def _open_gguf(location: Location, name: str, mmproj_file: str | None) -> Checkpoint:
    from quant_methods.checkpoint.gguf import open_gguf

    beside = _generation_config(location, str(PurePosixPath(name).parent))
    checkpoint = open_gguf(location, name, mmproj_file)
    if not beside:
        return checkpoint
    stated = {key: value for key, value in beside.items() if value is not None}
    return replace(checkpoint, generation_config=(checkpoint.generation_config or {}) | stated)


def _generation_config(location: Location, folder: str) -> dict[str, Any] | None:
    file = location.find(str(PurePosixPath(folder, "generation_config.json")))
    return read_json(file) if file else None


def _check_counts(config: dict[str, Any], file: Path) -> None:
    counts = {key: value for key, value in config.items() if type(value) is int}
    layers = 1
    for key in filter(LAYER_COUNT.fullmatch, counts):
        layers = max(layers, counts[key])
        if layers > MAX_LAYERS:
            raise CheckpointError(f"{file}: {key} is {layers}; the limit is {MAX_LAYERS} layers")
    for key in filter(EXPERT_COUNT.fullmatch, counts):
        if layers * counts[key] > MAX_EXPERTS:
            raise CheckpointError(f"{file}: {key} is {counts[key]}; the limit is {MAX_EXPERTS} in all layers together")
    for key, section in config.items():
        if key.endswith("_config") and isinstance(section, dict):
            _check_counts(section, file)
