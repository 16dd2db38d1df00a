"""A layer's arguments, as the tensors among them and a key for all the rest."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import DynamicCache

from quant_methods.kernels.cpu.replay.steps import NotRecordable

CONSTANTS = {bool, int, float, str, type(None)}


class Pending(Tensor):
    """A layer's output while its recording is still in the queue. Any use of it runs the queue first."""

    plain: Tensor
    queue: Any

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Pending, Pending.settle, (args, kwargs or {}))
        return function(*args, **kwargs)

    def settle(self) -> Tensor:
        self.queue.run()
        return self.plain


def pending(plain: Tensor, queue: Any) -> Pending:
    with torch.inference_mode(False):
        made = plain.as_subclass(Pending)
    made.plain, made.queue = plain, queue
    return made


def settled(value: Any) -> Any:
    """With copies in place of pending tensors, whose memory the next token will overwrite."""
    if type(value) is Pending:
        return value.settle().clone()
    if type(value) in (tuple, list):
        return type(value)(map(settled, value))
    return {key: settled(item) for key, item in value.items()} if type(value) is dict else value


def flatten(value: Any, tensors: list[Any]) -> Hashable:
    """Adds its tensors to the list, and returns its structure and its constants."""
    kind = type(value)
    if kind in CONSTANTS:
        return value
    if kind is Tensor or kind is Pending:
        tensors.append(value if kind is Tensor else value.plain)
        return Tensor
    if kind is tuple or kind is list:
        return tuple([flatten(item, tensors) for item in value])
    if kind is DynamicCache:
        return "cache"
    if kind is dict or isinstance(value, Mapping):
        return (*value, *[item if type(item) in CONSTANTS else flatten(item, tensors) for item in value.values()])
    raise NotRecordable(f"it takes or gives a {kind.__name__}")
