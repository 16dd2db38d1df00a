"""sentence-transformers on a GGUF file. It reads the config and the tokenizer without the model's arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from quant_methods.checkpoint import find_checkpoint
from quant_methods.checkpoint.location import locate
from quant_methods.families.names import AFTER_POOLING
from qx.transformers.config import as_qx_config
from qx.transformers.routing import requested_settings
from qx.transformers.sources import file_options

POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by GGUF's `pooling_type`


def open_gguf(
    original: Callable[..., None], model: Any, model_name_or_path: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Name a GGUF model as a folder or a repository, with its file among the model's arguments."""
    model_options = kwargs.get("model_kwargs") or {}
    hub_options = {key: kwargs.get(key) for key in ("revision", "token", "local_files_only")}
    options = hub_options | {"cache_dir": kwargs.get("cache_folder")} | model_options
    settings = requested_settings(model_name_or_path, options) if model_name_or_path else None
    if settings is not None:
        location, gguf_file = locate(model_name_or_path, options.get("gguf_file"), **file_options(options))
        if gguf_file is not None:
            model_name_or_path = location.root
            model_options = model_options | {"gguf_file": gguf_file}
        kwargs["model_kwargs"] = model_options | {"quantization_config": settings}
    original(model, model_name_or_path, *args, **kwargs)


def share_source(original: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
    model_options = kwargs.get("model_kwargs") or {}
    path = args[0] if args else kwargs["model_name_or_path"]
    if as_qx_config(model_options.get("quantization_config")) is not None:
        _, gguf_file = find_checkpoint(path, model_options.get("gguf_file"), **file_options(model_options))
        source = {"quantization_config": model_options["quantization_config"], "gguf_file": gguf_file}
        if gguf_file:
            for name in "config_kwargs", "processor_kwargs":
                kwargs[name] = source | (kwargs.get(name) or {})
    original(module, *args, **kwargs)


def pool_as_the_file_says(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    modules, options = original(*args, **kwargs)
    transformer, *rest = modules
    is_qx = as_qx_config((kwargs.get("model_kwargs") or {}).get("quantization_config")) is not None
    mode = POOLING_MODES.get(getattr(transformer.config, "pooling_type", 0)) if is_qx else None
    if mode and rest:
        modules = [transformer, type(rest[0])(transformer.get_embedding_dimension(), mode)]
    if is_qx and rest:
        modules = [*modules, *_dense_layers(transformer.auto_model)]
    return modules, options


def _dense_layers(model: Any) -> Iterator[Any]:
    """Those that the file holds for after pooling, as EmbeddingGemma's does."""
    from sentence_transformers.base.modules import Dense

    for name, (outputs, inputs) in sorted(getattr(model.config, AFTER_POOLING, {}).items()):
        weight = model.hf_quantizer.origins.extras[name].to(model.dtype, copy=True)
        yield Dense(inputs, outputs, bias=False, activation_function=None, init_weight=weight)
