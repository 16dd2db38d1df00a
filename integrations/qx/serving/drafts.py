"""The models that speculative decoding drafts with."""

from __future__ import annotations

from typing import Any

from quant_methods.checkpoint import find_checkpoint
from quant_methods.checkpoint.opening import read_config
from quant_methods.checkpoint.settings import read_quantization
from quant_methods.errors import CheckpointError
from qx.serving.loading import is_draft_module
from qx.serving.staging import read_source, stage


def stage_draft(model: str, engine: str, **hub_options: Any) -> str | None:
    """The staged folder of a packed draft model, or None for a dense one."""
    location, gguf_file = find_checkpoint(model, **hub_options)
    if gguf_file is None and not read_quantization(location, read_config(location)):
        return None
    return stage(model, engine=engine, with_tokenizer=False, mmproj_file=False, **hub_options).folder


def require_draft_block(model: str, folder: str) -> None:
    """Quantizers often drop the block and leave the config as it was."""
    checkpoint, _ = read_source(folder)
    if checkpoint.from_gguf:
        raise CheckpointError(f"{model}: qx does not read the multi-token prediction block of a GGUF file")
    if not any(is_draft_module(name, checkpoint.config) for name in checkpoint.tensors):
        raise CheckpointError(f"{model} holds no multi-token prediction block")
