"""Host memory for packed weights, on huge pages where Linux gives them only on request.

Decoding streams through every weight for each token. On 4 KB pages, finding their addresses costs a sixth of the speed.
Many weights are smaller than a huge page, so they are laid side by side in larger mappings.
"""

from __future__ import annotations

import mmap
import threading
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")
SMALLEST = 1 << 17  # a smaller weight would waste too much of its last page
MAPPING_BYTES = 1 << 26


class _Mappings:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._current: weakref.ref[mmap.mmap] | None = None  # its weights keep it alive
        self._used = 0

    def take(self, nbytes: int) -> tuple[mmap.mmap, int]:
        """A mapping, and where that many unused bytes start in it."""
        if nbytes > MAPPING_BYTES // 2:
            return _new_mapping(nbytes), 0
        with self._lock:
            mapping = None if self._current is None else self._current()
            if mapping is None or self._used + nbytes > MAPPING_BYTES:
                if mapping is not None and self._used < MAPPING_BYTES:
                    _release(mapping, self._used, MAPPING_BYTES - self._used)  # the rest of its last huge page
                mapping = _new_mapping(MAPPING_BYTES)
                self._current, self._used = weakref.ref(mapping), 0
            self._used += nbytes
            return mapping, self._used - nbytes


def _new_mapping(nbytes: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _release(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    with suppress(OSError):  # or the kernel would fill the gap again, to make a huge page of it and its neighbours
        mapping.madvise(mmap.MADV_NOHUGEPAGE, start, nbytes)
    mapping.madvise(mmap.MADV_DONTNEED, start, nbytes)


_mappings = _Mappings()


def suits_huge_pages(nbytes: int, device: torch.device | str) -> bool:
    return HAS_HUGE_PAGES and nbytes >= SMALLEST and torch.device(device).type == "cpu"


def zeros_on_huge_pages(nbytes: int) -> Tensor:
    """Its pages go back to the system as soon as the tensor is freed."""
    whole_pages = nbytes + -nbytes % mmap.PAGESIZE
    mapping, start = _mappings.take(whole_pages)
    array = np.frombuffer(mapping, np.uint8, nbytes, start)
    weakref.finalize(array, _release, mapping, start, whole_pages).atexit = False
    return torch.from_numpy(array)
