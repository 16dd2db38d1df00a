"""Attention, through a function that is registered under a name of qx's own.

Only a model's attention modules are told that name. Its config keeps saying "sdpa" or "eager", which transformers
compares with when it builds masks.
"""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from quant_methods.kernels.cpu import layers
from quant_methods.kernels.cpu.replay.tracing import current_trace
from qx.transformers.shortcuts.base import agree, is_inference, kernels_for, sampler


class RoutedConfig:
    """A config as an attention module sees it: the same, but for the name of the attention function."""

    def __init__(self, config: Any, routes_eager: bool) -> None:
        vars(self).update(wrapped=config, routes_eager=routes_eager)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.wrapped, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return RoutedConfig, (self.wrapped, self.routes_eager)

    def __deepcopy__(self, memo: dict[int, Any]) -> RoutedConfig:
        return RoutedConfig(copy.deepcopy(self.wrapped, memo), self.routes_eager)

    @property
    def _attn_implementation(self) -> str:
        name = self.wrapped._attn_implementation
        if name == "sdpa":
            return "qx_sdpa"
        # Outside a recording, the caller may want the weights that only eager attention gives.
        if name == "eager" and self.routes_eager and not is_compiling() and current_trace() is not None:
            return "qx_eager"
        return name


def attach(module: Any) -> None:
    config = vars(module).get("config")
    is_attention = "is_causal" in vars(module) and not isinstance(module, PreTrainedModel)
    if not is_attention or not isinstance(config, PreTrainedConfig):
        return
    constants = _constants_of(module.__class__)
    if "'sdpa'" not in constants:  # it would compare the name
        has_eager = _own_eager(module) is not None and "'eager'" not in constants
        vars(module)["config"] = RoutedConfig(config, has_eager)


def detach(module: nn.Module) -> None:
    if isinstance(vars(module).get("config"), RoutedConfig):
        vars(module)["config"] = vars(module)["config"].wrapped


@cache
def _constants_of(kind: Any) -> str:
    methods = [
        inspect.unwrap(value) for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value)
    ]
    return repr([method.__code__.co_consts for method in methods])


def _own_eager(module: nn.Module) -> Any:
    return getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None)


def _sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *args: Any, **kwargs: Any
) -> Any:
    stock: Callable[..., Any] = ALL_ATTENTION_FUNCTIONS["sdpa"]
    is_patched = stock is not sdpa_attention_forward
    is_patched = is_patched or functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention
    queries = query.shape[2]
    fits = not args and is_inference(query) and not _asks_for_more(kwargs) and layers.attention_is_faster(queries)
    if is_patched or not fits:
        return stock(module, query, key, value, attention_mask, *args, **kwargs)
    causal, scale = kwargs.get("is_causal"), kwargs.get("scaling")
    causal = attention_mask is None and bool(module.is_causal if causal is None else causal)
    if queries == 1:  # one query is the latest, and sees every key
        causal = False
    scale = query.shape[3] ** -0.5 if scale is None else scale
    return kernels_for(query).attention(query, key, value, attention_mask, causal, scale), None


def _asks_for_more(options: dict[str, Any]) -> bool:
    """Whether a call sets one of the stock function's other options."""
    biased = options.get("position_bias") is not None or options.get("softcap") is not None
    return biased or bool(options.get("dropout") or options.get("output_attentions"))


def _eager(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *args: Any, **kwargs: Any
) -> Any:
    """Models with sinks or a soft cap have no `sdpa`, and each has an eager function of its own."""
    trace, own = current_trace(), _own_eager(module)
    assert trace is not None
    sinks, scale = kwargs.get("s_aux"), kwargs.get("scaling")
    with trace.paused():
        settings = query.shape[3] ** -0.5 if scale is None else scale, kwargs.get("softcap") or 0.0
        fits = not args and is_inference(query) and _passes_trial(module, query, key, settings, kwargs)
    out = None
    if fits:
        sinks = None if sinks is None else sinks.float()
        out = torch.ops.qx.damped_attention(query, key, value, attention_mask, *settings, sinks)
    return own(module, query, key, value, attention_mask, *args, **kwargs) if out is None else (out, None)


def _passes_trial(
    module: Any, query: Tensor, key: Tensor, settings: tuple[float, float], options: dict[str, Any]
) -> bool:
    random, (scale, soft_cap), sinks = sampler(), settings, options.get("s_aux")
    width, positions = query.shape[3], 12
    # Small scores leave a sink its share, and large ones reach a cap.
    sizes = torch.tensor([0.3, 30.0], device="cpu").view(2, 1, 1, 1) / (scale * width**0.5)
    query = (random(2, query.shape[1], 1, width) * sizes).to(query.dtype)
    key, value = random(2, 2, key.shape[1], positions, width).to(query.dtype)
    mask = random(2, 1, 1, positions).to(query.dtype)
    found = layers.damped_attention(query, key, value, mask, scale, soft_cap, None if sinks is None else sinks.float())
    try:
        wanted = _own_eager(module)(module, query.float(), key.float(), value.float(), mask.float(), **options)[0]
    except RuntimeError:  # one of its options has the length of the cache
        return False
    return agree(found, wanted.to(query.dtype), 0.01)


AttentionInterface.register("qx_sdpa", _sdpa)
AttentionInterface.register("qx_eager", _eager)
