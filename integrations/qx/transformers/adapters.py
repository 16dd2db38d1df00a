"""The few places where PEFT needs to know that a model is packed. Ordinary LoRA on a linear layer needs none."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter
from transformers.integrations import peft as transformers_peft

from quant_methods.checkpoint.gguf.adapter import read_gguf_adapter
from quant_methods.checkpoint.location import HUB_OPTIONS
from qx.seams import SeamError, after_import, engine_seams, wrap
from qx.transformers import expert_adapters, overwriting, parallel
from qx.transformers.experts import SplitExperts
from qx.transformers.modules import PackedModule, mark_untied, refuse_if_offloaded, uncounted_parameters


def install() -> None:
    wrap(transformers_peft, "get_model_conversion_mapping", _conversions)
    wrap(transformers_peft.PeftAdapterMixin, "load_adapter", _load_adapter)
    wrap(transformers_peft.PeftAdapterMixin, "load_adapter", partial(_accept_gguf, 0, "peft_model_id"))
    overwriting.install()
    after_import("peft", _wrap_peft)


def _wrap_peft(peft: ModuleType) -> None:
    tuner = peft.tuners.tuners_utils.BaseTuner
    try:
        with engine_seams("peft"):
            conversion = import_module("peft.utils.transformers_weight_conversion")
            wrap(conversion, "get_model_conversion_mapping", _conversions)
            wrap(conversion, "convert_peft_config_for_transformers", _convert_config)
            wrap(conversion, "convert_peft_adapter_state_dict_for_transformers", _convert_tensors)
            wrap(peft.utils.save_and_load, "get_embedding_layer_name", _embedding_to_save)
            wrap(peft.utils.other.ModulesToSaveWrapper, "update", _unpack_trained_copy)
            for module in peft.utils.other, peft.tuners.tuners_utils:
                wrap(module, "_get_module_names_tied_with_embedding", _find_tied)
            wrap(tuner, "_check_merge_allowed", _untie_before_merging)
            wrap(peft.PeftModel, "get_nb_trainable_parameters", _count_parameters)
            wrap(peft.PeftModel, "from_pretrained", partial(_accept_gguf, 1, "model_id"))
            wrap(peft.PeftModel, "load_adapter", partial(_accept_gguf, 0, "model_id"))
    except SeamError as error:  # no reason to break PEFT for other models
        wrap(tuner, "inject_adapter", partial(_refuse, str(error)))


def _refuse(reason: str, original: Callable[..., Any], tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if _is_qx(model):
        raise SeamError(reason)
    return original(tuner, model, *args, **kwargs)


def _accept_gguf(
    position: int, keyword: str, original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any
) -> Any:
    """Hand a llama.cpp LoRA file, which is the argument at `position` or `keyword`, to a loader as a PEFT folder."""
    path = args[position] if len(args) > position else kwargs.get(keyword)
    model: Any = owner if position == 0 else args[0] if args else kwargs.get("model")
    if not (str(path).lower().endswith(".gguf") and _is_qx(model)):
        return original(owner, *args, **kwargs)
    config, tensors = read_gguf_adapter(str(path), model.config.to_dict())
    with TemporaryDirectory() as folder:
        config["base_model_name_or_path"] = model.name_or_path
        Path(folder, "adapter_config.json").write_text(json.dumps(config))
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, f"{folder}/adapter_model.safetensors")
        if keyword in kwargs:
            return original(owner, *args, **kwargs | {keyword: folder})
        return original(owner, *args[:position], folder, *args[position + 1 :], **kwargs)


def _is_qx(model: nn.Module) -> bool:
    return getattr(model, "quantization_method", None) == "qx"


def _has_split_experts(model: nn.Module) -> bool:
    return _is_qx(model) and any(isinstance(module, SplitExperts) for module in model.modules())


def _conversions(original: Callable[..., list[Any]], model: nn.Module, *args: Any, **kwargs: Any) -> list[Any]:
    """With the converters that stack experts, their adapters would be stacked too, and then dropped as unexpected."""
    conversions = original(model, *args, **kwargs)
    if not _has_split_experts(model):
        return conversions
    return [item for item in conversions if not (isinstance(item, WeightConverter) and "*" in item.source_patterns[0])]


def _convert_config(original: Callable[..., None], peft_config: Any, model: nn.Module, conversions: Any) -> None:
    original(peft_config, model, conversions)
    if not _is_qx(model):
        return
    parallel.refuse_if_sharded(model, "adapters")
    if getattr(peft_config, "target_parameters", None):
        expert_adapters.retarget(peft_config, model)
        for name, module in model.named_modules():  # PEFT can wrap only a real parameter; it does so for routers
            targeted = any(f".{name}.weight".endswith(f".{target}") for target in peft_config.target_parameters)
            if targeted and isinstance(module, PackedModule):
                module.unpack()


def _convert_tensors(
    original: Callable[..., Any], model: Any, peft_config: Any, adapter_state_dict: Any, adapter_name: str = "default"
) -> Any:
    if _has_split_experts(model):
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        adapter_state_dict = expert_adapters.unstack(adapter_state_dict, base)
    return original(model, peft_config, adapter_state_dict, adapter_name)


def _load_adapter(
    original: Callable[..., Any], model: Any, peft_model_id: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if _has_split_experts(model):
        from peft import load_peft_weights

        tensors = kwargs.get("adapter_state_dict")
        if tensors is None and peft_model_id is not None:
            given = kwargs | (kwargs.get("adapter_kwargs") or {})
            options = {key: given[key] for key in (*HUB_OPTIONS, "subfolder") if given.get(key)}
            tensors = load_peft_weights(str(peft_model_id), device="cpu", **options)
        kwargs["adapter_state_dict"] = tensors and expert_adapters.unstack(tensors, model)
    return original(model, peft_model_id, *args, **kwargs)


def _embedding_to_save(original: Callable[..., Any], model: nn.Module, layer: nn.Module, *args: Any) -> Any:
    """PEFT saves a targeted embedding in case it was resized. A packed one was not, and only qx could read it."""
    return None if isinstance(getattr(layer, "base_layer", layer), PackedModule) else original(model, layer, *args)


def _unpack_trained_copy(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """`modules_to_save` trains a whole copy of a module, which must then be dense."""
    original(wrapper, *args, **kwargs)
    for module in wrapper.modules_to_save.modules():
        if isinstance(module, PackedModule):
            module.unpack()


def _find_tied(original: Callable[..., list[str]], model: Any) -> list[str]:
    """PEFT looks for tied parameters called `weight`, and would train a packed embedding apart from its head."""
    base: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if not (_is_qx(base) and isinstance(keys := base._tied_weights_keys, dict)):
        return original(model)
    base._tied_weights_keys = keys | {
        target.replace(".weight", ".packed"): source.replace(".weight", ".packed") for target, source in keys.items()
    }
    try:
        return original(model)
    finally:
        base._tied_weights_keys = keys


def _untie_before_merging(original: Callable[..., None], tuner: Any) -> None:
    """A delta for the head would otherwise land in a dense embedding that is tied to it, and the other way round."""
    original(tuner)
    model = tuner.model
    if not _is_qx(model):
        return
    refuse_if_offloaded(model, "merging")
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if head is None or (embedding, head) == layers or head.weight.data_ptr() != embedding.weight.data_ptr():
        return
    if isinstance(head, PackedModule):
        head.tied_to = embedding.tied_to = ()
    else:
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    mark_untied(model)
    model.all_tied_weights_keys = {}


def _count_parameters(original: Callable[..., tuple[int, int]], model: nn.Module) -> tuple[int, int]:
    trainable, total = original(model)
    return trainable, total + uncounted_parameters(model)
