"""qx's CPU kernel behind transformers' `sdpa` attention, for the models that qx loaded and no others."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from quant_methods.kernels import ops

MARK = "_qx_attention"


def speed_up_attention(model: nn.Module) -> None:
    if ops.backend_name("cpu") == "reference":
        return
    _wrap_sdpa()
    for module in model.modules():
        if hasattr(module, "is_causal"):
            setattr(module, MARK, True)


@cache
def _wrap_sdpa() -> None:
    from quant_methods.kernels.cpu.attention import accepts, attention, traced_attention

    stock: Callable[..., Any] = AttentionInterface()["sdpa"]

    def sdpa(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *args: Any, **kwargs: Any
    ) -> Any:
        ours = getattr(module, MARK, False) and not (
            args or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        )
        if not ours or _asks_for_more(kwargs) or not accepts(query, key, value, attention_mask):
            return stock(module, query, key, value, attention_mask, *args, **kwargs)
        causal, scale = kwargs.get("is_causal"), kwargs.get("scaling")
        causal = attention_mask is None and bool(module.is_causal if causal is None else causal)
        if query.shape[2] == 1:  # one query is the latest, and sees every key
            causal = False
        run = traced_attention if torch.compiler.is_compiling() or type(query) is not Tensor else attention
        scale = query.shape[3] ** -0.5 if scale is None else scale
        return run(query, key, value, attention_mask, causal, scale), None

    AttentionInterface.register("sdpa", sdpa)


def _asks_for_more(options: dict[str, Any]) -> bool:
    """Whether a call sets one of the stock function's other options."""
    biased = options.get("position_bias") is not None or options.get("softcap") is not None
    return biased or bool(options.get("dropout") or options.get("output_attentions"))
