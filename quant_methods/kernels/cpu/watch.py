"""Notices, in microseconds, that some dictionary, list or tensor is no longer as it was."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from quant_methods.kernels.cpu import _native


class Watch:
    """Compares the identities of a container's items, and the address of a tensor's memory."""

    def __init__(self, objects: Iterable[Any], ignored_keys: frozenset[str] = frozenset()) -> None:
        self._objects = tuple(objects)
        # While the items live, nothing else can take their addresses.
        self._items = [tuple(each.values()) for each in self._objects if isinstance(each, dict)]
        self._items += [tuple(each) for each in self._objects if isinstance(each, list)]
        self._capsule = _native.watch(self._objects, ignored_keys)

    def is_unchanged(self) -> bool:
        return _native.is_unchanged(self._capsule)
