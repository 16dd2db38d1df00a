"""How a field's logical tensor is laid out as bytes. Every kernel, on every device, reads these layouts.

Rows are packed in strips of 16, and the row within the strip is always the last axis, so that one vector load brings
the same columns of 16 outputs. Missing rows and columns are zero. A quad is four neighbouring codes, one in each byte
of a 32-bit word, as an int8 dot product wants them.

planes  int32 [strips, chunks, bits, 16]. A chunk is 8 quads. Codes are split from the low bits up into planes of
        8, 4, 2 and 1 bits (7 = 4 + 2 + 1). A plane of width p takes p words, and slice f of each byte of its word w
        belongs to quad f * p + w.
base3   int32 [strips, words, 16]. Word w holds quads 5w to 5w + 4. Each byte is five digits as a fraction of 256,
        rounded up, so digit i is ((byte * 3**i) % 256 * 3) // 256.
lanes   [strips, count, 16] of the field's dtype. Values narrower than a byte share one, the first in the low bits.
rings   int32 [strips of 32 rows, chunks, half_bits, 16]. Lane 8t + s holds the s-th eighth of the ring of the strip's
        tile t, for the chunk's first 16 columns and then for its second, from the top bit of each word down. Those 32
        positions are rows s and s + 8 of the tile; the bits before them end the previous of the tile's eight lanes.
rows    Row-major, as it is.
shared  As it is. It belongs to no row.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from quant_methods.weights.matrices import CHUNK, STRIP, Field

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def pack(field: Field, values: Tensor, into: Tensor) -> None:
    """Write rows of a field over the bytes of their strips."""
    values = values.view(_INTEGERS[values.itemsize])
    if field.packing in ("rows", "shared"):
        packed = values
    elif field.packing == "rings":
        packed = _pack_rings(values)
    else:
        if field.packing == "planes":
            words = _pack_planes(values, field.bits)
        elif field.packing == "base3":
            words = _pack_base3(values)
        else:
            words = _pack_narrow(values, field.bits)
        packed = _pad(words, STRIP, 1).unflatten(0, (-1, STRIP)).transpose(1, 2)
    into.view(packed.dtype).view(packed.shape).copy_(packed)


def unpack(field: Field, packed: Tensor) -> Tensor:
    """The rows of whole strips of a field, from their bytes."""
    dtype = getattr(torch, field.dtype)
    if field.packing in ("rows", "shared"):
        return packed.view(dtype).view(-1, *field.shape[1:])
    strips = packed.view(-1, field.strip_nbytes)
    if field.packing == "rings":
        return _unpack_rings(strips, field.shape[2] // 8)
    lanes = strips.view(_INTEGERS[dtype.itemsize] if field.packing == "lanes" else torch.int32)
    words = lanes.unflatten(1, (-1, STRIP)).transpose(1, 2).clone(memory_format=torch.contiguous_format).flatten(0, 1)
    if field.packing == "planes":
        values = _unpack_planes(words, field.bits)
    elif field.packing == "base3":
        values = _unpack_base3(words)
    else:
        values = _unpack_narrow(words, field.bits)
    return values[:, : field.shape[1]].view(dtype)


def _pad(values: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    rows, columns = values.shape
    extra = (0, -columns % column_multiple, 0, -rows % row_multiple)
    return torch.nn.functional.pad(values, extra) if any(extra) else values


def _planes(bits: int) -> Iterator[tuple[int, int, int]]:
    """Each plane's width, its lowest bit (which is also its first word), and the mask of one slice of a word."""
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, bits & -2 * width, -1 if width == 8 else 0x01010101 * ((1 << width) - 1)


def _as_words(values: Tensor) -> Tensor:
    flat = values.reshape(-1)
    return (flat.clone() if flat.storage_offset() % 4 else flat).view(torch.int32).view(len(values), -1)


def _pack_planes(codes: Tensor, bits: int) -> Tensor:
    quads = _as_words(_pad(codes, 1, CHUNK))
    if bits == 8:
        return quads
    planes = []
    for width, low, mask in _planes(bits):
        slices = (quads if width == bits else (quads >> low) & mask).unflatten(1, (-1, 8 // width, width))
        words = torch.add(slices[:, :, 0], slices[:, :, 1], alpha=1 << width)
        for index in range(2, 8 // width):
            words.add_(slices[:, :, index], alpha=1 << index * width)
        planes.append(words)
    return (planes[0] if len(planes) == 1 else torch.cat(planes, 2)).flatten(1)


def _unpack_planes(words: Tensor, bits: int) -> Tensor:
    chunks = words.unflatten(1, (-1, bits))
    quads = words.new_zeros(*chunks.shape[:2], 8)
    for width, low, mask in _planes(bits):
        quads |= torch.cat([(chunks[..., low : low + width] >> shift) & mask for shift in range(0, 8, width)], 2) << low
    return quads.flatten(1).view(torch.uint8)


def _pack_base3(codes: Tensor) -> Tensor:
    digits = _pad(_pad(codes, 1, CHUNK), 1, 20).unflatten(1, (-1, 5, 4)).int()
    number = digits[:, :, 0]
    for index in range(1, 5):
        number = number * 3 + digits[:, :, index]
    return _as_words(((number * 256 + 242) // 243).to(torch.uint8))


def _unpack_base3(words: Tensor) -> Tensor:
    fractions = words.reshape(-1).view(torch.uint8).view(len(words), -1, 4)
    digits = [((fractions * 3**index).short() * 3 >> 8).to(torch.uint8) for index in range(5)]
    return torch.stack(digits, 2).flatten(1)


def _pack_narrow(values: Tensor, bits: int) -> Tensor:
    if bits in (0, 8):
        return values
    runs = _pad(values, 1, 8 // bits).unflatten(1, (-1, 8 // bits))
    packed = runs[..., 0].clone()
    for index in range(1, 8 // bits):
        packed |= runs[..., index] << index * bits
    return packed


def _unpack_narrow(packed: Tensor, bits: int) -> Tensor:
    if bits in (0, 8):
        return packed
    return torch.stack([(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], 2).flatten(1)


def swap_halves(halves: Tensor) -> Tensor:
    """Exchange the int16 halves of each little-endian word, so that they run from its top down; and back."""
    return halves.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


def _pack_rings(tiles: Tensor) -> Tensor:
    chunks, half_bits = tiles.shape[1] // 2, tiles.shape[2] // 8
    eighths = swap_halves(tiles).reshape(-1, 2, chunks, 2, 8, half_bits)
    lanes = eighths.permute(0, 2, 1, 4, 3, 5).reshape(-1, chunks, STRIP, 2 * half_bits)
    return swap_halves(lanes).contiguous().view(torch.int32).transpose(2, 3)


def _unpack_rings(strips: Tensor, half_bits: int) -> Tensor:
    words = strips.view(torch.int32).view(len(strips), -1, half_bits, STRIP).transpose(2, 3)
    chunks = words.shape[1]
    lanes = swap_halves(words.reshape(-1).view(torch.int16)).view(-1, chunks, 2, 8, 2, half_bits)
    return swap_halves(lanes.permute(0, 2, 1, 4, 3, 5).reshape(-1, 2 * chunks, 8 * half_bits))
