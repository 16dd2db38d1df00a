"""Opens a folder, a Hub repository or a GGUF file, reading only configs and headers."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from quant_methods.checkpoint.contents import MAX_EXPERTS, MAX_LAYERS, Checkpoint
from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.location import Location, locate
from quant_methods.checkpoint.settings import Settings, read_quantization
from quant_methods.checkpoint.shards import read_tensors, weight_files
from quant_methods.errors import CheckpointError

LAYER_COUNT = re.compile(r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth")
EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(\w+_)?experts")


def find_checkpoint(
    path: str | Path, gguf_file: str | Path | None = None, **options: Any
) -> tuple[Location, str | None]:
    """The location, and the GGUF file to read there: the one named, or the only one of a folder without safetensors."""
    location, name = locate(path, gguf_file, **options)
    if name is not None:
        if gguf_file is None and name.endswith((".safetensors", ".json")):
            raise CheckpointError(f"{path} is one file of a checkpoint: name its folder, {location}")
        return location, name
    names = location.list_files()
    if weight_files(names, ".safetensors"):
        return location, None
    firsts = {re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-00001\1", name) for name in weight_files(names, ".gguf")}
    models = sorted(name for name in firsts if not re.search("mmproj|^imatrix", name, re.IGNORECASE)) or sorted(firsts)
    if len(models) > 1:
        raise CheckpointError(f"{location} has several GGUF files. Choose one as gguf_file: {', '.join(models)}")
    return location, models[0] if models else None


def open_checkpoint(path: str | Path, gguf_file: str | Path | None = None, **options: Any) -> Checkpoint:
    """A GGUF file appears as a safetensors checkpoint under transformers' names."""
    location, name = find_checkpoint(path, gguf_file, **options)
    if name is not None:
        from quant_methods.checkpoint.gguf import open_gguf

        return open_gguf(location, name)
    config = read_json(config_file := location.require("config.json"))
    _check_counts(config, config_file)
    quantization = read_quantization(location, config)
    tensors = read_tensors(location, Settings(quantization).get("model_file_base_name", ""))
    generation = location.find("generation_config.json")
    return Checkpoint(config, quantization, tensors, read_json(generation) if generation else None)


def _check_counts(config: dict[str, Any], file: Path) -> None:
    counts = {key: value for key, value in config.items() if type(value) is int}
    layers = 1
    for key in filter(LAYER_COUNT.fullmatch, counts):
        if (layers := max(layers, counts[key])) > MAX_LAYERS:
            raise CheckpointError(f"{file}: {key} is {layers}; the limit is {MAX_LAYERS} layers")
    for key in filter(EXPERT_COUNT.fullmatch, counts):
        if layers * counts[key] > MAX_EXPERTS:
            raise CheckpointError(f"{file}: {key} is {counts[key]}; the limit is {MAX_EXPERTS} in all layers together")
    for key, section in config.items():
        if key.endswith("_config") and isinstance(section, dict):
            _check_counts(section, file)
