"""Writes a GGUF file that has another's metadata, byte for byte."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import BinaryIO

from quant_methods.checkpoint.gguf.header import DEFAULT_ALIGNMENT, SCALAR_CODES, Header, TensorInfo
from quant_methods.checkpoint.gguf.metadata import LENGTH
from quant_methods.checkpoint.gguf.writing.container import Outgoing, write_tensors
from quant_methods.checkpoint.gguf.writing.planned import CHUNK_BYTES

TENSOR_COUNT_AT = 8
SPLIT_COUNT = "split.count"


def copied(info: TensorInfo) -> Outgoing:
    def chunks() -> Iterator[bytes]:
        with info.path.open("rb") as file:
            file.seek(info.offset)
            for start in range(0, info.nbytes, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, info.nbytes - start))

    return Outgoing(info, chunks())


def write_like(file: BinaryIO, header: Header, tensors: list[Outgoing]) -> None:
    """The parts of a split model become one file, whose `split.count` is 0, as when llama.cpp joins them."""
    with header.path.open("rb") as source:
        start = bytearray(source.read(header.metadata_end))
    LENGTH.pack_into(start, TENSOR_COUNT_AT, len(tensors))
    if header.metadata.integer(SPLIT_COUNT, 1, minimum=0) > 1:
        key = LENGTH.pack(len(SPLIT_COUNT)) + SPLIT_COUNT.encode()
        at = start.rindex(key) + len(key)
        (kind,) = struct.unpack_from("<I", start, at)
        struct.pack_into(f"<{SCALAR_CODES[kind]}", start, at + 4, 0)
    file.write(start)
    write_tensors(file, tensors, header.metadata.integer("general.alignment", DEFAULT_ALIGNMENT))
