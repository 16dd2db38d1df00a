"""Safetensors files that grow one tensor at a time and survive being killed.

The safetensors library needs a whole shard in memory. Here a shard starts with room for its header, tensors are
appended as they come, and a journal records each group of them once its bytes are written.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from quant_methods.checkpoint.documents import write_json
from quant_methods.checkpoint.shards import INDEX_FILE, SINGLE_FILE
from quant_methods.checkpoint.tensors import ITEM_SIZES

JOURNAL = "journal"
_CODES = {
    **{"bool": "BOOL", "bfloat16": "BF16"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
}
_ENTRY_OVERHEAD = 128  # the most that a header entry takes beside its name and shape
_ALIGNMENT = 8


class Blocks(NamedTuple):
    """A tensor that is never whole in memory: `blocks` are consecutive runs of its elements."""

    dtype: str
    shape: tuple[int, ...]
    blocks: Iterable[torch.Tensor]


class _Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    shard: int = 0
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def file(self) -> str:
        # The format allows no gaps, so a tensor that would misalign those after it waits in the tail.
        return f"{self.shard}.{'tail' if self.nbytes % _ALIGNMENT else 'body'}"

    @property
    def header_bytes(self) -> int:
        return len(json.dumps([self.name, self.shape])) + _ENTRY_OVERHEAD


class Shards:
    """The shards in `folder`, with whatever an earlier run with the same arguments left there."""

    def __init__(self, folder: Path, max_shard_size: int, header_room: int) -> None:
        self._folder, self._max_shard_size, self._header_room = folder, max_shard_size, header_room
        self.entries: dict[str, _Entry] = {}
        self._ends: dict[str, int] = {}
        self._shard = self._shard_bytes = self._header_bytes = 0
        self._recover()

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def add(self, tensors: Mapping[str, Blocks]) -> None:
        twice = [name for name in tensors if name in self.entries]
        if twice:
            raise ValueError(f"{twice[0]} is written twice")
        group = []
        for name, (dtype, shape, blocks) in tensors.items():
            entry = self._place(_Entry(name, dtype, shape))
            with self._open(entry.file, entry.offset) as file:
                for block in blocks:
                    file.write(block.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
                written = file.tell() - entry.offset
                if written != entry.nbytes:
                    raise ValueError(f"{name} has {written} bytes, where {dtype} {list(shape)} has {entry.nbytes}")
            self._record(entry)
            group.append(entry)
        with (self._folder / JOURNAL).open("a") as journal:
            journal.write(json.dumps(group) + "\n")

    def finish(self, target: Path) -> None:
        """Write the headers, and move the shards to `target` under their usual names, with an index if need be."""
        count = self._shard + 1
        names = [f"model-{shard + 1:05d}-of-{count:05d}.safetensors" for shard in range(count)]
        if count == 1:
            names = [SINGLE_FILE]
        else:
            weight_map = {name: names[entry.shard] for name, entry in sorted(self.entries.items())}
            write_json(target / INDEX_FILE, {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map})
        for shard, name in enumerate(names):
            self._finish_shard(shard).replace(target / name)

    @staticmethod
    def take_back(folder: Path, target: Path) -> None:
        """Undo the moves of `finish`, for a run that stopped before it published them."""
        for path in target.glob("model*.safetensors"):
            number = 1 if path.name == SINGLE_FILE else int(path.name.split("-")[1])
            path.replace(folder / f"{number - 1}.body")

    def _finish_shard(self, shard: int) -> Path:
        body, tail = f"{shard}.body", f"{shard}.tail"
        entries = [entry for entry in self.entries.values() if entry.file == body]
        with self._open(body, self._ends.get(body, self._header_room)) as file:
            waiting = (entry for entry in self.entries.values() if entry.file == tail)
            for entry in sorted(waiting, key=lambda entry: -ITEM_SIZES[entry.dtype]):
                entries.append(entry._replace(offset=file.tell()))
                with (self._folder / tail).open("rb") as source:
                    source.seek(entry.offset)
                    file.write(source.read(entry.nbytes))
            header: dict[str, object] = {"__metadata__": {"format": "pt"}}
            for entry in entries:
                start = entry.offset - self._header_room
                offsets = (start, start + entry.nbytes)
                header[entry.name] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": offsets}
            length = self._header_room - 8
            file.seek(0)
            file.write(length.to_bytes(8, "little") + json.dumps(header, separators=(",", ":")).encode().ljust(length))
        return self._folder / body

    def _open(self, name: str, end: int) -> BinaryIO:
        """A file cut back to `end`, which drops what a killed run wrote past its journal."""
        path = self._folder / name
        path.touch()
        os.truncate(path, end)
        file = path.open("r+b")
        file.seek(end)
        return file

    def _place(self, entry: _Entry) -> _Entry:
        data_full = self._shard_bytes and self._shard_bytes + entry.nbytes > self._max_shard_size
        header_full = self._header_bytes + entry.header_bytes + _ENTRY_OVERHEAD > self._header_room
        entry = entry._replace(shard=self._shard + bool(data_full or header_full))
        start = self._header_room if entry.file.endswith("body") else 0
        return entry._replace(offset=self._ends.get(entry.file, start))

    def _record(self, entry: _Entry) -> None:
        if entry.shard != self._shard:
            self._shard, self._shard_bytes, self._header_bytes = entry.shard, 0, 0
        self._shard_bytes += entry.nbytes
        self._header_bytes += entry.header_bytes
        self._ends[entry.file] = entry.offset + entry.nbytes
        self.entries[entry.name] = entry

    def _recover(self) -> None:
        journal = self._folder / JOURNAL
        self._folder.mkdir(exist_ok=True)
        journal.touch()
        sizes = {path.name: path.stat().st_size for path in self._folder.iterdir()}
        kept = 0
        for line in journal.read_bytes().split(b"\n")[:-1]:  # the last is empty, or was cut short
            group = [_Entry(*fields) for fields in json.loads(line)]
            if any(sizes.get(entry.file, -1) < entry.offset + entry.nbytes for entry in group):
                break
            for entry in group:
                self._record(entry)
            kept += len(line) + 1
        os.truncate(journal, kept)
