"""The tokenizer of any checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from quant_methods.checkpoint import find_checkpoint
from quant_methods.checkpoint.contents import QX_FORMAT
from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf.parts import open_first_header
from quant_methods.checkpoint.gguf.splitting import SPACE
from quant_methods.checkpoint.gguf.vocabulary import ORIGIN
from quant_methods.checkpoint.handover import tokenizer_folder
from quant_methods.checkpoint.location import HUB_OPTIONS, Location
from quant_methods.errors import CheckpointError
from qx.transformers.gguf_tokenizer import gguf_tokenizer


def load_tokenizer(
    path: str | Path | Location, *, gguf_file: str | Path | None = None, **options: Any
) -> PreTrainedTokenizerBase:
    """The tokenizer, with its chat template, of a folder, a Hub repository or a GGUF file.

    Args:
        path: a folder, a `.gguf` file, a Hub id, or `owner/name:Q4_K_M`.
        gguf_file: which GGUF file, where `path` holds several.
        **options: those of `from_pretrained`: where to look, such as `revision` and `subfolder`, and the tokenizer's
            own, such as `padding_side`.

    Example:
        ```python
        tokenizer = qx.load_tokenizer("model-Q4_K_M.gguf", padding_side="left")
        ```
    """
    location, name = find_checkpoint(path, gguf_file, **options)
    settings = {key: value for key, value in options.items() if key not in (*HUB_OPTIONS, "subfolder")}
    if name is not None:
        return gguf_tokenizer(open_first_header(location, name).metadata, **settings)
    return _saved_tokenizer(location, {"trust_remote_code": False, **settings})


def _saved_tokenizer(location: Location, settings: dict[str, Any]) -> PreTrainedTokenizerBase:
    with tokenizer_folder(location) as folder:
        # For some model types AutoTokenizer rebuilds the pipeline as that family's usual one. A GGUF's may differ.
        loader = PreTrainedTokenizerFast if _came_from_gguf(location) else AutoTokenizer
        try:
            tokenizer = loader.from_pretrained(folder, **settings)
        except StrictDataclassError as error:
            raise CheckpointError(f"{location}: config.json: {error}") from error
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise CheckpointError(f"{location} has no tokenizer that can be loaded: {error}") from error
    # With no files to read, transformers makes a tokenizer of the model's class that knows only its special tokens.
    if tokenizer.get_vocab().keys() <= {*tokenizer.get_added_vocab(), SPACE}:
        raise CheckpointError(f"{location} has no tokenizer files, such as tokenizer.json")
    tokenizer.name_or_path = location.root
    return tokenizer


def _came_from_gguf(location: Location) -> bool:
    settings, config = location.find("tokenizer_config.json"), location.find("config.json")
    if settings is not None and ORIGIN in read_json(settings):
        return True
    return config is not None and read_json(config).get("quantization_config") == QX_FORMAT
