"""Takes over the loads that ask for qx, before transformers hands them to another library or refuses them.

patches.py says what each function wraps, and why.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from quant_methods.checkpoint import Checkpoint, find_checkpoint
from quant_methods.checkpoint.handover import fetch_adapter
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.errors import CheckpointError
from qx import switch
from qx.transformers import images, parallel, patches
from qx.transformers.config import QxConfig, as_qx_config
from qx.transformers.quantizer import Load, NotRoutedError, current_load
from qx.transformers.sources import (
    FILE_OPTIONS,
    Source,
    blaming_config,
    drop_file_options,
    file_options,
    is_known_method,
    is_quantized,
    only_qx_reads,
    take_source,
)

_CONFIG_OPTIONS = (*FILE_OPTIONS, "proxies", "trust_remote_code", "_from_auto", "_from_pipeline", "_commit_hash")
_NOT_FOR_TOKENIZERS = (
    *_CONFIG_OPTIONS,
    "quantization_config",
    "config",
    "use_fast",
    "dtype",
    "device_map",
    "mmproj_file",
)
_PARALLEL_OPTIONS = ("distributed_config", "tp_plan", "tp_size")
# Between an auto class and the model class that it picks.
_pending: ContextVar[Source | None] = ContextVar("pending", default=None)


def cached_files(original: Callable[..., Any], path_or_repo_id: Any, *args: Any, **kwargs: Any) -> Any:
    is_optional = not kwargs.get("_raise_exceptions_for_missing_entries", True)
    if is_optional and only_qx_reads(path_or_repo_id, {}):
        return None
    return original(path_or_repo_id, *args, **kwargs)


def quantization_from_dict(original: Callable[..., Any], cls: type, quantization_config_dict: dict[str, Any]) -> Any:
    if switch.is_enabled() and is_known_method(quantization_config_dict):
        return as_qx_config(quantization_config_dict) or QxConfig()
    return original(cls, quantization_config_dict)


def requested_settings(path: Any, kwargs: dict[str, Any]) -> QxConfig | None:
    """None if the load does not ask for qx."""
    given = kwargs.get("quantization_config")
    settings = as_qx_config(given)
    if settings is not None:
        return settings
    # A trainer loads a model again by its name alone, so a name that only qx reads asks for qx too.
    if given is None and only_qx_reads(path, kwargs):
        return QxConfig()
    if switch.is_enabled() and is_quantized(path, kwargs):
        return QxConfig()
    return None


def auto_from_pretrained(
    original: Callable[..., Any], cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    path = pretrained_model_name_or_path
    settings = requested_settings(path, kwargs)
    if settings is None or path is None or _pending_source(path):  # the last, if a subclass has called `super()`
        return original(cls, path, *args, **kwargs)
    source = _take_source(cls, path, kwargs)
    location = source.location
    kwargs |= {"quantization_config": settings, "subfolder": location.subfolder, **location.hub_options}
    kwargs["_commit_hash"] = location.hub_options.get("revision")
    token = _pending.set(source)
    try:
        with blaming_config(source), switch.paused():
            return original(cls, location.root, *args, **kwargs)
    finally:
        _pending.reset(token)


@switch.paused()
def _take_source(cls: type, path: Any, kwargs: dict[str, Any]) -> Source:
    return images.for_class(cls, take_source(path, kwargs), path, kwargs)


def auto_peft_from_pretrained(
    original: Callable[..., Any], cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """PEFT gets a checked, local copy of one commit of the adapter. Its base is then loaded like any other model."""
    path = pretrained_model_name_or_path
    if as_qx_config(kwargs.get("quantization_config")) is not None:
        path = str(fetch_adapter(path, with_tokenizer=True, **file_options(kwargs)))
        kwargs = {key: value for key, value in kwargs.items() if key not in ("revision", "subfolder")}
    return original(cls, path, *args, **kwargs)


def _pending_source(path: Any) -> Source | None:
    source = _pending.get()
    return source if source is not None and source.location.root == path else None


def find_adapter_config_file(original: Callable[..., str | None], path: Any, *args: Any, **kwargs: Any) -> str | None:
    return None if _pending_source(path) else original(path, *args, **kwargs)  # qx has looked already


def _named_source(path: Any, kwargs: dict[str, Any]) -> Source | None:
    """The model whose config or tokenizer is asked for. `pipeline` passes its QxConfig along to both."""
    if requested_settings(path, kwargs) is None or Path(path).suffix == ".json":
        return None
    location, gguf_file = find_checkpoint(path, kwargs.get("gguf_file"), **file_options(kwargs))
    # A tokenizer's folder need not hold a model.
    return Source(location, gguf_file) if gguf_file or location.find("config.json") else None


def get_config_dict(
    original: Callable[..., Any], cls: type, pretrained_model_name_or_path: Any, **kwargs: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    path = pretrained_model_name_or_path
    source = _pending_source(path) or _named_source(path, kwargs)
    if source is None:
        return original(cls, path, **kwargs)
    return source.config(), {key: value for key, value in kwargs.items() if key not in _CONFIG_OPTIONS}


def generation_from_pretrained(
    original: Callable[..., Any], cls: Any, pretrained_model_name: Any, *args: Any, **kwargs: Any
) -> Any:
    path = pretrained_model_name
    place = None if args or kwargs.get("config_file_name") else _find_gguf(path, kwargs)
    if place is None:
        return original(cls, path, *args, **kwargs)
    overrides = {key: value for key, value in kwargs.items() if key not in _CONFIG_OPTIONS}
    return cls.from_dict(dict(preview_checkpoint(*place).generation_config or {}), **overrides)


def _find_gguf(path: Any, kwargs: dict[str, Any]) -> tuple[Location, str | None] | None:
    """The GGUF file that a name alone picks, if qx is to read it."""
    if only_qx_reads(path, kwargs):
        return find_checkpoint(path, **file_options(kwargs))
    if not (switch.is_enabled() and is_quantized(path, kwargs)):
        return None
    try:
        location, gguf_file = find_checkpoint(path, **file_options(kwargs))
    except CheckpointError:  # of several files, the caller names one only when it loads the model
        return None
    return (location, gguf_file) if gguf_file else None


def tokenizer_from_pretrained(
    original: Callable[..., Any], cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    source = _named_source(pretrained_model_name_or_path, kwargs)
    if source is None:
        return original(cls, pretrained_model_name_or_path, *args, **kwargs)
    return _load_tokenizer(source, kwargs)


def processor_from_pretrained(
    original: Callable[..., Any], cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    source = _named_source(pretrained_model_name_or_path, kwargs)
    if source is not None and (kwargs.get("mmproj_file") or images.has_processor(source)):
        from qx.transformers.processor import load_processor

        options = {key: value for key, value in kwargs.items() if key not in _NOT_FOR_TOKENIZERS}
        options |= {"gguf_file": source.gguf_file, "mmproj_file": kwargs.get("mmproj_file")}
        with switch.paused():
            return load_processor(source.location, **options)
    if source is None or source.gguf_file is None:
        return original(cls, pretrained_model_name_or_path, *args, **kwargs)
    return _load_tokenizer(source, kwargs)  # as AutoProcessor gives for any model of text alone


@switch.paused()
def _load_tokenizer(source: Source, kwargs: dict[str, Any]) -> Any:
    from qx.transformers.tokenizer import load_tokenizer

    options = {key: value for key, value in kwargs.items() if key not in _NOT_FOR_TOKENIZERS}
    if kwargs.get("trust_remote_code") and source.gguf_file is None:
        options["trust_remote_code"] = True
    return load_tokenizer(source.location, **options | {"gguf_file": source.gguf_file})


def model_from_pretrained(
    original: Callable[..., Any], cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    path = pretrained_model_name_or_path
    source = _pending_source(path)
    _pending.set(None)  # the config has been read, and any other that the model reads is not the checkpoint's
    settings = requested_settings(path, kwargs)
    if settings is None:
        try:
            return original(cls, path, *args, **kwargs)
        except NotRoutedError:  # config.json names qx
            settings = QxConfig()
    if path is None or kwargs.get("variant"):
        raise ValueError("qx loads a checkpoint by its folder, Hub id or GGUF file, not from a state dict or `variant`")
    parallel.refuse_unsupported(kwargs.get("distributed_config"))
    options = file_options(kwargs)
    if source is None:
        source = _take_source(cls, path, kwargs)
    else:
        drop_file_options(kwargs)
    config = kwargs.pop("config", None)
    kwargs.pop("quantization_config", None)
    if not isinstance(config, PreTrainedConfig):
        values = cls.config_class.get_config_dict(config, **options)[0] if config else source.config()
        with blaming_config(source):
            config, kwargs = _build_config(cls, values, kwargs)
    return _load(original, cls, source, config, settings, args, kwargs)


@switch.paused()
def _load(
    original: Callable[..., Any],
    cls: Any,
    source: Source,
    config: PreTrainedConfig,
    settings: QxConfig,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    patches.install_for_models()
    checkpoint = source.checkpoint
    if checkpoint.generation_config is not None and kwargs.get("generation_config") is None:
        kwargs["generation_config"] = _generation_config(source)
    wants_report = kwargs.pop("output_loading_info", False)

    load = Load(checkpoint, source.name, kwargs.get("key_mapping"), any(map(kwargs.get, _PARALLEL_OPTIONS)))
    load.ignore_mismatched_sizes = bool(kwargs.get("ignore_mismatched_sizes"))
    if load.is_parallel:
        patches.install(patches.TENSOR_PARALLEL)
    token = current_load.set(load)
    try:
        kwargs |= {"config": _without_quantization(config, checkpoint), "quantization_config": settings}
        model, report = original(cls, None, *args, state_dict=load.state_dict, output_loading_info=True, **kwargs)
    finally:
        current_load.reset(token)
        patches.sentence_watcher.stop()
    if source.adapter is not None:
        model.load_adapter(str(source.adapter), kwargs.get("adapter_name", "default"))
    return (model, report) if wants_report else model


def _build_config(cls: Any, values: dict[str, Any], kwargs: dict[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config with the caller's overrides, and the arguments that remain."""
    if values.get("model_type") != cls.config_class.model_type:
        values = values.get(cls.config_class.base_config_key) or values
    kept = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
    config, kwargs = cls.config_class.from_dict(values, return_unused_kwargs=True, **kwargs)
    return config, kwargs | kept


def _generation_config(source: Source) -> GenerationConfig:
    try:
        return GenerationConfig.from_dict(dict(source.checkpoint.generation_config or {}))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{source.location}: generation_config.json: {error}") from error


def _without_quantization(config: PreTrainedConfig, checkpoint: Checkpoint) -> PreTrainedConfig:
    """transformers then takes the checkpoint for dense, and loads one tensor at a time, which bounds memory."""
    config = copy.deepcopy(config)
    for part in config, config.get_text_config(decoder=True):
        vars(part).pop("quantization_config", None)
    if config.dtype is None:
        weights = [tensor for key, tensor in checkpoint.tensors.items() if key.endswith(".weight")]
        stored = next((tensor.dtype for tensor in weights if tensor.dtype in FLOAT_DTYPES), "float32")
        config.dtype = checkpoint.config.get("dtype") or stored
    return config
