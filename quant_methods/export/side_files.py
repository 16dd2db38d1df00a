"""The files beside a checkpoint's weights that a converted copy needs too."""

from __future__ import annotations

import logging
import shutil
from fnmatch import fnmatch
from pathlib import Path

from quant_methods.checkpoint.documents import read_json, read_text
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
_JSON = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "chat_template.json"),
    "*_config.json",
)
_TEXT = (*_JSON, "*.jinja", "merges.txt", "vocab.txt")


def copy_side_files(location: Location, folder: Path, patterns: tuple[str, ...] = _KEPT) -> None:
    """Copy the tokenizer, chat templates, generation and processor configs, model code and licence."""
    templates = Path(location.root, location.subfolder).glob("additional_chat_templates/*.jinja")
    names = {*_USUAL, *location.list_files(), *(f"{path.parent.name}/{path.name}" for path in templates)}
    for name in sorted(names):
        if _matches(name, patterns) and (source := location.find(name)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _copy(source, folder / name)


def _copy(source: Path, target: Path) -> None:
    """Text loses its byte-order mark: transformers would skip such a JSON file, and put a template's in the prompt."""
    if _matches(target.name, _JSON):
        read_json(source)  # a damaged one is refused now, by name, and not by whoever opens the result
    if _matches(target.name, _TEXT):
        target.write_bytes(read_text(source).encode())
    else:
        shutil.copyfile(source, target)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def adapter_beside(location: Location, gguf_file: str | None) -> Path | None:
    """The folder of the weights, if it holds an adapter that `from_pretrained` applies to them."""
    if (config := location.find("adapter_config.json")) is None:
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
        if beside := adapter_beside(location, gguf_file):
            logger.warning("qx: merging the adapter that lies beside the weights in %s", location)
        return beside
    config = location.find("adapter_config.json")
    places = Path(named).resolve(), Path(named).resolve().parent if Path(named).is_file() else None
    if config and str(named) != location.root and config.parent.resolve() not in places:
        leave_adapter_out(location, f"{named} is merged in its place")
    return named
