"""Which files of a folder belong to the checkpoint in it. Any other is the user's."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf_names import weight_files
from quant_methods.checkpoint.settings import SIDE_FILES
from quant_methods.errors import CheckpointError

_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json"),
)
_SETTINGS = (
    *("generation_config.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)
_PICKLES = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?")


def model_files(folder: Path) -> list[Path]:
    """The weights, and the files that say how to read them. Each comes before any file that names it."""
    configs = [folder / name for name in (*SIDE_FILES, "config.json")]
    base_names = [_document(path).get("model_file_base_name") for path in configs]
    stems = {"model", *(str(name) for name in base_names if name)}
    present = sorted(folder.iterdir())
    indexes = [path for path in present if path.name in {f"{stem}.safetensors.index.json" for stem in stems}]
    listed = {name for index in indexes for name in _shard_names(index)}
    usual = rf"({'|'.join(map(re.escape, stems))})(-\d+-of-\d+)?\.safetensors"
    weights = [path for path in present if path.name in listed or re.fullmatch(usual, path.name)]
    return _files([*weights, *indexes, *configs])


def likely_weights(folder: Path) -> list[Path]:
    """Weights that `model_files` does not vouch for: pickled ones, or the only ones, under a name of their own."""
    if not (folder / "config.json").is_file():
        return []
    names = sorted(path.name for path in _files(list(folder.iterdir())))
    found = list(filter(_PICKLES.fullmatch, names))
    if not found and not any(path.suffix == ".safetensors" for path in model_files(folder)):
        own = weight_files(names, ".safetensors") + weight_files(names, ".safetensors.index.json")
        stems = {re.sub(r"(-\d+-of-\d+)?\.safetensors.*", "", name) for name in own}
        found = own if len(stems) == 1 else []
    return [folder / name for name in found]


def companion_files(folder: Path) -> list[Path]:
    """The tokenizer, the chat templates, and the generation and processor configs."""
    byte_pairs = ("vocab.json", "merges.txt") if (folder / "merges.txt").exists() else ()  # alone, it could be any list
    names = (*_TOKENIZER, *_SETTINGS, *byte_pairs)
    return _files([*(folder / name for name in names), *folder.glob("additional_chat_templates/*.jinja")])


def _files(paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.is_file() or path.is_symlink()]


def _shard_names(index: Path) -> list[str]:
    homes = _document(index).get("weight_map")
    return [name for name in homes.values() if str(name).endswith(".safetensors")] if isinstance(homes, dict) else []


def _document(path: Path) -> dict[str, Any]:
    """A damaged file names nothing, and is no reason not to replace it."""
    with suppress(CheckpointError):
        return read_json(path) if path.is_file() else {}
    return {}
