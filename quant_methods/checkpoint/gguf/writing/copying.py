"""Writes a GGUF file that has another's metadata, byte for byte."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from quant_methods.checkpoint.gguf.header import DEFAULT_ALIGNMENT, SCALAR_CODES, Header, TensorInfo
from quant_methods.checkpoint.gguf.metadata import LENGTH
from quant_methods.checkpoint.gguf.writing.container import Outgoing, key_bytes, write_tensors
from quant_methods.checkpoint.gguf.writing.planned import CHUNK_BYTES

TENSOR_COUNT_AT, KEY_COUNT_AT = 8, 16
SPLIT_COUNT = "split.count"


def copied(info: TensorInfo) -> Outgoing:
    def chunks() -> Iterator[bytes]:
        with info.path.open("rb") as file:
            file.seek(info.offset)
            for start in range(0, info.nbytes, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, info.nbytes - start))

    return Outgoing(info, chunks())


def write_like(
    file: BinaryIO, header: Header, tensors: list[Outgoing], integers: Mapping[str, int] | None = None
) -> None:
    """`integers` are keys to change or add.

    The parts of a split model become one file, whose `split.count` is 0, as when llama.cpp joins them.
    """
    with header.path.open("rb") as source:
        start = bytearray(source.read(header.metadata_end))
    changes = dict(integers or {})
    if header.metadata.integer(SPLIT_COUNT, 1, minimum=0) > 1:
        changes[SPLIT_COUNT] = 0
    for key, value in changes.items():
        if key in header.metadata:
            header.metadata.integer(key, minimum=0)  # refuses a value of another kind
            _overwrite(start, key, value)
        else:
            start += key_bytes(key, value)
    LENGTH.pack_into(start, TENSOR_COUNT_AT, len(tensors))
    LENGTH.pack_into(start, KEY_COUNT_AT, len({*header.metadata, *changes}))
    file.write(start)
    write_tensors(file, tensors, header.metadata.integer("general.alignment", DEFAULT_ALIGNMENT))


def _overwrite(start: bytearray, key: str, value: int) -> None:
    """The value keeps its width."""
    name = LENGTH.pack(len(key)) + key.encode()
    at = start.rindex(name) + len(name)
    (kind,) = struct.unpack_from("<I", start, at)
    struct.pack_into(f"<{SCALAR_CODES[kind]}", start, at + 4, value)
