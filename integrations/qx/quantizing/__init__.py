"""Make quantized checkpoints, convert them, and measure what they lose. See docs/quantizing.md."""

from quant_methods.quantize.convert import convert
from quant_methods.quantize.layer import LayerReport
from quant_methods.quantize.recipe import Recipe
from qx.quantizing.evaluation import Score, evaluate
from qx.quantizing.merging.pipeline import Merged, merge
from qx.quantizing.pipeline import quantize

__all__ = ["LayerReport", "Merged", "Recipe", "Score", "convert", "evaluate", "merge", "quantize"]
