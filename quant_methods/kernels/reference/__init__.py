"""The back end in plain torch, for any device."""

from quant_methods.kernels.reference.blockwise import dequantize, linear, linear_transposed, lookup
from quant_methods.kernels.reference.experts import experts

__all__ = ["dequantize", "experts", "linear", "linear_transposed", "lookup", "name"]


def name() -> str:
    return "reference"
