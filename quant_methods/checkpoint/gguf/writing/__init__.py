"""Writes GGUF files: plans their metadata and tensors by the family table, and lays out the bytes."""

from quant_methods.checkpoint.gguf.writing.files import write_gguf

__all__ = ["write_gguf"]
