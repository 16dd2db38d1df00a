"""Takes over the loads that ask for qx, before transformers hands them to another library or refuses them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.integrations.peft import maybe_load_adapters
from transformers.modeling_utils import ModuleUtilsMixin
from transformers.models.auto import modeling_auto

from quant_methods.checkpoint import Checkpoint, find_checkpoint, open_checkpoint
from quant_methods.checkpoint.location import HUB_OPTIONS
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from qx.seams import wrap
from qx.transformers import adapters, parallel
from qx.transformers.config import QxConfig, as_qx_config
from qx.transformers.modules import uncounted_parameters
from qx.transformers.quantizer import Load, NotRoutedError, current_load

_FILE_OPTIONS = (*HUB_OPTIONS, "subfolder")
_CONFIG_OPTIONS = (*_FILE_OPTIONS, "proxies", "trust_remote_code", "_from_auto", "_from_pipeline", "_commit_hash")
_PARALLEL_OPTIONS = ("distributed_config", "tp_plan", "tp_size")
_asked_for_qx: ContextVar[bool] = ContextVar("asked_for_qx", default=False)


def install() -> None:
    wrap(PreTrainedModel, "from_pretrained", _model_from_pretrained)
    wrap(PreTrainedConfig, "get_config_dict", _get_config_dict)
    wrap(ModuleUtilsMixin, "num_parameters", _num_parameters)
    for name, auto_class in vars(modeling_auto).items():
        if name.startswith("AutoModel") and "from_pretrained" in vars(auto_class):  # each holds its own copy
            wrap(auto_class, "from_pretrained", _auto_from_pretrained)
    adapters.install()
    parallel.install()


def _file_options(kwargs: dict[str, Any]) -> Any:
    return {key: kwargs[key] for key in _FILE_OPTIONS if kwargs.get(key) is not None}


def _auto_from_pretrained(
    original: Callable[..., Any], cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    path = pretrained_model_name_or_path
    if as_qx_config(kwargs.get("quantization_config")) is None:
        return original(cls, path, *args, **kwargs)
    if path is not None and (Path(path).is_file() or Path(path).suffix == ".gguf"):
        location, kwargs["gguf_file"] = find_checkpoint(path, kwargs.get("gguf_file"))
        path = location.root
    token = _asked_for_qx.set(True)
    try:
        return original(cls, path, *args, **kwargs)
    finally:
        _asked_for_qx.reset(token)


def _get_config_dict(
    original: Callable[..., Any], cls: type, pretrained_model_name_or_path: Any, **kwargs: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """transformers reads a GGUF's config before it asks any quantizer, and gets some architectures wrong."""
    path = pretrained_model_name_or_path
    options = {"gguf_file": kwargs.get("gguf_file"), **_file_options(kwargs)}
    # `pipeline` passes its QxConfig along, also for a tokenizer's folder, which need not hold a model.
    passed = as_qx_config(kwargs.get("quantization_config")) is not None and Path(path).suffix != ".json"
    if not (_asked_for_qx.get() or (passed and find_checkpoint(path, **options)[1] is not None)):
        return original(cls, path, **kwargs)
    config = open_checkpoint(path, **options).config
    return copy.deepcopy(config), {key: value for key, value in kwargs.items() if key not in _CONFIG_OPTIONS}


def _model_from_pretrained(
    original: Callable[..., Any], cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    path = pretrained_model_name_or_path
    _asked_for_qx.set(False)  # the config has been read, and any other that the model reads is not the checkpoint's
    settings = as_qx_config(kwargs.get("quantization_config"))
    if settings is None:
        try:
            return original(cls, path, *args, **kwargs)
        except NotRoutedError:  # config.json names qx
            settings = QxConfig()
    if path is None or kwargs.get("variant"):
        raise ValueError("qx loads a checkpoint by its folder, Hub id or GGUF file, not from a state dict or `variant`")
    return _load(original, cls, path, settings, args, kwargs)


def _load(
    original: Callable[..., Any], cls: Any, path: Any, settings: QxConfig, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    options = _file_options(kwargs)
    adapter_options = dict(kwargs.pop("adapter_kwargs", None) or {})
    adapter = adapter_options.pop("_adapter_model_path", None)  # an auto class has then found the base already
    if adapter is None and not Path(path).is_file():
        adapter, path, adapter_options = maybe_load_adapters(path, options.copy(), **adapter_options)
    checkpoint = open_checkpoint(path, kwargs.get("gguf_file"), **options)
    location, gguf_file = find_checkpoint(path, kwargs.pop("gguf_file", None), **options)
    parallel.refuse_unsupported(kwargs.get("distributed_config"))

    config = kwargs.pop("config", None)
    kwargs.pop("quantization_config", None)
    if not isinstance(config, PreTrainedConfig):
        config, kwargs = _read_config(cls, config, checkpoint, kwargs)
    if checkpoint.generation_config is not None and kwargs.get("generation_config") is None:
        kwargs["generation_config"] = GenerationConfig.from_dict(checkpoint.generation_config)
    wants_report = kwargs.pop("output_loading_info", False)
    # A local GGUF is known by its file, so that an adapter saved from this model finds its base again.
    name = str(Path(location.root, gguf_file) if gguf_file and location.is_local else path)

    load = Load(checkpoint, name, kwargs.get("key_mapping"), any(map(kwargs.get, _PARALLEL_OPTIONS)))
    token = current_load.set(load)
    try:
        kwargs |= {"config": _without_quantization(config, checkpoint), "quantization_config": settings}
        model, report = original(cls, None, *args, state_dict=load.state_dict, output_loading_info=True, **kwargs)
    finally:
        current_load.reset(token)
    if adapter is not None:
        model.load_adapter(adapter, kwargs.get("adapter_name", "default"), adapter_kwargs=options | adapter_options)
    return (model, report) if wants_report else model


def _read_config(
    cls: Any, path: Any, checkpoint: Checkpoint, kwargs: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config with the caller's overrides, and the arguments that remain."""
    values = cls.config_class.get_config_dict(path, **_file_options(kwargs))[0] if path else checkpoint.config
    if values.get("model_type") != cls.config_class.model_type:
        values = values.get(cls.config_class.base_config_key) or values
    kept = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
    config, kwargs = cls.config_class.from_dict(copy.deepcopy(values), return_unused_kwargs=True, **kwargs)
    return config, kwargs | kept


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


def _num_parameters(
    original: Callable[..., int], model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    counted = original(model, only_trainable, exclude_embeddings)
    return counted if only_trainable else counted + uncounted_parameters(model, exclude_embeddings)
