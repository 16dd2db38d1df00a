"""The files beside a checkpoint's weights that a converted copy needs too."""

from __future__ import annotations

import shutil
from fnmatch import fnmatch
from pathlib import Path

from quant_methods.checkpoint.location import Location

# Asked for by name, as a Hub repository cannot always be listed.
_USUAL = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "generation_config.json"),
)
TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template.*"),
)
MODEL_FILES = (*TOKENIZER_FILES, "generation_config.json", "*processor_config.json")
_KEPT = (*MODEL_FILES, "*.py", "LICEN[SC]E*", "NOTICE*", "additional_chat_templates/*")


def copy_side_files(location: Location, folder: Path, patterns: tuple[str, ...] = _KEPT) -> None:
    """Copy the tokenizer, chat templates, generation and processor configs, model code and licence, as they are."""
    templates = Path(location.root, location.subfolder).glob("additional_chat_templates/*.jinja")
    names = {*_USUAL, *location.list_files(), *(f"{path.parent.name}/{path.name}" for path in templates)}
    for name in sorted(names):
        if any(fnmatch(name, pattern) for pattern in patterns) and (source := location.find(name)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)
