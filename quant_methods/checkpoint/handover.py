"""Local, checked files for the libraries that read a tokenizer or an adapter themselves.

Those take an outage for a missing file, blame no file for a fault, and trip over a byte-order mark.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from quant_methods.checkpoint.documents import check_document, copy_document, is_portable, read_json
from quant_methods.checkpoint.gguf_names import choose_gguf
from quant_methods.checkpoint.location import Location, locate
from quant_methods.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
TOKENIZER_DOCUMENTS = (*TOKENIZER_SETTINGS, "tokenizer.json", "vocab.json", "tekken.json", "vocab.txt", "merges.txt")
_TEMPLATES = "additional_chat_templates/*.jinja"
_OTHER_TOKENIZER_FILES = ("tokenizer.*", "*.model", "*.tiktoken", "*.spm", "bpe.codes", "*vocab*.json")
_copies: list[TemporaryDirectory[str]] = []  # a tokenizer reads its folder again when it is saved


def is_document(name: str) -> bool:
    """Whether a side file of this name is text that transformers or PEFT would read."""
    configs = "config.json", "generation_config.json", ADAPTER_CONFIG
    return name in (*TOKENIZER_DOCUMENTS, *configs) or fnmatch(name, _TEMPLATES)


@contextmanager
def tokenizer_folder(location: Location) -> Iterator[Path]:
    """A folder to load the tokenizer or processor from. If that fails, a broken file is named."""
    documents = _fetch_tokenizer(location, "config.json")
    try:
        yield _checked_folder(location, documents)
    except Exception:
        for path in documents:
            check_document(path)
        raise


def check_side_documents(location: Location) -> None:
    """Refuse a broken tokenizer file or template. A vocabulary, which is large, is not fetched for this."""
    names = (*TOKENIZER_DOCUMENTS, ADAPTER_CONFIG) if location.is_local else TOKENIZER_SETTINGS
    for path in filter(None, location.map(location.find, names)):
        check_document(path)


def fetch_adapter(path: str | Path | Location, with_tokenizer: bool = False, **options: Any) -> Path:
    """A llama.cpp LoRA file, or a folder that PEFT can read. `path` names it in any way that a model can be named."""
    location, name = locate(path, **options)
    if name is not None and name.startswith("adapter_") and not name.endswith(".gguf"):
        name = None
    if name is None and not location.find(ADAPTER_CONFIG):
        name = choose_gguf(location.list_files(), str(location))
        if name is None:
            raise CheckpointError(f"{location} is not an adapter: it has no {ADAPTER_CONFIG}, nor one .gguf file")
    if name is not None:
        return location.require(name)
    config = location.require(ADAPTER_CONFIG)
    check_document(config)
    if not (location.find("adapter_model.safetensors") or location.find("adapter_model.bin")):
        location.require("adapter_model.safetensors")
    return _checked_folder(location, [config, *(_fetch_tokenizer(location) if with_tokenizer else [])])


def checked_adapter_folder(folder: Path) -> Path:
    """For an engine that finds an adapter's weights itself."""
    location = Location(str(folder))
    return _checked_folder(location, [location.require(ADAPTER_CONFIG)])


def _fetch_tokenizer(location: Location, *more: str) -> list[Path]:
    """Gives those of the files that are documents."""
    documents = list(filter(None, location.map(location.find, (*TOKENIZER_DOCUMENTS, *more))))
    if not location.is_local:
        configs = (read_json(path) for path in documents if path.name.endswith("config.json"))
        patterns = (*_OTHER_TOKENIZER_FILES, *(["*.py"] if any("auto_map" in config for config in configs) else []))
        names = location.list_files(or_cached=True)
        others = [name for name in names if "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)]
        location.map(location.find, [*others, *(name for name in names if fnmatch(name, _TEMPLATES))])
    return [*documents, *location.folder.glob(_TEMPLATES)]


def _checked_folder(location: Location, documents: list[Path]) -> Path:
    """The location's own folder, unless a document is not portable."""
    for path in documents:
        check_document(path, quickly=True)
    if all(map(is_portable, documents)):
        return location.folder
    _copies.append(TemporaryDirectory(prefix="qx-"))
    folder = Path(_copies[-1].name)
    for path in documents:
        target = folder / path.relative_to(location.folder)
        target.parent.mkdir(exist_ok=True)
        copy_document(path, target)
    for path in location.folder.iterdir():
        if not (folder / path.name).exists():
            (folder / path.name).symlink_to(path)
    return folder
