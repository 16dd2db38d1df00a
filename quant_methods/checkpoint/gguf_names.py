"""Tells by their names which of a folder's GGUF files is the model, by llama.cpp's rules."""

from __future__ import annotations

import re
from pathlib import PurePosixPath

from quant_methods.errors import CheckpointError

SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_SIDE_FILE = re.compile(r"mmproj|^(imatrix|(mtp|eagle3|dflash|dspark)-)", re.IGNORECASE)
# A model's own name may have these words too, as in Model-imatrix-Q4_K_M.gguf. The likelier sign comes first.
_LIKELY_SIDE_FILES = re.compile(r"imatrix\.gguf$"), re.compile(r"imatrix|(mtp|eagle3|dflash|dspark)-")


def weight_files(names: list[str], suffix: str) -> list[str]:
    """Those of a folder's files that end in `suffix` and may hold the model."""
    return [
        name
        for name in names
        if name.lower().endswith(suffix) and not PurePosixPath(name).name.startswith((".", "adapter_"))
    ]


def first_part(name: str) -> str:
    match = SPLIT_NAME.fullmatch(name)
    return f"{match[1]}-00001-of-{match[2]}.gguf" if match else name


def choose_gguf(names: list[str], place: str, tag: str | None = None) -> str | None:
    """The only model among the files, or the only one with `tag` as a whole word of its path."""
    files = sorted({first_part(name) for name in weight_files(names, ".gguf")})
    models = _without(_SIDE_FILE, files)
    if tag is not None:
        word = re.compile(rf"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
        tagged = list(filter(word.search, models))
        if not tagged:
            others = f"It has {', '.join(models)}" if models else "It has no GGUF files"
            raise CheckpointError(f"{place} has no GGUF file tagged {tag}. {others}")
        models = tagged
    for sign in _LIKELY_SIDE_FILES:
        models = _without(sign, models)
    if len(models) > 1:
        raise CheckpointError(
            f"{place} has several GGUF files. Name one after a colon, or as gguf_file: {', '.join(models)}"
        )
    return models[0] if models else None


def _without(side_file: re.Pattern[str], names: list[str]) -> list[str]:
    """All are kept if none would be left."""
    return [name for name in names if not side_file.search(PurePosixPath(name).name)] or names
