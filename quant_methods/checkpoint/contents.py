"""What every container is opened into."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quant_methods.checkpoint.tensors import StoredTensor

if TYPE_CHECKING:
    import torch

# The `quantization_config` of a model that came from GGUF; see docs/formats.md.
QX_FORMAT = {"quant_method": "qx", "format_version": 1}
# What follows a module's name in that format, beside a block type; see formats/ggml_modules.py.
INPUT_ORDER = "input_order"
ROW_RUNS = "rows"
HEAD_KEYS = "head_keys"
HEAD_VALUES = "head_values"
# An engine builds every module that a config asks for before it looks at a tensor.
MAX_LAYERS = 2**10
MAX_EXPERTS = 2**17  # in all layers together


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]  # as in config.json
    quantization: dict[str, Any]  # as the writer spelled it, from config.json and any side file; empty if dense
    tensors: dict[str, StoredTensor]  # under transformers' names
    generation_config: dict[str, Any] | None = None
    from_gguf: bool = False  # its tensors have then been compared with its config


def join_heads(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Latent attention's matrix, from its `HEAD_KEYS` and `HEAD_VALUES`."""
    import torch

    return torch.cat([keys.transpose(1, 2), values.to(keys.dtype)], dim=1).flatten(0, 1)
