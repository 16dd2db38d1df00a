"""Hooks that keep SGLang from applying an adapter wrongly or in part. Each wraps the method that it is handed."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_manager import LoRAManager

from qx.serving.support import refuse_expert_adapters, refuse_features


def scale_as_peft_does(initialize: Callable[..., None], adapter: LoRAAdapter, *args: Any, **kwargs: Any) -> None:
    """SGLang has one scale for an adapter, alpha / r, whatever its config says."""
    initialize(adapter, *args, **kwargs)
    config = adapter.config.hf_config
    keys = ("rank_pattern", "alpha_pattern")
    refuse_features("SGLang", {f"an adapter's {key} ({adapter.config.path})": config.get(key) for key in keys})
    if config.get("use_rslora"):
        adapter.scaling = adapter.config.lora_alpha / math.sqrt(adapter.config.r)


def refuse_expert_weights(process: Callable[..., None], adapter: LoRAAdapter, name: str, *args: Any) -> None:
    """SGLang applies an expert's adapter inside its own MoE kernels only."""
    refuse_expert_adapters(f"the adapter {adapter.config.path}", [name])
    process(adapter, name, *args)


def wrap_layers(wrap: Callable[[LoRAManager], None], manager: LoRAManager) -> None:
    model = manager.base_model
    modules = dict(model.named_modules(remove_duplicate=False))
    packed = {name.rpartition(".")[2] for name, module in modules.items() if hasattr(module, "qweight")}
    config = model.config
    refuse_features(
        "SGLang",
        {
            **{f"adapters on a packed {n}": n in packed & manager.target_modules for n in ("embed_tokens", "lm_head")},
            "adapters at a tensor-parallel size that pads the attention heads": (
                getattr(config, "original_num_attention_heads", config.num_attention_heads)
                != config.num_attention_heads
            ),
        },
    )
    wanted = getattr(model, "should_apply_lora", lambda name: True)
    model.should_apply_lora = lambda name: not isinstance(modules.get(name), FusedMoE) and wanted(name)
    if not torch.accelerator.is_available():
        _ignore_pinning()
    wrap(manager)


@cache
def _ignore_pinning() -> None:
    """SGLang's LoRA code asks for pinned memory, which torch refuses when there is no accelerator."""

    def unpinned(create: Callable[..., torch.Tensor], *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return create(*args, **kwargs)

    torch.Tensor.pin_memory = lambda tensor: tensor  # type: ignore[method-assign, assignment, misc]
    torch.tensor, torch.zeros = partial(unpinned, torch.tensor), partial(unpinned, torch.zeros)
