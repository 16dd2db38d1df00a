"""How an embedding model makes one vector of a text, which sentence-transformers' files or a GGUF header say."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.location import Location
from quant_methods.errors import CheckpointError

MODULES_FILE = "modules.json"
SETTINGS_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by `pooling_type`
MODE_FLAGS = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "lasttoken": "pooling_mode_lasttoken",
}
MODULE_FILES = {
    "Transformer": (),
    "Pooling": ("config.json",),
    "Dense": ("config.json", "model.safetensors"),
    "Normalize": (),
}


@dataclass(frozen=True)
class Pooling:
    mode: str  # a key of MODE_FLAGS
    normalizes: bool
    projects: bool  # dense layers follow


def pooling_files(location: Location) -> dict[str, Path]:
    """Those that the engines read, by name. They would pass over a module or a mode that they do not know."""
    listing = location.find(MODULES_FILE)
    if not listing:
        return {}
    names = [name for name in SETTINGS_FILES if location.find(name)]
    for kind, path in _modules(listing):
        names += [str(PurePosixPath(path, name)) for name in MODULE_FILES[kind]]
    files = {name: location.require(name) for name in (MODULES_FILE, *names)}
    read_pooling(listing.parent)
    return files


def gguf_pooling_documents(config: dict[str, Any]) -> dict[str, Any]:
    """The same files for a GGUF model. Its vectors have length 1, as llama.cpp serves them."""
    mode = GGUF_MODES.get(config.get("pooling_type", 0))
    if mode is None:
        return {}
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    listing = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(modules.items())
    ]
    return {MODULES_FILE: listing, "1_Pooling/config.json": {MODE_FLAGS[mode]: True}}


def read_pooling(folder: Path) -> Pooling | None:
    if not (folder / MODULES_FILE).is_file():
        return None
    paths = dict(_modules(folder / MODULES_FILE))
    if "Pooling" not in paths:  # a reranker, whose model has its own head
        return None
    file = folder / paths["Pooling"] / "config.json"
    settings = read_json(file)
    modes = {flag: mode for mode, flag in MODE_FLAGS.items()}
    stated = [modes.get(key, key) for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    stated += [settings["pooling_mode"]] if "pooling_mode" in settings else []
    if len(stated) != 1 or str(stated[0]) not in MODE_FLAGS:
        raise CheckpointError(f"{file} pools by {stated}, and the engines by one of {', '.join(MODE_FLAGS)}")
    return Pooling(stated[0], "Normalize" in paths, "Dense" in paths)


def needs_whole_prompts(folder: Path) -> bool:
    """Whether the model is an encoder, or pools other states than the last token's."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    pooling = read_pooling(folder)
    is_encoder = read_json(folder / "config.json").get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return is_encoder or (pooling is not None and pooling.mode != "lasttoken")


def _modules(file: Path) -> list[tuple[str, str]]:
    """The kind and the folder of each."""
    try:
        modules = [(entry["type"].rpartition(".")[2], entry["path"]) for entry in json.loads(file.read_bytes())]
        outside = [path for _, path in modules if PurePosixPath(path).is_absolute() or ".." in path.split("/")]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"{file} is not a list of modules, each with a type and a path: {error}") from None
    if outside:
        raise CheckpointError(f"{file} names the folder {outside[0]!r}, which is outside the model")
    for kind, path in modules:
        if kind not in MODULE_FILES or (kind == "Transformer" and path):
            raise CheckpointError(f"{file} has a {kind} module in {path!r}, which the engines would leave out")
    return modules
