"""What both engines would pass over in an adapter."""

from __future__ import annotations

import torch

from quant_methods.families.names import EMBEDDINGS, HEADS, find_module
from qx.serving.staging import read_source

# PEFT saves a copy of an adapted embedding or head, and loads it over the model's own.
COPIES = {".embed_tokens.base_layer.weight": EMBEDDINGS, ".lm_head.base_layer.weight": HEADS}


def refuse_changed_copy(origin: str, name: str, saved: torch.Tensor, folder: str) -> None:
    """The engines keep the weights of the staged model in `folder`, so a copy may differ from them only by rounding."""
    for leaves in (leaves for suffix, leaves in COPIES.items() if name.endswith(suffix)):
        tensors = read_source(folder)[0].tensors
        key = find_module(tensors, leaves) or find_module(tensors, EMBEDDINGS)
        own = tensors[key].read() if key and tensors[key].shape == saved.shape else None
        rounding = torch.finfo(torch.bfloat16).eps
        if own is None or not torch.allclose(saved.cpu(), own.to(saved.dtype), rounding, 1e-7):
            raise ValueError(f"{origin} changes {name}, which the engine would ignore: merge it with `qx dequantize`")
