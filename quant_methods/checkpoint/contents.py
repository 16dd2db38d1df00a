"""What every container is opened into."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from quant_methods.checkpoint.tensors import StoredTensor

# The `quantization_config` of a model that came from GGUF; see docs/formats.md.
QX_FORMAT = {"quant_method": "qx", "format_version": 1}
# What follows a module's name in that format, beside a block type; see formats/ggml_modules.py.
INPUT_ORDER, ROW_RUNS, HEAD_KEYS, HEAD_VALUES = "input_order", "rows", "head_keys", "head_values"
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
