"""qx's CPU kernels in place of the norms, rotary embeddings, attention and gated MLPs of a model that qx loaded.

A module qualifies by what it computes, whatever its architecture. Each shortcut serves only 16-bit inference on a CPU,
and otherwise calls the module's own code, as it does when an adapter, a hook or offloading is in the way.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from quant_methods.kernels import cpu, ops
from quant_methods.kernels.cpu import layers
from quant_methods.kernels.ops import is_direct
from qx.transformers.experts import activation_name
from qx.transformers.modules import only_multiplies

MARK = "_qx_attention"
UNROUTED = nn.Module()  # given any `self` that it knows, a handle's forward would come back to its replacement
HALVES = (torch.bfloat16, torch.float16)
REPLACED: dict[type, Any] = {}  # each class's forward, as it was when it qualified
HELPERS: dict[type, tuple[dict[str, Any], Any]] = {}  # for a rotary function, its globals and their `rotate_half`


class Shortcut:
    """A method that does not keep its module alive. A bound one would, until the cycle collector ran."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.__func__, self.module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcut, (self.__func__, self.module())


def add_shortcuts(model: nn.Module) -> None:
    _wrap_sdpa()
    for module in model.modules():
        if hasattr(module, "is_causal"):
            setattr(module, MARK, True)
        if _has_forward_of(module, LlamaRMSNorm):
            _replace_forward(module, Shortcut(_normalize, module))
        if _has_forward_of(module, LlamaMLP):
            _replace_forward(module, Shortcut(_feed_forward, module))
        # transformers gives each attention module its own handle on the function, for hub kernels to replace.
        for function in vars(module).get("_kernel_funcs", {}).values():
            if _is_rotary(function.__class__):
                names = vars(sys.modules[type(module).__module__])
                HELPERS.setdefault(type(function), (names, names.get("rotate_half")))
                _replace_forward(function, MethodType(_rotate, function))  # it must be a method, and holds no weight


def remove_shortcuts(model: nn.Module) -> None:
    for owner in model.modules():
        vars(owner).pop(MARK, None)
        for module in owner, *vars(owner).get("_kernel_funcs", {}).values():
            if getattr(vars(module).get("forward"), "__func__", None) in (_normalize, _feed_forward, _rotate):
                del module.forward


def _has_forward_of(module: nn.Module, model_class: type[nn.Module]) -> bool:
    """transformers copies these classes from model to model."""
    found, wanted = getattr(type(module).forward, "__code__", None), model_class.forward.__code__
    if wanted.co_filename != inspect.getfile(model_class):  # it has been patched
        return False
    return all(getattr(found, part, None) == getattr(wanted, part) for part in ("co_code", "co_names", "co_consts"))


@cache
def _is_rotary(function_class: Any) -> bool:
    if getattr(function_class, "kernel_layer_name", None) != "rotary_pos_emb":
        return False
    x, cosines, sines = torch.randn(3, 1, 2, 3, 8, generator=torch.Generator(), device="cpu").half()
    try:
        wanted = function_class()(x, x, cosines[:, 0], sines[:, 0])[0]
    except (TypeError, RuntimeError):  # it takes other arguments or shapes
        return False
    found = layers.rotate(x, cosines[:, 0], sines[:, 0])
    return found is not None and found.shape == wanted.shape and torch.allclose(found, wanted, atol=0.01)


def _replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    if "forward" not in vars(module):
        module.forward = forward
        REPLACED[type(module)] = type(module).forward


def _is_patched(module: nn.Module) -> bool:
    return REPLACED.get(type(module)) is not type(module).forward


def _normalize(self: Any, hidden_states: Tensor) -> Tensor:
    direct = not is_grad_enabled() and is_direct(hidden_states) and not _is_patched(self)
    out = layers.normalize(hidden_states, self.weight, self.variance_epsilon) if direct else None
    return type(self).forward(self, hidden_states) if out is None else out


def _rotate(self: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs and not is_grad_enabled() and is_direct(args[0]) and _rotates_as_before(self):
        query, key, cosines, sines = args
        query, key = layers.rotate(query, cosines, sines), layers.rotate(key, cosines, sines)
        if query is not None and key is not None:
            return query, key
    return type(self).forward(UNROUTED, *args, **kwargs)


def _rotates_as_before(function: nn.Module) -> bool:
    if _is_patched(function):
        return False
    names, rotate_half = HELPERS[type(function)]
    return names.get("rotate_half") is rotate_half


def _feed_forward(self: Any, x: Tensor) -> Tensor:
    children = self._modules
    gate, up, down = children.get("gate_proj"), children.get("up_proj"), children.get("down_proj")
    activation = activation_name(children.get("act_fn"))
    plain = only_multiplies(gate) and only_multiplies(up) and only_multiplies(down) and not _is_patched(self)
    if activation is None or not plain or not _is_inference(x) or (cpu.HAS_AMX and cpu.suits_amx(x)):
        return type(self).forward(self, x)
    run = layers.feed_forward if is_direct(x) else torch.ops.qx.feed_forward
    data = gate._parameters["packed"], up._parameters["packed"], down._parameters["packed"]
    return run(x, *data, gate.layout.key, up.layout.key, down.layout.key, activation, down.exact or ops.ALWAYS_EXACT)


@cache
def _wrap_sdpa() -> None:
    stock: Callable[..., Any] = AttentionInterface()["sdpa"]
    if stock is not sdpa_attention_forward:  # the user's own
        return

    def sdpa(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *args: Any, **kwargs: Any
    ) -> Any:
        ours = getattr(module, MARK, False) and not args and _is_inference(query) and not _asks_for_more(kwargs)
        ours = ours and functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
        if not ours or not layers.attention_is_faster(queries := query.shape[2]):
            return stock(module, query, key, value, attention_mask, *args, **kwargs)
        causal, scale = kwargs.get("is_causal"), kwargs.get("scaling")
        causal = attention_mask is None and bool(module.is_causal if causal is None else causal)
        if queries == 1:  # one query is the latest, and sees every key
            causal = False
        run = layers.attention if is_direct(query) else torch.ops.qx.attention
        return run(query, key, value, attention_mask, causal, query.shape[3] ** -0.5 if scale is None else scale), None

    AttentionInterface.register("sdpa", sdpa)


def _is_inference(x: Tensor) -> bool:
    """Whether it is 16-bit inference on a CPU, eager or compiled."""
    plain = type(x) is Tensor or is_compiling()
    return plain and x.is_cpu and x.dtype in HALVES and not (is_grad_enabled() or is_autocast_enabled("cpu"))


def _asks_for_more(options: dict[str, Any]) -> bool:
    """Whether a call sets one of the stock function's other options."""
    biased = options.get("position_bias") is not None or options.get("softcap") is not None
    return biased or bool(options.get("dropout") or options.get("output_attentions"))
