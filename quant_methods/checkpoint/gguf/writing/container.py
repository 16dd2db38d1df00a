"""Writes the container that `header.py` reads. The `gguf` library's writer does not know Q2_0."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

from quant_methods.checkpoint.gguf.header import ARRAY, DEFAULT_ALIGNMENT, SCALAR_CODES, STRING, TensorInfo
from quant_methods.checkpoint.gguf.metadata import LENGTH

VALUE_TYPES = {code: kind for kind, code in SCALAR_CODES.items()}
CODES = {bool: "?", int: "I", float: "f"}  # llama.cpp insists on these widths


class Outgoing(NamedTuple):
    info: TensorInfo  # its offset is not used
    chunks: Iterable[bytes]


def write_container(file: BinaryIO, metadata: Mapping[str, Any], tensors: list[Outgoing]) -> None:
    """Values are bool, int, float, str, a list of strings or an `array.array`."""
    file.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        file.write(key_bytes(key, value))
    write_tensors(file, tensors)


def key_bytes(key: str, value: Any) -> bytes:
    return _string(key) + _value(value)


def write_tensors(file: BinaryIO, tensors: list[Outgoing], alignment: int = DEFAULT_ALIGNMENT) -> None:
    """All that follows the metadata."""
    offset = 0
    for info, _ in tensors:
        rank = len(info.shape)
        file.write(_string(info.name) + struct.pack(f"<I{rank}QIQ", rank, *info.shape[::-1], info.type, offset))
        offset += info.nbytes + -info.nbytes % alignment
    _align(file, alignment)
    for _, chunks in tensors:
        file.writelines(chunks)
        _align(file, alignment)


def _align(file: BinaryIO, alignment: int) -> None:
    file.write(bytes(-file.tell() % alignment))


def _string(text: str) -> bytes:
    data = text.encode()
    return LENGTH.pack(len(data)) + data


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, array):
        return struct.pack("<IIQ", ARRAY, VALUE_TYPES[value.typecode], len(value)) + value.tobytes()
    code = CODES[type(value)]
    return struct.pack(f"<I{code}", VALUE_TYPES[code], value)
