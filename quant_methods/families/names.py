"""What models of all families call their parts. This module does not import torch."""

from __future__ import annotations

import re
from collections.abc import Iterable

HEAD = "lm_head"
HEADS = (HEAD, "embed_out", "proj_out")
EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "shared")
POSITION_EMBEDDINGS = ("wpe", "embed_positions", "position_embeddings")
POOLER = "pooler"  # of an encoder. Some of its classes have none, and nor has GGUF
# The config's key for the shapes, by name, of matrices that follow pooling. Only sentence-transformers applies them.
AFTER_POOLING = "gguf_after_pooling"
ROUTERS = ("gate", "router", "shared_expert_gate")
# A pattern for the keys of towers, and of what joins them to the language model.
MULTIMODAL_MODULES = r"(^|\.)\w*(vision|visual|audio|multi_modal|projector|connector|image_tower|video_tower)\w*\."

# The tokens around a picture's placeholder, for processors that do not name them. Without, two pictures run together.
IMAGE_FRAMES = {"<|image_pad|>": ("<|vision_start|>", "<|vision_end|>")}

# An expert's gate, up and down projections.
EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_PROJECTIONS = ("w1", "w3", "w2")
EXPERT_NAMINGS = (EXPERT_PROJECTIONS, NUMBERED_PROJECTIONS)
EXPERT_STACKS = ("gate_up_proj", "up_proj", "down_proj")  # a model holds one of the first two, and the last
EXPERT_KEY = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<projection>\w+)\.(?P<kind>\w+)")
MIXTRAL_NAMES = {**dict(zip(NUMBERED_PROJECTIONS, EXPERT_PROJECTIONS, strict=True)), "block_sparse_moe": "mlp"}

# A fused layer has the rows of its parts, in this order.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": EXPERT_PROJECTIONS[:2]}
FUSIONS = (*FUSED.items(), ("gate_up_proj", NUMBERED_PROJECTIONS[:2]))

_WRAPPERS = ("base_model", "model", "transformer", "language_model", "text_model", "base_layer")


def is_router(module: str) -> bool:
    """Whether it is a router, or lies in one."""
    return any(part in ROUTERS for part in module.split("."))


def is_multimodal(name: str) -> bool:
    """Whether a module or a tensor belongs to a tower or its projector."""
    return re.search(MULTIMODAL_MODULES, f"{name}.") is not None


def is_expert(module: str) -> bool:
    return EXPERT_KEY.fullmatch(f"{module}.weight") is not None


def leaf(module: str) -> str:
    """The last part of a module's name. An expert's is one of `EXPERT_PROJECTIONS`, however it is spelled."""
    name = module.rpartition(".")[2]
    return MIXTRAL_NAMES.get(name, name) if is_expert(module) else name


def common_name(name: str) -> str:
    """One spelling for the names that checkpoints, loaded models and adapters give the same tensor."""
    return ".".join(MIXTRAL_NAMES.get(part, part) for part in name.split(".") if part not in _WRAPPERS)


def find_module(names: Iterable[str], leaves: tuple[str, ...]) -> str | None:
    """The key of the language model's head or embedding among those of dense tensors."""
    keys = (name for name in names if name.endswith(".weight") and leaf(name.removesuffix(".weight")) in leaves)
    return min((key for key in keys if not is_multimodal(key)), key=len, default=None)
