"""The GGUF container: metadata, and where each tensor lies. Imports neither torch nor the `gguf` library.

    "GGUF", version u32, tensor count u64, key count u64
    each key:     name, value type u32, value
    each tensor:  name, rank u32, sizes u64 (fastest axis first), ggml type u32, offset u64
    padding to `general.alignment`, then the tensors, each padded likewise

Numbers are little-endian, and a string is a u64 length followed by UTF-8.
"""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quant_methods.checkpoint.documents import refuse_lfs_pointer
from quant_methods.checkpoint.gguf.metadata import LENGTH, Metadata, StringArray
from quant_methods.checkpoint.gguf.types import BLOCK_TYPES, DENSE_TYPES
from quant_methods.checkpoint.gguf_names import SPLIT_NAME
from quant_methods.checkpoint.remote import File, size_of
from quant_methods.checkpoint.tensors import ITEM_SIZES, FileTensor
from quant_methods.errors import CheckpointError

# Each is several times what the largest published models need.
MAX_HEADER_BYTES = 2**28
MAX_KEYS = 2**14
MAX_TENSORS = 2**16
MAX_ARRAY_ITEMS = 2**23  # in all the arrays of a file together
MAX_NAME_BYTES = 2**10
MAX_SPLITS = 2**12
MAX_RANK = 4

SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
DEFAULT_ALIGNMENT = 32
FIRST_READ_BYTES = 2**14


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: int  # a key of DENSE_TYPES or BLOCK_TYPES
    shape: tuple[int, ...]  # in weights, slowest axis first, as torch has it
    path: File
    offset: int  # from the start of the file

    @property
    def is_packed(self) -> bool:
        return self.type in BLOCK_TYPES

    @property
    def type_name(self) -> str:
        return BLOCK_TYPES[self.type].name if self.is_packed else DENSE_TYPES[self.type]

    @property
    def row_bytes(self) -> int:
        if not self.is_packed:
            return self.shape[-1] * ITEM_SIZES[self.type_name]
        block = BLOCK_TYPES[self.type]
        return self.shape[-1] // block.weights * block.nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def stored(self) -> FileTensor:
        """Floats as they are; blocks as uint8, with the last axis counting bytes."""
        if self.is_packed:
            return FileTensor(self.name, "uint8", (*self.shape[:-1], self.row_bytes), self.path, self.offset)
        return FileTensor(self.name, self.type_name, self.shape, self.path, self.offset)


@dataclass(frozen=True)
class Header:
    path: File
    metadata: Metadata
    tensors: dict[str, TensorInfo]
    metadata_end: int = 0  # where the last value ends in `path`


def read_header(path: str | Path, find_split: Callable[[str], Path | None] | None = None) -> Header:
    """The header of a GGUF file or, given any part of a split one, of all the parts together.

    `find_split` gives the path of another part from its file name. By default the parts lie beside `path`.
    """
    header = read_one_header(path)

    def read_part(name: str) -> Header | None:
        part = (find_split or Path(path).with_name)(name)
        return read_one_header(part) if part and part.is_file() else None

    return join_splits(header, lambda names: map(read_part, names))


def read_one_header(path: str | File) -> Header:
    """The header of this file alone, even if it is a part of a split one."""
    path = Path(path).absolute() if isinstance(path, str | Path) else path
    try:
        with path.open("rb") as file:
            return _Parser(path, file.read).header()
    except ConnectionError:
        raise
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error


def _check_magic(path: File, start: bytes) -> None:
    refuse_lfs_pointer(path, start)
    if not start.startswith(b"GGUF"):
        cause = f"it starts with {start[:4]!r}" if start else "it is empty"
        raise CheckpointError(f"{path} is not a GGUF file: {cause}")


def join_splits(given: Header, read_parts: Callable[[list[str]], Iterable[Header | None]]) -> Header:
    """`read_parts` gives the header of each file that it is told, or None for a missing one."""
    count = given.metadata.integer("split.count", 1, minimum=0, maximum=MAX_SPLITS)
    if count <= 1:
        return given
    if not (match := SPLIT_NAME.fullmatch(given.path.name)):
        raise CheckpointError(
            f"{given.path} is one of {count} splits, but is not named like NAME-00001-of-{count:05}.gguf, "
            "so the others cannot be found"
        )
    total = given.metadata.integer("split.tensors.count", minimum=0, maximum=MAX_TENSORS)
    first = given
    tensors: dict[str, TensorInfo] = {}
    names = [f"{match[1]}-{index + 1:05}-of-{count:05}.gguf" for index in range(count)]
    others = iter(read_parts([name for name in names if name != given.path.name]))
    for index, name in enumerate(names):
        part = given if name == given.path.name else next(others)
        if part is None:
            raise CheckpointError(f"{given.path} is one of {count} splits, but {name} is missing")
        for key, value in (("split.no", index), ("split.count", count), ("split.tensors.count", total)):
            if part.metadata.integer(key, minimum=0) != value:
                raise part.metadata.error(key, f"must be {value}: the splits do not belong together")
        for repeated in tensors.keys() & part.tensors.keys():
            raise CheckpointError(f"{part.path} repeats the tensor {repeated} of {tensors[repeated].path.name}")
        tensors |= part.tensors
        if index == 0:
            first = part
        if len(tensors) > total:
            break
    if len(tensors) != total:
        raise given.metadata.error("split.tensors.count", f"the splits hold {len(tensors)} tensors")
    return Header(first.path, first.metadata, tensors, first.metadata_end)


class _Parser:
    def __init__(self, path: File, read: Callable[[int], bytes]) -> None:
        self.path = path
        self.size = size_of(path)
        self.read = read
        self.data = bytearray(read(FIRST_READ_BYTES))  # as much of the file's start as has been needed
        self.position = 4
        self.array_items = 0
        self.subject = "the header"  # what is being read, for messages

    def header(self) -> Header:
        _check_magic(self.path, bytes(self.data[:64]))
        version = self.scalar("I")
        if version not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise CheckpointError(f"{self.path} is {kind}; qx reads little-endian GGUF of versions 2 and 3")
        tensor_count = self.count("tensors", MAX_TENSORS)
        values: dict[str, Any] = {}
        for index in range(self.count("metadata keys", MAX_KEYS)):
            key = self.name("key", index, values)
            values[key] = self.value(self.scalar("I"))
        metadata, metadata_end = Metadata(self.path, values), self.position
        entries: dict[str, tuple[int, tuple[int, ...], int]] = {}
        for index in range(tensor_count):
            name = self.name("tensor", index, entries)
            entries[name] = self.tensor_entry()

        alignment = metadata.integer("general.alignment", DEFAULT_ALIGNMENT)
        if alignment.bit_count() != 1:
            raise metadata.error("general.alignment", "must be a power of two")
        start = self.position + -self.position % alignment
        tensors = {
            name: TensorInfo(name, kind, shape, self.path, start + offset)
            for name, (kind, shape, offset) in entries.items()
        }
        self.check_placement(tensors, start, alignment)
        return Header(self.path, metadata, tensors, metadata_end)

    def tensor_entry(self) -> tuple[int, tuple[int, ...], int]:
        rank = self.scalar("I")
        if not 1 <= rank <= MAX_RANK:
            raise self.error(f"has {rank} dimensions; GGUF allows 1 to {MAX_RANK}")
        shape = struct.unpack(f"<{rank}Q", self.take(8 * rank))[::-1]
        kind = self.scalar("I")
        if kind not in DENSE_TYPES and kind not in BLOCK_TYPES:
            raise self.error(f"has ggml type {kind}, which qx does not read")
        if 0 in shape:
            raise self.error(f"is empty: its shape is {list(shape)}")
        if (block := BLOCK_TYPES.get(kind)) and shape[-1] % block.weights:
            raise self.error(f"has rows of {shape[-1]}, but {block.name.upper()} comes in blocks of {block.weights}")
        return kind, shape, self.scalar("Q")

    def check_placement(self, tensors: dict[str, TensorInfo], start: int, alignment: int) -> None:
        """Like llama.cpp, allow no gap: one betrays a wrong shape, or a fork's other meaning for a type number."""
        expected, previous = start, "the header"
        for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
            self.subject = f"tensor {tensor.name}"
            if tensor.offset < expected:
                raise self.error(f"overlaps {previous}")
            if tensor.offset > expected:
                raise self.error(f"starts {tensor.offset - expected} bytes after the end of {previous}")
            if tensor.offset + tensor.nbytes > self.size:
                raise self.truncated()
            expected, previous = tensor.offset + tensor.nbytes + -tensor.nbytes % alignment, self.subject

    def name(self, kind: str, index: int, earlier: dict[str, Any]) -> str:
        self.subject = f"the name of {kind} {index}"
        name = self.take(self.count("bytes", MAX_NAME_BYTES)).decode(errors="replace")
        if not name or not name.isprintable():
            raise self.error(f"is not plain text: {name[:80]!r}")
        self.subject = f"{kind} {name}"
        if name in earlier:
            raise self.error("appears twice")
        return name

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.take(self.scalar("Q")).decode(errors="replace")
        if kind == ARRAY:
            return self.array(self.scalar("I"))
        code = self.scalar_code(kind)
        return _shortest_decimal(self.scalar(code)) if code == "f" else self.scalar(code)

    def array(self, kind: int) -> array | StringArray:
        if kind == ARRAY:
            raise self.error("is an array of arrays, which neither qx nor llama.cpp reads")
        count = self.scalar("Q")
        self.array_items += count
        if self.array_items > MAX_ARRAY_ITEMS:
            raise self.error(f"has {count} items; the limit is {MAX_ARRAY_ITEMS} for all arrays together")
        if kind != STRING:
            code = self.scalar_code(kind).replace("?", "B")
            return array(code, self.take(count * struct.calcsize(code)))
        data, end, read_length = self.data, self.position, LENGTH.unpack_from
        for _ in range(count):
            try:
                end += read_length(data, end)[0] + 8
            except (struct.error, OverflowError):
                self.fill(end + 8)
                end += read_length(data, end)[0] + 8
        return StringArray(count, self.take(end - self.position))

    def scalar_code(self, kind: int) -> str:
        if kind not in SCALAR_CODES:
            raise self.error(f"has the unknown value type {kind}")
        return SCALAR_CODES[kind]

    def count(self, what: str, limit: int) -> int:
        if (count := self.scalar("Q")) > limit:
            raise self.error(f"claims {count} {what}; the limit is {limit}")
        return count

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            self.fill(self.position)
        return bytes(memoryview(self.data)[start : self.position])

    def fill(self, stop: int) -> None:
        """Nothing states a header's length, so each read doubles what has been read."""
        if stop > self.size:
            raise self.truncated()
        if stop > MAX_HEADER_BYTES:
            raise self.error(f"takes the header past its limit of {MAX_HEADER_BYTES} bytes")
        self.data += self.read(min(max(stop, 2 * len(self.data)), MAX_HEADER_BYTES) - len(self.data))
        if stop > len(self.data):
            raise self.truncated()

    def truncated(self) -> CheckpointError:
        return CheckpointError(f"{self.path} is truncated or damaged: its {self.size} bytes end in {self.subject}")

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {self.subject} {cause}")


def _shortest_decimal(value: float) -> float:
    """The number that the writer most likely rounded to this float32, such as 1e-05 for 9.999999747e-06."""
    decimal = float(f"{value:.6g}")
    return decimal if array("f", [decimal])[0] == value else value
