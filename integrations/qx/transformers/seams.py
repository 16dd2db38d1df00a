"""Wraps functions of transformers and PEFT where they offer no hook. A wrapper leaves all but qx's models alone."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class SeamError(RuntimeError):
    """The installed release of an engine lacks something private that qx relies on."""


def wrap(owner: type | ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`."""
    original: Any = inspect.getattr_static(owner, name, None)
    if original is None:
        raise SeamError(
            f"qx relies on {owner.__name__}.{name}, which the installed release lacks. "
            'Install a supported one: pip install "qx-quant[transformers,peft]"'
        )
    function = original.__func__ if isinstance(original, classmethod) else original

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(original, classmethod) else wrapped)


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call back once a module has been imported, so that those who never use it do not pay for its import."""
    if name in sys.modules:
        callback(sys.modules[name])
        return

    class Finder:
        def find_spec(self, wanted: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
            others = [finder for finder in sys.meta_path if finder is not self] if wanted == name else []
            spec: Any = next(filter(None, (finder.find_spec(wanted, path, target) for finder in others)), None)
            if spec is not None:
                execute = spec.loader.exec_module

                def execute_and_call(module: ModuleType) -> None:
                    execute(module)
                    callback(module)

                spec.loader.exec_module = execute_and_call
            return spec

    sys.meta_path.insert(0, Finder())
