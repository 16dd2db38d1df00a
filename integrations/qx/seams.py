"""Reaching into an engine where it offers no hook. A wrapper leaves all but qx's models alone."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from types import ModuleType
from typing import Any

SUPPORTED = {"transformers": "5.17 to 5.27", "peft": "0.22 and later", "vllm": "0.35.0", "sglang": "1.0.1"}


class SeamError(RuntimeError):
    """The installed release of an engine lacks something private that qx relies on."""


@contextmanager
def engine_seams(engine: str) -> Iterator[None]:
    """Explain an engine's name that is no longer where qx looks for it."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == engine:
            raise
        raise SeamError(
            f"qx supports {engine} {SUPPORTED[engine]}, and cannot attach to {version(engine)}: {error}"
        ) from error


def wrap(owner: type | ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`."""
    original: Any = inspect.getattr_static(owner, name, None)
    if original is None:
        raise AttributeError(f"there is no {owner.__name__}.{name}")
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
