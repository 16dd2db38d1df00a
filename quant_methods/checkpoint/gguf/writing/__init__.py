"""The way back: a model that came from GGUF and was saved as safetensors, written as GGUF again."""

from quant_methods.checkpoint.gguf.writing.files import write_gguf

__all__ = ["write_gguf"]
