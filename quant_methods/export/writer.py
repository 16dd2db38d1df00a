"""The older import path of `quant_methods.checkpoint.writing.writer`."""

from quant_methods.checkpoint.writing.writer import MAX_SHARD_SIZE, Blocks, CheckpointWriter

__all__ = ["MAX_SHARD_SIZE", "Blocks", "CheckpointWriter"]
