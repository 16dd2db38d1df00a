"""What tells the float dtype of a model whose weights are bytes."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

MARKER = "dtype_marker"


class DtypeSource:
    """Follows a float parameter of the model, so that packed modules take on the dtype that the model is cast to."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.initial = dtype
        self.module: nn.Module | None = None

    def follow(self, modules: list[nn.Module]) -> None:
        # Only a leaf, since one that holds a packed module would close a cycle of references.
        weights = {module: module._parameters.get("weight") for module in modules if not module._modules}
        sizes = {module: w.numel() for module, w in weights.items() if w is not None and w.dtype == self.initial}
        self.module = min(sizes, key=sizes.__getitem__, default=None)

    @property
    def dtype(self) -> torch.dtype:
        return self.initial if self.module is None else self.module.weight.dtype  # type: ignore[return-value]


def mark_dtype(model: Any, dtype: torch.dtype) -> None:
    """`model.dtype` needs a float parameter, and a packed OLMo has none. Give such a model an empty one."""
    if any(parameter.is_floating_point() for parameter in model.parameters()):
        return
    marker = nn.Module()
    marker.weight = nn.Parameter(torch.empty(0, dtype=dtype, device=model.device), requires_grad=False)
    model.base_model.add_module(MARKER, marker)
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    model._keys_to_ignore_on_save = {*(model._keys_to_ignore_on_save or ()), f"{prefix}{MARKER}.weight"}


def lead_with_float(modules: dict[str, nn.Module], dtype: torch.dtype) -> dict[str, list[str]]:
    """Put a float parameter first in a model and its inner models, for code that asks `next(model.parameters())`.

    Only the order in which children are listed changes. Gives the former orders, by the names of their parents.
    """
    orders: dict[str, list[str]] = {}
    for name, model in reversed(modules.items()):
        first = next(model.parameters(), None) if isinstance(model, PreTrainedModel) else None
        if first is None or first.dtype is not torch.uint8:
            continue
        for child in _path_to_float(model, dtype, first.device):
            parent = modules[name]
            orders.setdefault(name, list(parent._modules))
            _reorder(parent, [child])
            name = f"{name}.{child}".lstrip(".")
    return orders


def restore_order(model: Any, orders: dict[str, list[str]]) -> None:
    """Undo `mark_dtype` and `lead_with_float`."""
    model.base_model._modules.pop(MARKER, None)
    for name, module in model.named_modules():
        if name in orders:
            _reorder(module, orders[name])


def _path_to_float(model: nn.Module, dtype: torch.dtype, device: torch.device) -> tuple[str, ...]:
    """The shortest way to a module that begins with such a parameter. The order of a list cannot change."""
    level: list[tuple[tuple[str, ...], nn.Module]] = [((), model)]
    while level:
        below = []
        for path, module in level:
            first = next(module.parameters(recurse=False), None)
            if first is not None and (first.dtype, first.device) == (dtype, device):
                return path
            if first is None:
                children = list(module.named_children())
                is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
                below += [((*path, name), child) for name, child in children[: 1 if is_list else None]]
        level = below
    return ()


def _reorder(module: nn.Module, firsts: list[str]) -> None:
    children = module._modules
    module._modules = {name: children[name] for name in firsts if name in children} | children
