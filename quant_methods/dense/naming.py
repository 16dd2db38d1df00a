"""Gives dense tensors the names and the grouping that transformers reads, where their writer chose others."""

from __future__ import annotations

import re
from typing import Any

from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.dense import views
from quant_methods.dense.views import Tensors
from quant_methods.errors import CheckpointError
from quant_methods.families.names import FUSED, MIXTRAL_NAMES, is_multimodal
from quant_methods.families.storage import storage_of
from quant_methods.inspection.architecture import attention_widths, text_config

_LAYER = re.compile(r"(.*\blayers\.\d+\.(?:self_attn|mlp|mlp\.experts\.\d+))\.(\w+)\.(weight|bias)")


def as_the_table_names(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    storage = storage_of(config)
    if storage.fused is not None:
        tensors = _regrouped(tensors, text_config(config), storage.fused)
    if storage.mixtral_names:
        tensors = {_mixtral_name(name): tensor for name, tensor in tensors.items()}
    return tensors


def _regrouped(tensors: Tensors, config: dict[str, Any], fused_here: tuple[str, ...]) -> Tensors:
    result = dict(tensors)
    for name, tensor in tensors.items():
        match = _LAYER.fullmatch(name)
        if not match or is_multimodal(name):
            continue
        parent, module, kind = match.groups()
        for fused, parts in FUSED.items():
            whole = f"{parent}.{fused}.{kind}"
            keys = [f"{parent}.{part}.{kind}" for part in parts]
            if module in parts and whole in tensors:
                raise CheckpointError(f"the checkpoint has both {whole} and {name}")
            if module == fused and fused not in fused_here:
                del result[name]
                result.update(zip(keys, _split(tensor, fused, config), strict=True))
            elif module in parts and fused in fused_here and whole not in result:
                missing = [key for key in keys if key not in tensors]
                if missing:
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
    if not re.search(r"\blayers\.\d+\.mlp\.(gate\.weight|e_score_correction_bias|experts\.\d+\.)", name):
        return name
    originals = {common: original for original, common in MIXTRAL_NAMES.items()}
    return ".".join(originals.get(part, part) for part in name.split("."))
