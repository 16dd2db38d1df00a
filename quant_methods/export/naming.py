"""Gives dense tensors the names and the grouping that transformers reads, where their writer chose others."""

from __future__ import annotations

import re
from typing import Any

from quant_methods.checkpoint.tensors import StoredTensor, transposed
from quant_methods.errors import CheckpointError
from quant_methods.export import views
from quant_methods.export.architecture import attention_widths, text_config
from quant_methods.families.names import FUSED, MIXTRAL_NAMES

Tensors = dict[str, StoredTensor]

# The fused layers that each model type has. In a type that is not listed, all stay as they are stored.
_FUSED_IN = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), ()),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "granite", "olmo2", "smollm3"), ()),
    **dict.fromkeys(("glm", "glm4", "glm4v_text"), ("gate_up_proj",)),
    **dict.fromkeys(("phi3", "phi4_multimodal"), ("qkv_proj", "gate_up_proj")),
}
_MIXTRAL_TYPES = ("mixtral", "minimax", "minimax_m2", "phimoe")
# These hold all experts in one [experts, in, out] tensor, on disk too.
STACKED_TYPES = ("gpt_oss", "llama4_text")
_LAYER = re.compile(r"(.*\blayers\.\d+\.(?:self_attn|mlp|mlp\.experts\.\d+))\.(\w+)\.(weight|bias)")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(weight|bias)")


def as_transformers_reads(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    config = text_config(config)
    model_type = str(config.get("model_type"))
    if model_type in _FUSED_IN:
        tensors = _regrouped(tensors, config, _FUSED_IN[model_type])
    if model_type in _MIXTRAL_TYPES:
        tensors = {_mixtral_name(name): tensor for name, tensor in tensors.items()}
    if model_type in STACKED_TYPES:
        tensors = _stacked(tensors, model_type)
    return tensors


def _regrouped(tensors: Tensors, config: dict[str, Any], fused_here: tuple[str, ...]) -> Tensors:
    result = dict(tensors)
    for name, tensor in tensors.items():
        if not (match := _LAYER.fullmatch(name)) or "vision" in name:
            continue
        parent, module, kind = match.groups()
        for fused, parts in FUSED.items():
            whole, keys = f"{parent}.{fused}.{kind}", [f"{parent}.{part}.{kind}" for part in parts]
            if module in parts and whole in tensors:
                raise CheckpointError(f"the checkpoint has both {whole} and {name}")
            if module == fused and fused not in fused_here:
                del result[name]
                result.update(zip(keys, _split(tensor, fused, config), strict=True))
            elif module in parts and fused in fused_here and whole not in result:
                if missing := [key for key in keys if key not in tensors]:
                    raise CheckpointError(f"the checkpoint has {name}, but no {missing[0]}")
                result[whole] = views.concatenated(whole, [result.pop(key) for key in keys])
    return result


def _split(tensor: StoredTensor, fused: str, config: dict[str, Any]) -> list[StoredTensor]:
    queries, keys = attention_widths(config)
    sizes = [queries, keys, keys] if fused == "qkv_proj" else [tensor.shape[0] // 2] * 2
    if sum(sizes) != tensor.shape[0]:
        raise CheckpointError(f"{tensor} does not split into the {sizes} rows that the config implies")
    return [views.narrowed(tensor, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _mixtral_name(name: str) -> str:
    if not re.search(r"\blayers\.\d+\.mlp\.(gate\.weight|experts\.\d+\.)", name):
        return name
    originals = {common: original for original, common in MIXTRAL_NAMES.items()}
    return ".".join(originals.get(part, part) for part in name.split("."))


def _stacked(tensors: Tensors, model_type: str) -> Tensors:
    result: Tensors = {}
    stacks: dict[str, dict[int, StoredTensor]] = {}
    for name, tensor in tensors.items():
        if not (match := _EXPERT.fullmatch(name)):
            result[name] = tensor
        elif match[3] not in ("gate_up_proj", "down_proj"):
            raise CheckpointError(f"{name}: {model_type} experts stored as separate gate and up are not supported")
        elif match[4] == "bias":
            stacks.setdefault(f"{match[1]}.{match[3]}_bias", {})[int(match[2])] = tensor
        else:
            stacks.setdefault(f"{match[1]}.{match[3]}", {})[int(match[2])] = transposed(tensor)
    for name, experts in stacks.items():
        if missing := set(range(len(experts))) - experts.keys():
            raise CheckpointError(f"the checkpoint has no expert {min(missing)} of {name}")
        result[name] = views.stacked(name, [experts[index] for index in range(len(experts))])
    return result
