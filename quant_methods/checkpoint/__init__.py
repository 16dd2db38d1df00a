"""Opens checkpoints without importing torch."""

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.opening import find_checkpoint, open_checkpoint

__all__ = ["Checkpoint", "find_checkpoint", "open_checkpoint"]
