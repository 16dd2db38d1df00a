"""A format's blocks straight into packed bytes, in C++, four times as fast as by way of logical fields.

In most of ggml's types, and in any run of codes, each packed bit is a bit of the block, or the parity of a few. So the
slow way, tried on each bit alone, tells the fast one all it needs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from quant_methods.kernels.cpu import _native
from quant_methods.weights.matrices import STRIP
from quant_methods.weights.packed import PackedWeight

SHARED_BYTES = 1 << 16  # fewer are moved before another thread is awake


class Moves(NamedTuple):
    """How one block gives its share of one field."""

    items: tuple[tuple[Any, ...], ...]  # each a constant, and then its moves: see src/repacking.h
    item_size: int

    def apply(self, blocks: np.ndarray, strips: np.ndarray) -> None:
        threads = torch.get_num_threads() if blocks.nbytes >= SHARED_BYTES else 1
        _native.repack(0, threads, torch.from_numpy(blocks), torch.from_numpy(strips), self.items, self.item_size)


def learn_moves(pack_blocks: Callable[[np.ndarray], PackedWeight], block_size: int) -> dict[str, Moves]:
    """`pack_blocks` makes a weight with one block in each row."""
    probes = np.packbits(np.eye(8 * block_size + 1, 8 * block_size, -1, np.uint8), 1, "little")  # the first is zero
    weight, found = pack_blocks(probes), {}
    for name, (field, _) in weight.part.sections.items():
        size = 4 if field.packing == "planes" else field.item_size
        strips = weight.section(name).numpy().view(f"u{size}").reshape(-1, field.strip_nbytes // size // STRIP, STRIP)
        items = strips.swapaxes(0, 1).reshape(strips.shape[1], -1)[:, : len(probes)]
        found[name] = Moves(tuple((int(it[0]), *_moves(it[1:] ^ it[0], block_size)) for it in items), size)
    return found


def _moves(effects: np.ndarray, block_size: int) -> list[tuple[int, int, int]]:
    """`effects` holds the bits of an item that each bit of the block flips."""
    masks: Counter[tuple[int, int]] = Counter()
    for source in np.flatnonzero(effects).tolist():
        effect = int(effects[source])
        for bit in (bit for bit in range(effect.bit_length()) if effect >> bit & 1):
            offset = min(max(source // 8 - bit // 8, 0), block_size - 4)
            masks[offset, (source - 8 * offset - bit) % 32] |= 1 << bit
    return [(*place, mask) for place, mask in masks.items()]
