"""transformers' default cache, appended to in place.

A layer's `keys` and `values` become views of a longer buffer. The newest view owns the room behind it, so a cache that
was cropped, reordered or copied in between gets a new buffer, and no view that someone holds ever changes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from transformers import DynamicCache, cache_utils

FULL = (cache_utils.DynamicLayer, cache_utils.LinearAttentionAndFullAttentionLayer)
SLIDING = (cache_utils.DynamicSlidingWindowLayer,)
RECURRENT = (cache_utils.LinearAttentionLayer, cache_utils.LinearAttentionAndFullAttentionLayer)
CLASSES = {DynamicCache, *FULL, *SLIDING, *RECURRENT}
ROOM = "_qx_room"  # on a view: how many positions behind it are its own, as long as it has that address
LEAST_ROOM = 64


class StatePlace(NamedTuple):
    """Where the cache keeps a tensor that a recurrent layer updates."""

    layer: int
    attribute: str
    key: Any  # None if the attribute is the tensor itself

    def find(self, cache: Any) -> Tensor | None:
        layer = cache.layers[self.layer]
        if type(layer) not in RECURRENT or getattr(layer, "record_past", False):
            return None
        value = getattr(layer, self.attribute)
        return value if self.key is None else value.get(self.key)


def has_past(cache: Any) -> bool:
    """Whether it is a plain default cache that a prompt has filled."""
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        return False
    return any(map(_is_filled, cache.layers))


def _is_filled(layer: Any) -> bool:
    if type(layer) not in RECURRENT:
        return getattr(layer, "keys", None) is not None and layer.keys.numel() > 0
    flags = layer.has_previous_state
    return any(flags.values()) if isinstance(flags, dict) else flags


def states_of(cache: Any) -> Iterator[tuple[StatePlace, Tensor]]:
    for index, layer in enumerate(cache.layers):
        if type(layer) not in RECURRENT or getattr(layer, "record_past", False):
            continue
        for attribute, held in vars(layer).items():
            for key, value in held.items() if isinstance(held, dict) else [(None, held)]:
                if isinstance(value, Tensor) and attribute not in ("keys", "values"):
                    yield StatePlace(index, attribute, key), value


def can_append(layer: Any) -> bool:
    if type(layer) in SLIDING:
        is_known = layer.sliding_window > 1 and not getattr(layer, "record_past", False)
    else:
        is_known = type(layer) in FULL
    return is_known and "update" not in vars(layer) and type(layer.keys) is Tensor and layer.keys.ndim == 4


def extended(past: Tensor, count: int) -> Tensor:
    """The same positions and `count` more, which are yet to be written."""
    batch, heads, length, width = past.shape
    room, address = vars(past).pop(ROOM, (0, 0))
    if room >= count and address == past.data_ptr():
        longer = past.as_strided((batch, heads, length + count, width), past.stride())
    else:
        room = max(LEAST_ROOM, length // 12)
        buffer = past.new_zeros(batch, heads, length + room, width)
        buffer[:, :, :length] = past
        longer = buffer[:, :, : length + count]
    vars(longer)[ROOM] = room - count, longer.data_ptr()
    return longer


def store(layer: Any, keys: Tensor, values: Tensor, count: int) -> None:
    """Leave the layer as its `update` would, had that returned these."""
    if type(layer) in SLIDING:
        layer.cumulative_length += count
        keys, values = _latest(keys, layer.sliding_window - 1), _latest(values, layer.sliding_window - 1)
    layer.keys, layer.values = keys, values


def _latest(past: Tensor, count: int) -> Tensor:
    if past.shape[2] <= count:
        return past
    kept = past[:, :, -count:]
    vars(kept)[ROOM] = vars(past).pop(ROOM)[0], kept.data_ptr()
    return kept
