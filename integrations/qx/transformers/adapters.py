"""The few places where PEFT needs to know that a model is packed. Ordinary LoRA on a linear layer needs none.

patches.py says what each function wraps, and why.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter

from qx.seams import SeamError
from qx.transformers import expert_adapters, parallel
from qx.transformers.experts import SplitExperts
from qx.transformers.modules import PackedModule, mark_untied, refuse_if_offloaded, uncounted_parameters


def refuse(reason: str, original: Callable[..., Any], tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if is_qx(model):
        raise SeamError(reason)
    return original(tuner, model, *args, **kwargs)


def is_qx(model: nn.Module) -> bool:
    return getattr(model, "quantization_method", None) == "qx"


def has_split_experts(model: nn.Module) -> bool:
    return is_qx(model) and any(isinstance(module, SplitExperts) for module in model.modules())


def conversion_mapping(original: Callable[..., list[Any]], model: nn.Module, *args: Any, **kwargs: Any) -> list[Any]:
    conversions = original(model, *args, **kwargs)
    if not has_split_experts(model):
        return conversions
    return [item for item in conversions if not (isinstance(item, WeightConverter) and "*" in item.source_patterns[0])]


def convert_config(original: Callable[..., None], peft_config: Any, model: nn.Module, conversions: Any) -> None:
    original(peft_config, model, conversions)
    if not is_qx(model):
        return
    parallel.refuse_if_sharded(model, "adapters")
    if getattr(peft_config, "target_parameters", None):
        expert_adapters.retarget(peft_config, model)
        for name, module in model.named_modules():  # PEFT can wrap only a real parameter; it does so for routers
            targeted = any(f".{name}.weight".endswith(f".{target}") for target in peft_config.target_parameters)
            if targeted and isinstance(module, PackedModule):
                module.unpack()


def convert_tensors(
    original: Callable[..., Any], model: Any, peft_config: Any, adapter_state_dict: Any, adapter_name: str = "default"
) -> Any:
    if has_split_experts(model):
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        adapter_state_dict = expert_adapters.unstack(adapter_state_dict, base)
    return original(model, peft_config, adapter_state_dict, adapter_name)


def tensors_to_save(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    base = base_model(model)
    if is_qx(base) and len(args) < 4 and kwargs.get("save_embedding_layers", "auto") == "auto" and _is_resized(base):
        kwargs["save_embedding_layers"] = True
    return original(model, *args, **kwargs)


def base_model(model: nn.Module) -> Any:
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def _is_resized(model: Any) -> bool:
    """Whether the embedding or the head has another number of tokens than its checkpoint."""
    try:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:  # it takes no tokens
        return False
    origins = model.hf_quantizer.origins
    for name, module in model.named_modules():
        pieces = module in ends and (origins.packed.get(name) or origins.dense.get(f"{name}.weight"))
        stored = sum(piece.stop - piece.start for piece in pieces or ())
        if stored and stored != module.weight.shape[0]:
            return True
    return False


def embedding_to_save(original: Callable[..., Any], model: nn.Module, layer: nn.Module, *args: Any) -> Any:
    return None if isinstance(getattr(layer, "base_layer", layer), PackedModule) else original(model, layer, *args)


def unpack_trained_copy(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    for module in wrapper.modules_to_save.modules():
        if isinstance(module, PackedModule):
            module.unpack()


def find_tied(original: Callable[..., list[str]], model: Any) -> list[str]:
    base = base_model(model)
    keys = base._tied_weights_keys if is_qx(base) else None
    if not isinstance(keys, dict):
        return original(model)
    base._tied_weights_keys = keys | {
        target.replace(".weight", ".packed"): source.replace(".weight", ".packed") for target, source in keys.items()
    }
    try:
        return original(model)
    finally:
        base._tied_weights_keys = keys


def untie_before_merging(original: Callable[..., None], tuner: Any) -> None:
    original(tuner)
    model = tuner.model
    if not is_qx(model):
        return
    refuse_if_offloaded(model, "merging")
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if head is None or (embedding, head) == layers or head.weight.data_ptr() != embedding.weight.data_ptr():
        return
    if isinstance(head, PackedModule):
        head.tied_to = embedding.tied_to = ()
        head.packed = nn.Parameter(head.packed.data, requires_grad=False)  # the same bytes, and no longer one weight
    else:
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    mark_untied(model)
    model.all_tied_weights_keys = {}


def count_parameters(original: Callable[..., tuple[int, int]], model: nn.Module) -> tuple[int, int]:
    trainable, total = original(model)
    return trainable, total + uncounted_parameters(model)
