"""An adapter's folder as the name of a model: the base that its config names, with the adapter on top."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf_names import weight_files
from quant_methods.checkpoint.handover import ADAPTER_CONFIG
from quant_methods.checkpoint.location import Location, locate
from quant_methods.checkpoint.opening import find_checkpoint
from quant_methods.errors import CheckpointError


class NamedModel(NamedTuple):
    location: Location
    gguf_file: str | None
    adapter: Location | None


def find_model(path: str | Path, gguf_file: str | None = None, **options: Any) -> NamedModel:
    """Like `find_checkpoint`, but `path` may also be a PEFT adapter that has no model beside it."""
    location, name = locate(path, gguf_file, **options)
    names_a_file = name is not None and gguf_file is None
    if names_a_file or not _holds_only_adapter(location):
        return NamedModel(*find_checkpoint(location, name), None)
    try:
        return NamedModel(*find_base(location, gguf_file, options), location)
    except CheckpointError as error:
        raise CheckpointError(f"{location} is an adapter, and its base cannot be opened: {error}") from error


def find_base(adapter: Location, gguf_file: str | None, options: dict[str, Any]) -> tuple[Location, str | None]:
    file = adapter.require(ADAPTER_CONFIG)
    config = read_json(file)
    base = config.get("base_model_name_or_path")
    if not base:
        raise CheckpointError(f"{file} has no base_model_name_or_path: load the base, and then the adapter")
    # The caller's revision and subfolder are the adapter's, if it has such.
    revision = config.get("revision") or (options.get("revision") if adapter.is_local else None)
    subfolder = None if adapter.subfolder else options.get("subfolder")
    return find_checkpoint(base, gguf_file, **options | {"revision": revision, "subfolder": subfolder})


def _holds_only_adapter(location: Location) -> bool:
    if location.find("config.json") or not location.find(ADAPTER_CONFIG):
        return False
    from quant_methods.checkpoint.gguf.parts import open_first_header

    files = weight_files(location.list_files(or_cached=True), ".gguf")
    headers = (open_first_header(location.in_ranges(0), name) for name in files)
    return all(header.metadata.text("general.type", "model") == "adapter" for header in headers)
