"""Checkpoints written by the formats' own tools. QX_CORPUS names the whole corpus; without it, a small set is used."""

import json
import os
from pathlib import Path

from safetensors.torch import load_file

from quant_methods.checkpoint import open_checkpoint
from quant_methods.formats import find_weights

SMALL_CORPUS = Path(__file__).parent / "data" / "corpus"
CORPUS = Path(os.environ.get("QX_CORPUS") or SMALL_CORPUS).absolute()
NOT_MODELS = ("gguf-blocks", "exl3-tiles", "gguf-lora", "lora-*")
# EXL3's two peers round its codebook differently, and these AWQ layouts store a rounded offset.
ROUNDED = ("exl3*", "awq-gemv-fast*", "awq-llm-awq*")


def corpus_folders(*patterns):
    """The model checkpoints whose names match."""
    found = {folder for pattern in patterns or ("*",) for folder in CORPUS.glob(pattern) if folder.is_dir()}
    return sorted(folder for folder in found if not any(map(folder.match, NOT_MODELS)))


def corpus_folder(name):
    """A folder of the small set."""
    folder = SMALL_CORPUS / name
    assert folder.is_dir(), f"{name} is not in the small corpus"
    return folder


def about(folder):
    return json.loads((folder / "about.json").read_text())


def stored_weights(folder):
    return find_weights(open_checkpoint(folder, about(folder).get("gguf_file")))


def expected(folder):
    return load_file(folder / "expected" / "values.safetensors")


def tolerance(folder):
    """Of float32 logits, as a relative L2 error."""
    return 2e-3 if any(map(folder.match, ROUNDED)) else 1e-4


def relative_error(actual, wanted):
    return ((actual.double() - wanted.double()).norm() / wanted.double().norm()).item()
