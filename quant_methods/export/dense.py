"""The older import path of `quant_methods.dense.dequantizing`."""

from quant_methods.dense.dequantizing import (
    check_device,
    dense_checkpoint,
    read_adapter,
    unquantized_tensors,
    write_tensors,
)

__all__ = ["check_device", "dense_checkpoint", "read_adapter", "unquantized_tensors", "write_tensors"]
