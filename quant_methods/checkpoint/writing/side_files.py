"""The files beside a checkpoint's weights that a converted copy needs too."""

from __future__ import annotations

import logging
import shutil
from fnmatch import fnmatch
from pathlib import Path

from quant_methods.checkpoint.documents import copy_document
from quant_methods.checkpoint.handover import is_document
from quant_methods.checkpoint.location import Location

logger = logging.getLogger(__name__)

# Asked for by name, as a Hub repository cannot always be listed.
_USUAL = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "generation_config.json"),
)
TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*"),
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_KEPT = (*TOKENIZER_FILES, "generation_config.json", "*processor_config.json", "*.py", "LICEN[SC]E*", "NOTICE*")


def copy_side_files(location: Location, folder: Path, patterns: tuple[str, ...] = _KEPT) -> None:
    """Copy the tokenizer, chat templates, generation and processor configs, model code and licence."""
    templates = location.folder.glob("additional_chat_templates/*.jinja")
    names = {*_USUAL, *location.list_files(or_cached=True), *(f"{path.parent.name}/{path.name}" for path in templates)}
    wanted = sorted(name for name in names if any(fnmatch(name, pattern) for pattern in patterns))
    for name, source in zip(wanted, location.map(location.find, wanted), strict=True):
        if source is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            copy = copy_document if is_document(name) else shutil.copyfile
            copy(source, folder / name)


def adapter_beside(location: Location, gguf_file: str | None) -> Path | None:
    """The folder of the weights, if it holds an adapter that `from_pretrained` applies to them."""
    config = location.find("adapter_config.json")
    if config is None:
        return None
    if location.is_local and gguf_file is None:
        return config.parent
    # transformers applies it to the base that it names, and these weights may be that base or the merged result.
    leave_adapter_out(location, "it may be merged into them already. `qx dequantize --adapter` merges it")
    return None


def leave_adapter_out(location: Location, reason: str) -> None:
    logger.warning("qx: warning: the adapter beside the weights in %s is left out: %s", location, reason)


def adapter_to_merge(location: Location, gguf_file: str | None, named: str | Path | None) -> str | Path | None:
    """The adapter that the user named, or else the one beside the weights."""
    if not named:
        beside = adapter_beside(location, gguf_file)
        if beside:
            logger.warning("qx: merging the adapter that lies beside the weights in %s", location)
        return beside
    config = location.find("adapter_config.json")
    place = Path(named).resolve()
    places = [place, place.parent] if place.is_file() else [place]
    if config and str(named) != location.root and config.parent.resolve() not in places:
        leave_adapter_out(location, f"{named} is merged in its place")
    return named
