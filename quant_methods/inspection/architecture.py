"""What a conversion must know about a model, from its config alone. This module does not import torch.

No model class is needed: a module that nothing here recognises keeps its name and its shape.
"""

from __future__ import annotations

import copy
import re
from typing import Any

from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EMBEDDINGS, HEADS, is_expert, is_multimodal, leaf
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.matrices import round_up

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")


def config_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [config, *(value for key, value in config.items() if key.endswith("_config") and type(value) is dict)]


def without_quantization(source: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(source)
    for section in config_sections(config):
        for key in [key for key in section if key.strip().lower() in _QUANTIZATION_KEYS]:
            del section[key]
    return config


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    inner = config.get("text_config")
    return config | inner if isinstance(inner, dict) else config


def model_dtype(config: dict[str, Any]) -> str:
    named = (source.get(key) for source in (config, text_config(config)) for key in ("dtype", "torch_dtype"))
    return next((name for name in named if name in FLOAT_DTYPES), "bfloat16")


def attention_widths(config: dict[str, Any]) -> tuple[int, int]:
    """The outputs of the query projection, and of the key or value one; 0 where the config does not say."""
    heads = _size(config, "num_attention_heads")
    head_size = _size(config, "head_dim") or _size(config, "hidden_size") // max(heads, 1)
    return heads * head_size, (_size(config, "num_key_value_heads") or heads) * head_size


def true_shape(weight: StoredWeight, config: dict[str, Any]) -> tuple[int, int]:
    """Outputs and inputs, without the padding that a writer such as EXL3's adds."""
    if weight.padding == 1:
        return weight.shape
    in_tower = is_multimodal(weight.name) and isinstance(config.get("vision_config"), dict)
    own = config["vision_config"] if in_tower else text_config(config)
    shape = []
    for stored, usual in zip(weight.shape, _usual_shape(weight.name, own), strict=True):
        # An unfamiliar layer has one of the config's widths, or else one that needed no padding.
        widths = [usual] if stored in (usual, round_up(usual, weight.padding)) else _widths(own)
        fitting = {width for width in widths if stored in (width, round_up(width, weight.padding))} or {stored}
        if len(fitting) > 1:
            raise CheckpointError(
                f"{weight.name} may be padded to {stored}, and the config allows each of {sorted(fitting)} as its width"
            )
        shape.append(fitting.pop())
    return shape[0], shape[1]


def _size(config: dict[str, Any], key: str) -> int:
    value = config.get(key)
    return value if type(value) is int else 0


def _widths(config: dict[str, Any]) -> list[int]:
    keys = (key for key in config if re.search("(hidden|intermediate|ffn|embed).*(size|dim)|_rank$", key))
    return [*(_size(config, key) for key in keys), *attention_widths(config)]


def _usual_shape(module: str, config: dict[str, Any]) -> tuple[int, int]:
    hidden, inner = _size(config, "hidden_size"), _size(config, "intermediate_size")
    queries, keys = attention_widths(config)
    if is_expert(module):
        inner = _size(config, "moe_intermediate_size") or inner
    elif "shared_expert" in module:
        shared = _size(config, "moe_intermediate_size") * _size(config, "n_shared_experts")
        inner = _size(config, "shared_expert_intermediate_size") or shared or inner
    return {
        **dict.fromkeys((*HEADS, *EMBEDDINGS), (_size(config, "vocab_size"), hidden)),
        **dict.fromkeys(("k_proj", "v_proj"), (keys, hidden)),
        **dict.fromkeys(("gate_proj", "up_proj"), (inner, hidden)),
        "q_proj": (queries, hidden),
        "qkv_proj": (queries + 2 * keys, hidden),
        "o_proj": (hidden, queries),
        "gate_up_proj": (2 * inner, hidden),
        "down_proj": (hidden, inner),
    }.get(leaf(module), (0, 0))
