"""An image model as the two files of llama.cpp: the language model's, and an mmproj."""

from __future__ import annotations

import re
from array import array
from dataclasses import replace
from pathlib import Path

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf.header import Header
from quant_methods.checkpoint.gguf.metadata import Metadata
from quant_methods.checkpoint.gguf.mmproj import leading_row
from quant_methods.checkpoint.gguf.projector import ARCHITECTURE, STATISTICS, read_as
from quant_methods.checkpoint.gguf.vocabulary import TOKENS
from quant_methods.checkpoint.gguf.writing.model import Plan
from quant_methods.checkpoint.gguf.writing.settings import check_round_trip
from quant_methods.checkpoint.gguf.writing.tensors import plan_tensors
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.names import is_multimodal
from quant_methods.families.projectors import Projector, projector_of_config
from quant_methods.families.spec import Config, Entries, Fused, Keys, Tensor

# Releases of transformers have saved an image model's parts under each of these.
_TEXT_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.(?:(?P<head>lm_head\.)|model\.)?")
_TOWER_WRAPPERS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


def text_model(checkpoint: Checkpoint) -> Checkpoint:
    """An image model's language model, as opening its file alone gives it. Any other comes back as it is."""
    projector = projector_of_config(checkpoint.config)
    if projector is None:
        return checkpoint
    tensors = {
        _TEXT_PREFIX.sub(lambda match: match["head"] or "model.", name): tensor
        for name, tensor in checkpoint.tensors.items()
        if not is_multimodal(name)
    }
    config = projector.text_config(checkpoint.config)
    deep = (checkpoint.config.get("vision_config") or {}).get("deepstack_visual_indexes")
    return replace(checkpoint, config=config | {"deepstack_layers": len(deep or ())}, tensors=tensors)


def plan_projector(checkpoint: Checkpoint, text: Plan, location: Location | None = None) -> Plan:
    """The mmproj of an image model, packed or dense. `location` is where its processor is saved."""
    projector = projector_of_config(checkpoint.config)
    if projector is None:
        raise CheckpointError(f"qx writes no mmproj file for the model type {checkpoint.config.get('model_type')!r}")
    try:
        settings = projector.settings(checkpoint.config) | _processor_settings(location)
        entries, metadata = projector.tensors(settings), _metadata(projector, settings)
    except KeyError as error:
        raise CheckpointError(f"config.json and the processor lack {error}, which an mmproj file needs") from None
    plan = Plan(metadata, plan_tensors(_tower_tensors(checkpoint, entries), entries))
    for name, key in projector.embedded_tokens.items():
        plan.vectors[name] = _embedding(text, checkpoint.config.get(key), projector.tokens[key])

    path = Path("the mmproj file")
    header = Header(path, Metadata(path, metadata), {info.name: info for info, _ in plan.outgoing()})
    plan.config = read_as(projector, header).settings
    check_round_trip(settings, plan.config)
    _check_image_attention(projector, checkpoint.config["text_config"], text.config)
    return plan


def _metadata(projector: Projector, settings: Config) -> Keys:
    keys: Keys = {"has_vision_encoder": True, projector.type_key: projector.gguf}
    keys |= {f"vision.{name}": array("f", settings[name]) for name in STATISTICS}
    for setting in projector.keys:
        keys |= setting.write(settings)
    general = {"general.architecture": ARCHITECTURE, "general.type": "mmproj", "general.quantization_version": 2}
    return general | {f"{ARCHITECTURE}.{key}": value for key, value in keys.items()}


def _processor_settings(location: Location | None) -> Config:
    """What an mmproj file can hold of a saved image processor."""
    saved: Config = {}
    path = location and location.find("preprocessor_config.json")
    if path:
        saved |= read_json(path)
    path = location and location.find("processor_config.json")
    if path:
        saved |= read_json(path).get("image_processor") or {}
    size = saved["size"] if isinstance(saved.get("size"), dict) else {}
    found = {name: saved.get(name) for name in STATISTICS} | {"longest_edge": size.get("longest_edge")}
    found["min_pixels"] = saved.get("min_pixels") or size.get("shortest_edge")
    found["max_pixels"] = saved.get("max_pixels") or size.get("longest_edge")
    if saved.get("do_normalize") is False:
        found |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    return {name: value for name, value in found.items() if value is not None}


def _tower_tensors(checkpoint: Checkpoint, entries: Entries) -> dict[str, StoredTensor]:
    """Under the table's names. The tower for sound is left out, as it is when a file is read."""
    modules = (entry.name.rpartition(".")[0] for entry in entries if isinstance(entry, Tensor | Fused))
    spellings = {_TOWER_WRAPPERS.sub("", module): module for module in modules}
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if is_multimodal(name) and "audio" not in name:
            module, _, last = name.rpartition(".")
            tensors[f"{spellings.get(_TOWER_WRAPPERS.sub('', module), module)}.{last}"] = tensor
    return tensors


def _embedding(text: Plan, stated_id: int | None, token: str) -> list[float]:
    tokens = text.metadata.get(TOKENS, [])
    index = tokens.index(token) if token in tokens else stated_id
    if index is None:
        raise CheckpointError(f"the tokenizer lacks {token}, whose embedding an mmproj file needs")
    table = next(tensor for tensor in text.tensors if tensor.name == "token_embd.weight").values[0]
    return leading_row(table.type, table.tensor, index).tolist()


def _check_image_attention(projector: Projector, given: Config, reread: Config) -> None:
    key, nested = "use_bidirectional_attention", projector.nest(reread)
    check_round_trip(given, {key: nested[key]} if key in nested else {})
