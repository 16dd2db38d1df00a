"""Reaching into an engine where it offers no hook. A wrapper leaves all but qx's models alone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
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
