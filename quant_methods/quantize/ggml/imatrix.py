"""llama.cpp's importance matrix, in GGUF or in the older format: the mean square of each input of each tensor."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from quant_methods.checkpoint.gguf.header import read_one_header
from quant_methods.errors import CheckpointError

SUMS = ".in_sum2"
INTEGER = struct.Struct("<i")


def read_imatrix(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """[experts or 1, columns] for those of the tensors that it covers. Only the ratios within a row have a meaning."""
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    entries = _gguf_entries(path) if is_gguf else _legacy_entries(path)
    found = {}
    for name in filter(entries.__contains__, shapes):
        values, columns, experts = entries[name], shapes[name][-1], math.prod(shapes[name][:-2])
        if values.numel() not in (columns, experts * columns):
            raise CheckpointError(
                f"{path} is for another model: it has {values.numel()} values for {name} {list(shapes[name])}"
            )
        if not (values.isfinite() & (values >= 0)).all():
            raise CheckpointError(f"{path} has values for {name} that are negative or not finite")
        found[name] = values.view(-1, columns).expand(experts, -1)
    if not found:
        raise CheckpointError(f"{path} is no importance matrix of this model: it names none of its tensors")
    return found


def _gguf_entries(path: Path) -> dict[str, Tensor]:
    tensors = read_one_header(path).tensors
    sums = {name.removesuffix(SUMS): info for name, info in tensors.items() if name.endswith(SUMS)}
    return {name: info.stored().read().float() for name, info in sums.items() if not info.is_packed}


def _legacy_entries(path: Path) -> dict[str, Tensor]:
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
            entries[name] = torch.frombuffer(bytearray(take(4 * integer())), dtype=torch.float32)
    return entries
