"""A file on a server, of which only the ranges that are read get fetched."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

_LARGEST_GAP = 2**12  # between ranges that one request fetches


class RemoteFile:
    """Has as much of `Path` as the readers of headers and tensors use."""

    def __init__(self, label: str, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.name, self.size = label.rpartition("/")[2], size
        self._label, self._fetch = label, fetch
        self._kept: dict[tuple[int, int], bytes] = {}

    def open(self, mode: str, buffering: int = 0) -> io.RawIOBase:
        return _Stream(self)

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        return self._kept.get((start, stop)) or self._fetch(start, stop)

    def keep(self, ranges: list[tuple[int, int]]) -> None:
        """Fetch ranges that are in order with one request, ahead of their reads."""
        first = ranges[0][0]
        data = self.read(first, ranges[-1][1])
        self._kept |= {(start, stop): data[start - first : stop - first] for start, stop in ranges}

    def __str__(self) -> str:
        return self._label


File = Path | RemoteFile


def size_of(file: File) -> int:
    return file.size if isinstance(file, RemoteFile) else file.stat().st_size


def neighbours(ranges: Iterable[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """The ranges in runs that are each worth one request."""
    runs: list[list[tuple[int, int]]] = []
    for start, stop in sorted(ranges):
        if not runs or start - runs[-1][-1][1] > _LARGEST_GAP:
            runs.append([])
        runs[-1].append((start, stop))
    return runs


class _Stream(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
