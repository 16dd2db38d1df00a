"""What a checkpoint's headers say about it. This module does not import torch."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from quant_methods.checkpoint.contents import MAX_LAYERS, Checkpoint
from quant_methods.checkpoint.settings import Settings
from quant_methods.families.cache import caching_layers
from quant_methods.families.names import EMBEDDINGS, HEADS, leaf
from quant_methods.formats.stored import StoredWeight
from quant_methods.inspection import completeness
from quant_methods.inspection.architecture import attention_widths, text_config, true_shape

MAX_PROBLEMS = 20
_SETTINGS_SHOWN = ("format", "bits", "group_size", "sym", "desc_act", "rotation", "codebook", "quant_algo")


@dataclass(frozen=True)
class Layers:
    """The modules of one kind that share a format."""

    kind: str
    format: str
    count: int
    parameters: int
    bytes: int
    bits_per_weight: float


@dataclass
class Summary:
    model: str
    mmproj: str | None = None  # the file that is counted together with a GGUF model
    architecture: str | None = None
    format: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    writer: str | None = None
    parameters: int | None = None
    bits_per_weight: float | None = None  # over the whole model, with scales and dense tensors
    quantized_bits_per_weight: float | None = None
    memory_bytes: int | None = None  # of the weights, which stay as large as they are stored
    dense_bytes: int | None = None  # of the same weights in 16 bits
    cache_bytes_per_token: int | None = None  # of 16-bit keys and values
    layers: list[Layers] = field(default_factory=list)
    checked_against_architecture: bool = False
    problems: list[str] = field(default_factory=list)


class _Module(NamedTuple):
    name: str
    format: str
    parameters: int
    nbytes: int


def describe_config(summary: Summary, checkpoint: Checkpoint) -> None:
    settings = Settings(checkpoint.quantization)
    names = checkpoint.config.get("architectures")
    summary.architecture = _text(names[0] if isinstance(names, list) and names else checkpoint.config.get("model_type"))
    summary.format = {"": "dense", "qx": "gguf"}.get(settings.method, settings.method)
    summary.settings = {key: settings.values[key] for key in _SETTINGS_SHOWN if key in settings.values}
    summary.writer = _writer(settings)
    config = text_config(checkpoint.config)
    kinds = config.get("layers_block_type")  # some classes save only this list
    layers = config.get("num_hidden_layers", len(kinds) if isinstance(kinds, list) else None)
    if type(layers) is int and layers <= MAX_LAYERS and not config.get("kv_lora_rank"):
        width = sum(attention_widths(layer)[1] for layer in caching_layers(config, layers))
        summary.cache_bytes_per_token = 2 * width * 2 or None


def describe_weights(summary: Summary, checkpoint: Checkpoint, weights: Mapping[str, StoredWeight]) -> None:
    modules = list(_modules(checkpoint, weights))
    summary.parameters = sum(module.parameters for module in modules)
    summary.memory_bytes = sum(module.nbytes for module in modules)
    summary.dense_bytes = 2 * summary.parameters
    summary.bits_per_weight = _bits(modules)
    summary.quantized_bits_per_weight = _bits(modules[: len(weights)]) if weights else None
    groups: dict[tuple[str, str], list[_Module]] = defaultdict(list)
    for module in modules:
        groups[_kind(module.name), module.format].append(module)
    sizes = Counter({key: sum(module.nbytes for module in group) for key, group in groups.items()})
    for key, nbytes in sizes.most_common():
        group = groups[key]
        summary.layers.append(Layers(*key, len(group), sum(one.parameters for one in group), nbytes, _bits(group)))
    summary.checked_against_architecture = completeness.is_known(checkpoint)
    summary.problems += islice(completeness.faults(checkpoint, weights), MAX_PROBLEMS)


def _modules(checkpoint: Checkpoint, weights: Mapping[str, StoredWeight]) -> Iterator[_Module]:
    """The quantized ones first."""
    for name, weight in weights.items():
        nbytes = sum(tensor.nbytes for tensor in weight.tensors.values())
        yield _Module(name, weight.format, math.prod(true_shape(weight, checkpoint.config)), nbytes)
    packed = {key for weight in weights.values() for key in weight.tensors}
    for key, tensor in checkpoint.tensors.items():
        if key not in packed:
            name = key.removesuffix(".weight") if len(tensor.shape) > 1 else ""
            yield _Module(name, tensor.dtype, math.prod(tensor.shape), tensor.nbytes)


def _bits(modules: list[_Module]) -> float:
    return round(8 * sum(module.nbytes for module in modules) / max(1, sum(module.parameters for module in modules)), 3)


def _kind(name: str) -> str:
    if leaf(name) in HEADS + EMBEDDINGS:
        return "head" if leaf(name) in HEADS else "embedding"
    within_layer = re.sub(r"^.*?\.\d+\.", "", name)
    return re.sub(r"\.\d+(?=\.|$)", "", within_layer) or "norms and biases"


def _text(value: object) -> str | None:
    return None if value is None else str(value)[:200]


def _writer(settings: Settings) -> str | None:
    """The tool that the config names, or the only one that writes its method."""
    values = settings.values
    meta, producer = values.get("meta"), values.get("producer")
    tools = meta.get("quantizer") if isinstance(meta, dict) else None
    if tools:
        return _text(", ".join(map(str, tools if isinstance(tools, list) else [tools])).replace(":", " "))
    if isinstance(producer, dict) and "name" in producer:
        return _text(f"{producer['name']} {producer.get('version', '')}".strip())
    if "autoround_version" in values:
        return _text(f"auto-round {values['autoround_version']}")
    tool = {"exl3": "exllamav3", "compressed-tensors": "compressed-tensors", "bitsandbytes": "bitsandbytes"}
    return _text(f"{tool[settings.method]} {values.get('version', '')}".strip()) if settings.method in tool else None
