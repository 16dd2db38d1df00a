"""Loading an adapter onto a packed model, through transformers' `load_adapter` or through PEFT.

patches.py says what each public function wraps, and why.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_file

from quant_methods.checkpoint.documents import read_json, write_json
from quant_methods.checkpoint.gguf.adapter import read_gguf_adapter
from quant_methods.checkpoint.handover import ADAPTER_CONFIG, fetch_adapter
from quant_methods.errors import CheckpointError
from qx.transformers import expert_adapters
from qx.transformers.adapters import base_model, has_split_experts, is_qx
from qx.transformers.modules import PackedModule
from qx.transformers.sources import FILE_OPTIONS, file_options

PEFT_PREFIX = "base_model.model."
_NAMING_SETTINGS = ("modules_to_save", "target_parameters", "rank_pattern", "alpha_pattern", "trainable_token_indices")
_TEXT_ROOT = re.compile(r"^(\^?)model(?=\\?\.)")  # of a name, or of a pattern for names


def model_load_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    load = partial(_refuse_unplaced, partial(_unstack_experts, original))
    return _open_adapter(0, "peft_model_id", load, model, *args, **kwargs)


def peft_load_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    return _open_adapter(0, "model_id", partial(_refuse_unplaced, original), model, *args, **kwargs)


def peft_from_pretrained(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    return _open_adapter(1, "model_id", original, cls, *args, **kwargs)


def _open_adapter(
    position: int, keyword: str, original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any
) -> Any:
    """Hand a loader its adapter, which is the argument at `position` or `keyword`, as a checked local PEFT folder."""
    path = args[position] if len(args) > position else kwargs.get(keyword)
    model: Any = owner if position == 0 else args[0] if args else kwargs.get("model")
    # With a config or tensors from the caller, the folder need not be a whole adapter.
    is_partial = any(kwargs.get(key) is not None for key in ("config", "peft_config", "adapter_state_dict"))
    is_partial = is_partial or any(hasattr(argument, "peft_type") for argument in args[position + 1 :])
    if path is None or not is_qx(model) or (is_partial and not str(path).lower().endswith(".gguf")):
        return original(owner, *args, **kwargs)
    inner = kwargs.get("adapter_kwargs") or {}
    local = fetch_adapter(path, **file_options(kwargs) | file_options(inner))
    kwargs = {key: value for key, value in kwargs.items() if key not in FILE_OPTIONS}
    if inner:
        kwargs["adapter_kwargs"] = {key: value for key, value in inner.items() if key not in FILE_OPTIONS}
    with _as_peft_folder(local, model) as folder:
        if keyword in kwargs:
            return original(owner, *args, **kwargs | {keyword: folder})
        return original(owner, *args[:position], folder, *args[position + 1 :], **kwargs)


@contextmanager
def _as_peft_folder(path: Path, model: Any) -> Iterator[str]:
    """`path` is such a folder already, or a llama.cpp LoRA file."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if path.is_dir():
        with TemporaryDirectory() as folder:
            yield folder if _write_for_image_model(path, base, Path(folder)) else str(path)
        return
    config, tensors = read_gguf_adapter(path, base.config.to_dict(), dict(base.named_modules()))
    with TemporaryDirectory() as folder:
        write_json(Path(folder, ADAPTER_CONFIG), config | {"base_model_name_or_path": model.name_or_path})
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, f"{folder}/adapter_model.safetensors")
        yield folder


def _refuse_unplaced(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The loaders only warn of tensors that match no module, and the model then runs without them."""
    if not is_qx(model) or kwargs.get("strict_adapter_check") == "ignore":
        return original(model, *args, **kwargs)
    earlier = set(getattr(model, "peft_config", ()))
    report = original(model, *args, **kwargs)
    modules = {name.removeprefix(PEFT_PREFIX) for name, _ in model.named_modules(remove_duplicate=False)}
    keys = [key.removeprefix(PEFT_PREFIX) for key in getattr(report, "unexpected_keys", ())]
    unplaced = [key for key in keys if key.rpartition(".")[0] not in modules]
    if not unplaced:
        return report
    for name in set(model.peft_config) - earlier:
        model.delete_adapter(name)
    raise CheckpointError(f"the adapter has {min(unplaced)}, for which {type(base_model(model)).__name__} has no place")


def _unstack_experts(
    original: Callable[..., Any], model: Any, peft_model_id: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if has_split_experts(model):
        from peft import load_peft_weights

        tensors = kwargs.get("adapter_state_dict")
        if tensors is None and peft_model_id is not None:
            given = kwargs | (kwargs.get("adapter_kwargs") or {})
            tensors = load_peft_weights(str(peft_model_id), device="cpu", **file_options(given))
        kwargs["adapter_state_dict"] = tensors and expert_adapters.unstack(tensors, model)
    return original(model, peft_model_id, *args, **kwargs)


def load_tensors(original: Callable[..., Any], model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    if is_qx(model) and getattr(model, "_hf_peft_config_loaded", False):
        _unpack_replaced(model, state_dict)
        state_dict = {_parameter_name(key): tensor for key, tensor in state_dict.items()}
    return original(model, state_dict, *args, **kwargs)


def _parameter_name(key: str) -> str:
    """PEFT saves a magnitude under its module's name."""
    return f"{key}.weight" if key.endswith(".lora_magnitude_vector") else key


def _unpack_replaced(model: Any, tensors: dict[str, Any]) -> None:
    modules = {f"{name}.weight": module for name, module in model.named_modules(remove_duplicate=False)}
    for key, tensor in tensors.items():
        module: Any = modules.get(key.removeprefix(PEFT_PREFIX))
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


def _write_for_image_model(folder: Path, model: Any, out: Path) -> bool:
    """If the adapter was trained on an image model's language model alone, write it in `out` with the whole's names."""
    if getattr(model.config, "vision_config", None) is None:
        return False
    from peft import PeftConfig, load_peft_weights
    from peft.tuners.tuners_utils import check_target_module_exists

    decoder = model.get_decoder()
    root = next(name for name, module in model.named_modules() if module is decoder)
    if root in ("", "model"):
        return False
    tensors = load_peft_weights(str(folder), device="cpu")
    starts = tuple(f"model.{child}." for child, _ in decoder.named_children())
    if not any(key.removeprefix(PEFT_PREFIX).startswith(starts) for key in tensors):
        return False

    def renamed(name: str) -> str:
        return _TEXT_ROOT.sub(rf"\g<1>{root}", name)

    config, settings = read_json(folder / ADAPTER_CONFIG), PeftConfig.from_pretrained(str(folder))
    if config.get("target_modules"):  # a bare name such as q_proj would match the tower's layers too
        names = ["lm_head", *(name for name, _ in decoder.named_modules(prefix="model"))]
        config["target_modules"] = [renamed(name) for name in names if check_target_module_exists(settings, name)]
        config |= {key: None for key in ("exclude_modules", "layers_to_transform", "layers_pattern") if key in config}
    for key in _NAMING_SETTINGS:
        if isinstance(config.get(key), dict):
            config[key] = {renamed(name): value for name, value in config[key].items()}
        elif isinstance(config.get(key), list) and key != "trainable_token_indices":
            config[key] = [renamed(name) for name in config[key]]
    write_json(out / ADAPTER_CONFIG, config)
    tensors = {PEFT_PREFIX + renamed(key.removeprefix(PEFT_PREFIX)): tensor for key, tensor in tensors.items()}
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, out / "adapter_model.safetensors")
    return True
