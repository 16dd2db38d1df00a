"""Gives an adapter that was trained on a language model alone the names that it needs in the image model."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from quant_methods.checkpoint.documents import read_json, write_json
from quant_methods.checkpoint.handover import ADAPTER_CONFIG

PEFT_PREFIX = "base_model.model."
_NAMING_SETTINGS = ("modules_to_save", "target_parameters", "rank_pattern", "alpha_pattern", "trainable_token_indices")
_TEXT_ROOT = re.compile(r"^(\^?)model(?=\\?\.)")  # of a name, or of a pattern for names


def write_for_image_model(folder: Path, model: Any, out: Path) -> bool:
    """Write the PEFT folder again in `out`, if it is such an adapter and `model` takes images."""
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
