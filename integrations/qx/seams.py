"""Reaching into an engine where it offers no hook. A wrapper leaves all but qx's models alone."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SUPPORTED = {
    "transformers": "5.17 to 5.27",
    "peft": "0.22",
    "sentence_transformers": "6",
    "vllm": "0.35.0",
    "sglang": "1.0.1",
}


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
        from importlib.metadata import version  # slow to import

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


class ImportWatcher:
    """Calls back once a module has been imported. Until then, it is a finder in `sys.meta_path`."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self.name = name
        self.callback = callback

    def start(self) -> None:
        if self.name in sys.modules:
            self.callback()
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later_finders)
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            self.stop()
            self.callback()

        spec.loader.exec_module = execute_and_call
        return spec
