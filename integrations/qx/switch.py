"""`qx.enable()`: the switch for programs that take only a model's path."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module

from qx.seams import ImportWatcher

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
    # A process that never imports them, such as a launcher, does not wait for torch.
    ImportWatcher("transformers", _attach_to_transformers).start()
    ImportWatcher("sentence_transformers", _attach_to_sentence_transformers).start()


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
