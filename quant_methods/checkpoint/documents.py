"""The one reader and writer of the text in a checkpoint: configs, shard indexes, headers and templates."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from quant_methods.checkpoint.remote import File
from quant_methods.checkpoint.schemas import has_schema, with_checked_types
from quant_methods.errors import CheckpointError

MAX_JSON_BYTES = 100_000_000  # the safetensors library's limit on a header
MAX_JSON_VALUES = 2**22  # an empty list takes three bytes in the file, and over twenty times that in memory
MAX_JSON_DEPTH = 64
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tekken.json")
# JSON has no spelling for these, so transformers writes {"__float__": "Infinity"}.
_FLOAT_TAG = "__float__"
_TAGGED_FLOATS = ("Infinity", "-Infinity", "NaN")


def refuse_lfs_pointer(path: File, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def read_text(path: Path) -> str:
    """A template or other text file, without its byte-order mark, and with line ends as `open` gives them."""
    try:
        text = _read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    document = parse_json(_read_bytes(path), str(path))
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if type(child) in (dict, list)]
    if level:
        raise CheckpointError(f"{path} is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    return with_checked_types(path, document)


def parse_json(text: bytes, source: str) -> dict[str, Any]:
    document = _parse(text, source, _object)
    if not isinstance(document, dict):
        raise CheckpointError(f"{source} does not hold a JSON object")
    return document


def check_document(path: Path, quickly: bool = False) -> None:
    """Refuse a JSON file or template that another library is to read. `quickly` does not parse a vocabulary."""
    if path.name not in _VOCABULARIES:
        (read_json if path.suffix == ".json" else read_text)(path)
    elif quickly:
        _check_values(_read_bytes(path), str(path))
    else:
        _parse(_read_bytes(path), str(path), None)  # some published ones repeat a token, and load all the same


def is_portable(path: Path) -> bool:
    """Whether other libraries read a checked document as qx does: it is plain UTF-8, and no value is respelled."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) == "utf-8" and not _is_respelled(path)


def copy_document(source: Path, target: Path) -> None:
    """Check a JSON file or template, and write a portable copy."""
    check_document(source)
    text = source.read_bytes()
    if _is_respelled(source):
        write_json(target, read_json(source))
    else:
        target.write_bytes(text.decode(json.detect_encoding(text)).encode())


def _is_respelled(path: Path) -> bool:
    if not has_schema(path):
        return False
    document = parse_json(_read_bytes(path), str(path))
    return with_checked_types(path, document) is not document


def write_json(path: Path, value: Any) -> None:
    path.write_text(json_text(value), encoding="utf-8")


def json_text(value: Any) -> str:
    """As transformers writes a config, infinities included."""
    return json.dumps(_with_tagged_floats(value), indent=2) + "\n"


def _with_tagged_floats(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT_TAG: json.dumps(value)}
    if isinstance(value, Mapping):
        return {key: _with_tagged_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_tagged_floats(item) for item in value]
    return value


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of {MAX_JSON_BYTES:,} bytes")
    text = path.read_bytes()
    refuse_lfs_pointer(path, text)
    return text


def _check_values(text: bytes, source: str) -> None:
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise CheckpointError(f"{source} holds more than the limit of {MAX_JSON_VALUES:,} values")


def _parse(text: bytes, source: str, make_object: Callable[[list[tuple[str, Any]]], Any] | None) -> Any:
    _check_values(text, source)
    try:
        return json.loads(text, object_pairs_hook=make_object)  # given bytes, it takes a byte-order mark and UTF-16
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{source} is not valid JSON: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | float:
    found = dict(pairs)
    if len(found) == 1 and found.get(_FLOAT_TAG) in _TAGGED_FLOATS:
        return float(found[_FLOAT_TAG])
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
    return found
