"""Tensors of an adapter that transformers' `load_adapter` would pass over.

They are the whole weight of a packed module, such as an embedding with added tokens, and DoRA's magnitudes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers import modeling_utils

from quant_methods.errors import CheckpointError
from qx.seams import wrap
from qx.transformers.modules import PackedModule


def install() -> None:
    wrap(modeling_utils, "convert_and_load_state_dict_in_model", _load_tensors)


def _load_tensors(original: Callable[..., Any], model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(model, "quantization_method", None) == "qx" and getattr(model, "_hf_peft_config_loaded", False):
        _unpack_replaced(model, state_dict)
        state_dict = {_parameter_name(key): tensor for key, tensor in state_dict.items()}
    return original(model, state_dict, *args, **kwargs)


def _parameter_name(key: str) -> str:
    """PEFT saves a magnitude under its module's name."""
    return f"{key}.weight" if key.endswith(".lora_magnitude_vector") else key


def _unpack_replaced(model: Any, tensors: dict[str, Any]) -> None:
    modules = {f"{name}.weight": module for name, module in model.named_modules(remove_duplicate=False)}
    for key, tensor in tensors.items():
        module: Any = modules.get(key.removeprefix("base_model.model."))
        if not isinstance(module, PackedModule):
            continue
        shape = tensor.get_shape() if hasattr(tensor, "get_shape") else list(tensor.shape)
        if shape != list(module.weight.shape):
            raise CheckpointError(
                f"the adapter's {key} is {shape}, and the model's {list(module.weight.shape)}. If it adds tokens, "
                "call resize_token_embeddings before loading it, or merge it with `qx dequantize --adapter`"
            )
        module.unpack()
        module.weight.data.copy_(tensor[...])  # the loader would leave a tied head with the old values
