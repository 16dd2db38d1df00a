"""The JSON in a checkpoint: configs, shard indexes and headers."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from quant_methods.errors import CheckpointError

MAX_JSON_BYTES = 100_000_000  # the safetensors library's limit on a header
MAX_JSON_VALUES = 2**22  # an empty list takes three bytes in the file, and over twenty times that in memory
MAX_JSON_DEPTH = 64


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of {MAX_JSON_BYTES:,} bytes")
    text = path.read_bytes()
    refuse_lfs_pointer(path, text)
    document = parse_json(text, str(path))
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if type(child) in (dict, list)]
    if level:
        raise CheckpointError(f"{path} is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    return document


def parse_json(text: bytes, source: str) -> dict[str, Any]:
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise CheckpointError(f"{source} holds more than the limit of {MAX_JSON_VALUES:,} values")
    try:
        document = json.loads(text, object_pairs_hook=_unambiguous)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{source} does not hold a JSON object")
    return document


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
    return found
