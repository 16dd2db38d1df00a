"""GGUF files, opened under transformers' names. Nothing here imports torch until a tensor is read."""

from quant_methods.checkpoint.gguf.adapter import read_gguf_adapter
from quant_methods.checkpoint.gguf.header import Header, TensorInfo, read_header
from quant_methods.checkpoint.gguf.model import open_gguf
from quant_methods.checkpoint.gguf.parts import open_header
from quant_methods.checkpoint.gguf.writing import write_gguf

__all__ = ["Header", "TensorInfo", "open_gguf", "open_header", "read_gguf_adapter", "read_header", "write_gguf"]
