"""Writes a reader's arrays into a packed weight.

`PackedWeight.write` can do all of it. But a mixture has tens of thousands of small matrices, on which each call of
torch costs more than its work, so whole strips of the usual fields take a shorter way.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING

from numpy import ndarray as Array

from quant_methods.checkpoint.tensors import from_bits
from quant_methods.formats.bits import Stream, as_bytes, pack_stream, unpack_stream
from quant_methods.kernels import ops
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import CHUNK, STRIP, Field, Grouped
from quant_methods.weights.packed import PackedWeight

if TYPE_CHECKING:
    from quant_methods.formats.repacking import Moves


def filled(layout: Layout, blocks: Iterable[tuple[int, Mapping[str, Array | Stream]]]) -> PackedWeight:
    """Each of `blocks` is a first row, and the values of some fields from that row on."""
    weight = PackedWeight.empty(layout)
    memory, sections = weight.data.numpy(), weight.part.sections
    for first_row, fields in blocks:
        for name, values in fields.items():
            field, offset = sections[name]
            start = offset + first_row // STRIP * field.strip_nbytes
            if first_row % STRIP or not _fill_strips(field, values, memory[start : offset + field.nbytes]):
                bits = values.unpacked(field.shape[1]) if isinstance(values, Stream) else values
                weight.write({name: from_bits(bits, field.dtype)}, first_row)
    return weight


def _fill_strips(field: Field, values: Array | Stream, memory: Array) -> bool:
    """False if the shorter way does not take these values."""
    array, width = values if isinstance(values, Stream) else (values, 8)
    count, left_over = divmod(len(array), STRIP)
    strips = memory[: count * field.strip_nbytes]
    if field.packing == "lanes" and not left_over:
        lanes = _as_lanes(field, array).reshape(count, STRIP, -1)
        strips.view(lanes.dtype).reshape(count, lanes.shape[2], STRIP)[:] = lanes.swapaxes(1, 2)
        return True
    if field.packing != "planes" or left_over or field.shape[1] % CHUNK:
        return False
    moves = _plane_moves(field.bits, width)
    if moves:
        chunks = as_bytes(array).reshape(len(array), -1, CHUNK * width // 8)
        moves.apply(chunks, strips)
    return moves is not None


def _as_lanes(field: Field, values: Array) -> Array:
    if field.bits == 4 and values.shape[1] % 2 == 0:
        return values[:, ::2] | values[:, 1::2] << 4
    if field.bits not in (0, 8):
        return pack_stream(values, field.bits)
    return values if values.itemsize == field.item_size else as_bytes(values).view(f"u{field.item_size}")


@cache
def _plane_moves(bits: int, width: int) -> Moves | None:
    """From a chunk of codes that lie `width` bits apart. None without the C++ extension."""
    if ops.backend_name("cpu") == "reference":
        return None
    from quant_methods.formats.repacking import learn_moves

    def pack_chunks(chunks: Array) -> PackedWeight:
        weight = PackedWeight.empty(Layout.of(Grouped(len(chunks), CHUNK, bits, CHUNK)))
        weight.write({"codes": from_bits(unpack_stream(chunks, width) & (1 << bits) - 1, "uint8")})
        return weight

    return learn_moves(pack_chunks, CHUNK * width // 8)["codes"]
