"""Tells the libraries' own code from a patch. A patch may count its calls or read a setting, so it must be called."""

from __future__ import annotations

import gc
import sys
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

from torch.nn import functional

from quant_methods.kernels.cpu.watch import Watch

LIBRARIES = {"qx", "quant_methods", "torch", "transformers", "peft", "kernels"}
LIBRARIES |= {"accelerate", "huggingface_hub", "numpy", "safetensors", "typing_extensions"}  # which those import from
LIBRARIES |= sys.stdlib_module_names - {"unittest"}
_verdicts: dict[int, tuple[Watch, bool]] = {}


def own_namespace(kind: type) -> dict[str, Any]:
    """The dictionary behind the read-only view that `vars` gives of a class."""
    return gc.get_referents(vars(kind))[0]


@cache
def namespaces_of(kind: Any) -> tuple[dict[str, Any], ...]:
    """Where its methods, and the functions that they call, are looked up."""
    found = [vars(functional)]
    for base in kind.__mro__:
        if base.__module__ in ("builtins", "abc", "typing"):
            continue
        found.append(own_namespace(base))
        if base.__module__ in sys.modules:
            found.append(vars(sys.modules[base.__module__]))
    return tuple({id(namespace): namespace for namespace in found}.values())


def is_stock(kind: type) -> bool:
    return all(map(_is_from_library, kind.__mro__)) and all(map(holds_stock_code, namespaces_of(kind)))


def holds_stock_code(namespace: dict[str, Any]) -> bool:
    known = _verdicts.get(id(namespace))
    if known is None or not known[0].is_unchanged():
        known = _verdicts[id(namespace)] = Watch([namespace]), all(map(is_stock_value, namespace.values()))
    return known[1]


def is_stock_value(value: Any) -> bool:
    """True too for what is not code."""
    if isinstance(value, staticmethod | classmethod | MethodType):
        return is_stock_value(value.__func__)
    if isinstance(value, property):
        return is_stock_value(value.fget)
    if isinstance(value, partial):
        return is_stock_value(value.func)
    if isinstance(value, FunctionType):
        # `functools.wraps` copies a function's `__module__`, but not its globals.
        package = value.__globals__.get("__name__", "builtins").partition(".")[0]
        return package in LIBRARIES and is_stock_value(vars(value).get("__wrapped__"))
    return isinstance(value, type) or not callable(value) or _is_from_library(type(value))


def _is_from_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in LIBRARIES
