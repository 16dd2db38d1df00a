"""llama.cpp's importance matrix, in GGUF or in the older format: the mean square of each input of each tensor."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy import ndarray as Array

from quant_methods.checkpoint.gguf.header import read_one_header
from quant_methods.errors import CheckpointError
from quant_methods.formats.bits import as_float32

SUMS = ".in_sum2"
INTEGER = struct.Struct("<i")


def read_imatrix(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """[experts or 1, columns] for those of the tensors that it covers. Only the ratios within a row have a meaning."""
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    entries = _gguf_entries(path) if is_gguf else _legacy_entries(path)
    found = {}
    for name in filter(entries.__contains__, shapes):
        values, columns, experts = entries[name], shapes[name][-1], math.prod(shapes[name][:-2])
        if values.size not in (columns, experts * columns):
            raise CheckpointError(
                f"{path} is for another model: it has {values.size} values for {name} {list(shapes[name])}"
            )
        if not (np.isfinite(values) & (values >= 0)).all():
            raise CheckpointError(f"{path} has values for {name} that are negative or not finite")
        found[name] = np.broadcast_to(values.reshape(-1, columns), (experts, columns))
    if not found:
        raise CheckpointError(f"{path} is no importance matrix of this model: it names none of its tensors")
    return found


def _gguf_entries(path: Path) -> dict[str, Array]:
    tensors = read_one_header(path).tensors
    sums = {name.removesuffix(SUMS): info for name, info in tensors.items() if name.endswith(SUMS)}
    return {
        name: as_float32(info.stored().read_bits(), info.type_name) for name, info in sums.items() if not info.is_packed
    }


def _legacy_entries(path: Path) -> dict[str, Array]:
    """A count of entries, and for each its name, a count of calls and its floats. Names and floats follow a length."""
    size = path.stat().st_size
    with path.open("rb") as file:

        def take(count: int) -> bytes:
            if not 0 < count <= size - file.tell():
                raise CheckpointError(f"{path} is no importance matrix of llama.cpp, or is cut short")
            return file.read(count)

        def integer() -> int:
            return INTEGER.unpack(take(INTEGER.size))[0]

        entries = {}
        for _ in range(integer()):
            name = take(integer()).decode(errors="replace")
            integer()
            entries[name] = np.frombuffer(take(4 * integer()), np.float32)
    return entries
