"""sentence-transformers on a GGUF file. It reads the config and the tokenizer without the model's arguments."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from quant_methods.checkpoint import find_checkpoint
from qx.seams import wrap
from qx.transformers.config import as_qx_config
from qx.transformers.sources import file_options

POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by GGUF's `pooling_type`


def install(package: ModuleType) -> None:
    # Releases before 6 lack these, and need the arguments in `config_kwargs` and `tokenizer_kwargs` too.
    if hasattr(package.SentenceTransformer, "_load_default_modules"):
        wrap(package.base.modules.Transformer, "__init__", _share_source)
        wrap(package.SentenceTransformer, "_load_default_modules", _pool_as_the_file_says)


def _share_source(original: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
    model_options = kwargs.get("model_kwargs") or {}
    path = args[0] if args else kwargs["model_name_or_path"]
    if as_qx_config(model_options.get("quantization_config")) is not None:
        _, gguf_file = find_checkpoint(path, model_options.get("gguf_file"), **file_options(model_options))
        source = {"quantization_config": model_options["quantization_config"], "gguf_file": gguf_file}
        for name in ("config_kwargs", "processor_kwargs") if gguf_file else ():
            kwargs[name] = source | (kwargs.get(name) or {})
    original(module, *args, **kwargs)


def _pool_as_the_file_says(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Without a modules.json it would take the mean, also for a model that was trained on its first token."""
    modules, options = original(*args, **kwargs)
    transformer, *rest = modules
    is_qx = as_qx_config((kwargs.get("model_kwargs") or {}).get("quantization_config")) is not None
    mode = POOLING_MODES.get(getattr(transformer.config, "pooling_type", 0)) if is_qx else None
    if mode and rest:
        modules = [transformer, type(rest[0])(transformer.get_embedding_dimension(), mode)]
    return modules, options
