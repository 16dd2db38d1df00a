"""`qx.enable()`: the switch for programs that take only a model's path."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_enabled = False
_paused = ContextVar("paused", default=False)


def enable() -> None:
    """Load every quantized checkpoint and GGUF file of this process through qx, with its tokenizer.

    It is as if each such `from_pretrained` were given a `QxConfig()`, in place of any other quantization config.
    Dense models, and quantization methods that qx does not read, load as they did before. `qx run COMMAND` does the
    same for a whole command and its child processes.

    Example:
        ```python
        import qx
        from transformers import pipeline

        qx.enable()
        chat = pipeline("text-generation", "bartowski/SmolLM2-135M-Instruct-GGUF:Q4_K_M")
        ```
    """
    global _enabled
    if _enabled:
        return
    _enabled = True
    _after_import("transformers", _attach_to_transformers)
    _after_import("sentence_transformers", _attach_to_sentence_transformers)


def is_enabled() -> bool:
    return _enabled and not _paused.get()


@contextmanager
def paused() -> Iterator[None]:
    """For qx's own calls to transformers, once it has taken a load over."""
    token = _paused.set(True)
    try:
        yield
    finally:
        _paused.reset(token)


def _attach_to_transformers() -> None:
    patches = import_module("qx.transformers.patches")
    patches.install(patches.ON_ENABLE)


def _attach_to_sentence_transformers() -> None:
    import_module("qx.transformers.patches").install_for_sentence_transformers()


def _after_import(name: str, callback: Callable[[], None]) -> None:
    """A process that never imports the library, such as a launcher, does not wait for torch."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, callback))


class _ImportWatcher:
    """A finder that calls back when one module has been imported."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self.name = name
        self.callback = callback

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self.callback()

        spec.loader.exec_module = execute_and_call
        return spec
