"""Runs quantized checkpoints, still packed, in transformers, vLLM and SGLang. No engine is imported until used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qx.switch import enable

if TYPE_CHECKING:
    from qx.transformers import QxConfig
    from qx.transformers.processor import load_processor
    from qx.transformers.tokenizer import load_tokenizer

__all__ = ["QxConfig", "enable", "load_processor", "load_tokenizer"]

_HOMES = {
    "QxConfig": "qx.transformers",
    "load_processor": "qx.transformers.processor",
    "load_tokenizer": "qx.transformers.tokenizer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise ModuleNotFoundError(
            f'qx.{name} needs transformers: pip install "qx-quant[transformers]"', name=error.name
        ) from error
