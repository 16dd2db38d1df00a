"""Where a model and a checkpoint may differ on purpose: a new task head, an optional part, layers cut off."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_DEPTH = re.compile(r"layers?$|^depth$|_blocks$")
_PER_LAYER = re.compile(r"layer|pattern|intermediate_size|heads|ratios")


def drop_absent_poolers(model: Any, stored: Collection[str]) -> None:
    """Build the model as its own option would, where the checkpoint has no tensor of an optional pooling module."""

    def is_absent(prefix: str) -> bool:
        return not any(name.startswith(prefix.lstrip(".")) for name in stored)

    # Under a task head the pooler is needed, and counts as a part of that head.
    is_optional = model.base_model is model and "add_pooling_layer" in inspect.signature(type(model)).parameters
    if is_optional and is_absent("pooler."):
        model.pooler = None
    for name, module in list(model.named_modules()):
        if vars(module).get("use_head") is True and "head" in module._modules and is_absent(f"{name}.head."):
            del module.head
            module.use_head = module.config.vision_use_head = False


def serves_another_task(model: Any, stored_config: dict[str, Any]) -> bool:
    """Whether it is a bare model, a classifier or the like, and the checkpoint was saved from another class."""
    predicts_tokens = model.can_generate() or model.get_output_embeddings() is not None
    return not predicts_tokens and type(model).__name__ not in (stored_config.get("architectures") or ())


def task_heads(model: Any) -> list[str]:
    """The modules that a task puts on top of the base model."""
    if model.base_model is model or model.can_generate() or model.get_output_embeddings() is not None:
        return []
    heads = [name for name, child in model.named_children() if not isinstance(child, PreTrainedModel)]
    has_pooler = "pooler" in model.base_model._modules
    return heads + [f"{model.base_model_prefix}.pooler"] * has_pooler


def cut_layers(model: Any, stored_config: dict[str, Any]) -> list[str]:
    """Patterns for the layers that the caller's config cuts off. Its lists of a value for each layer are cut to fit."""
    depths = set()
    for config, kept, stored in list(_shortened(model.config, stored_config)):
        depths.add((kept, stored))
        for key, values in vars(config).items():
            if isinstance(values, list) and len(values) == stored and _PER_LAYER.search(key):
                vars(config)[key] = values[:kept]
    lists = ((name, len(module)) for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    return [
        rf"^{re.escape(name)}\.({'|'.join(map(str, range(kept, stored)))})\."
        for name, length in (lists if depths else ())
        for kept, stored in depths
        if length == kept
    ]


def _shortened(config: Any, stored: dict[str, Any]) -> Iterator[tuple[Any, int, int]]:
    """Each config that asks for fewer layers than the checkpoint's does, and the two numbers."""
    stored = stored.get(config.base_config_key) or stored  # the language part of a larger model
    for key, value in stored.items():
        asked = getattr(config, key, None) if _DEPTH.search(key) or key.endswith("block_type") else None
        if type(asked) is int and type(value) is int and asked < value:
            yield config, asked, value
        elif isinstance(asked, list) and isinstance(value, list) and key.endswith("type") and len(asked) < len(value):
            yield config, len(asked), len(value)
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if isinstance(part, PreTrainedConfig):
            yield from _shortened(part, stored.get(name) or (stored if name == "text_config" else {}))
