"""Adapters in llama.cpp's format, and what both engines would pass over in any adapter."""

from __future__ import annotations

import hashlib
import json
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import cached_assets_path
from safetensors.torch import save_file

from quant_methods.checkpoint.documents import write_json
from quant_methods.checkpoint.gguf.adapter import read_gguf_adapter
from quant_methods.checkpoint.handover import ADAPTER_CONFIG, fetch_adapter
from quant_methods.families.names import EMBEDDINGS, HEADS, find_module
from qx.serving.staging import make_once, read_source

# PEFT saves a copy of an adapted embedding or head, and loads it over the model's own.
COPIES = {".embed_tokens.base_layer.weight": EMBEDDINGS, ".lm_head.base_layer.weight": HEADS}


def peft_folder(path: str, model_folder: str) -> str:
    """A llama.cpp LoRA file as a PEFT adapter for the staged model in `model_folder`. Any other path stays as it is."""
    if not path.endswith(".gguf"):
        return path
    file = fetch_adapter(path).absolute()
    identity = [model_folder, str(file), file.stat().st_size, file.stat().st_mtime_ns]
    folder = (
        cached_assets_path("qx", "serving", "adapters") / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    )
    make_once(folder, partial(_convert, file, model_folder))
    return str(folder)


def _convert(file: Path, model_folder: str, folder: Path) -> None:
    config, tensors = read_gguf_adapter(file, read_source(model_folder)[0].config)
    write_json(folder / ADAPTER_CONFIG, config)
    save_file(tensors, folder / "adapter_model.safetensors")


def refuse_changed_copy(origin: str, name: str, saved: torch.Tensor, folder: str) -> None:
    """The engines keep the weights of the staged model in `folder`, so a copy may differ from them only by rounding."""
    for leaves in (leaves for suffix, leaves in COPIES.items() if name.endswith(suffix)):
        tensors = read_source(folder)[0].tensors
        key = find_module(tensors, leaves) or find_module(tensors, EMBEDDINGS)
        own = tensors[key].read() if key and tensors[key].shape == saved.shape else None
        rounding = torch.finfo(torch.bfloat16).eps
        if own is None or not torch.allclose(saved.cpu(), own.to(saved.dtype), rounding, 1e-7):
            raise ValueError(f"{origin} changes {name}, which the engine would ignore: merge it with `qx dequantize`")
