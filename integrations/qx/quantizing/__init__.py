"""Make quantized checkpoints, convert them, and measure what they lose. See docs/quantizing.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quant_methods.quantize.recipe import LayerReport, Recipe
from qx.quantizing.pipeline import quantize

if TYPE_CHECKING:
    from quant_methods.quantize.convert import convert
    from qx.quantizing.evaluation import Score, evaluate
    from qx.quantizing.merging.pipeline import Merged, merge

__all__ = ["LayerReport", "Merged", "Recipe", "Score", "convert", "evaluate", "merge", "quantize"]

# These import torch, so they wait until they are used.
_HOMES = {
    "convert": "quant_methods.quantize.convert",
    "Score": "qx.quantizing.evaluation",
    "evaluate": "qx.quantizing.evaluation",
    "Merged": "qx.quantizing.merging.pipeline",
    "merge": "qx.quantizing.merging.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
