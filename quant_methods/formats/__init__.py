"""One reader for each format. Recognising a checkpoint's modules does not import torch."""

from quant_methods.formats.finding import check_quantization, find_weights
from quant_methods.formats.stacked import save_weights
from quant_methods.formats.stored import StoredWeight

__all__ = ["StoredWeight", "check_quantization", "find_weights", "save_weights"]
