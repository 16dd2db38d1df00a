"""What must stay as it was for a recording to stand for a layer's code."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers import AttentionInterface, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from quant_methods.kernels.cpu.watch import Watch
from qx.transformers.decoding import caches
from qx.transformers.experts import Expert
from qx.transformers.shortcuts.attention import RoutedConfig
from qx.transformers.shortcuts.functions import handles_of
from qx.transformers.stock_code import holds_stock_code, is_stock, is_stock_value, namespaces_of, own_namespace

# A module's tables of hooks, which are looked at whenever torch has registered another.
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
CONTAINERS = (nn.ModuleDict, nn.ParameterDict)
CAPTURING = "transformers.utils.output_capturing"  # its hooks do nothing unless a call asks for inner outputs

logger = logging.getLogger("transformers.qx.replay")


class LayerGuard:
    """A layer's modules, their attributes and their tensors."""

    def __init__(self, layer: nn.Module) -> None:
        self.modules: list[nn.Module] = []
        self.experts: list[Any] = []  # with their own modules
        self._collect(layer)
        held = [each for module in self.modules for each in _held_by(module)]
        self.tensors = [each for each in held if isinstance(each, Tensor)]
        self.has_own_code = any(map(_has_own_code, self.modules))
        self.watch = Watch(held, BOOKKEEPING)
        # Thousands of experts would take milliseconds, so they are looked at only for a prompt or after an assignment.
        self.experts_watch = Watch(self._held_by_experts(), BOOKKEEPING)

    def _collect(self, module: Any) -> None:
        if type(module) is Expert:
            self.experts += module, *module._modules.values()
            return
        self.modules.append(module)
        for child in (*module._modules.values(), *handles_of(module)):
            # PEFT gives every layer several empty containers, which it fills only along with others.
            if child is not None and (type(child) not in CONTAINERS or len(child)):
                self._collect(child)

    def _held_by_experts(self) -> Iterator[Any]:
        for module in self.experts:
            yield vars(module)
            yield module._modules or module._parameters
            if "packed" in module._parameters:
                yield module._parameters["packed"]

    def has_hooks(self) -> bool:
        hooked = [it for it in (*self.modules, *self.experts) if it._forward_hooks or it._forward_pre_hooks]
        hooks = [hook for it in hooked for hook in (*it._forward_hooks.values(), *it._forward_pre_hooks.values())]
        return any(getattr(hook, "__module__", None) != CAPTURING for hook in hooks)


def _held_by(module: nn.Module) -> Iterator[Any]:
    attributes = vars(module)
    yield attributes
    for name, value in attributes.items():
        if name in BOOKKEEPING or (name in ("_parameters", "_buffers", "_modules") and not value):
            continue
        if isinstance(value, dict | list | Tensor):
            yield value
        if isinstance(value, dict):
            yield from (item for item in value.values() if isinstance(item, Tensor))


def _has_own_code(module: nn.Module) -> bool:
    """Offloading and other tools put a `forward`, or another function, among a module's attributes."""
    attributes = vars(module)
    if "_hf_hook" in attributes or module._compiled_call_impl is not None:
        return True
    return not all(is_stock_value(value) for value in attributes.values() if callable(value))


class CodeGuard:
    """The classes and functions that the layers run, and the configs that they read."""

    def __init__(self, owner: nn.Module, layers: Iterable[LayerGuard]) -> None:
        guards = list(layers)
        modules = [module for guard in guards for module in guard.modules]
        classes = {
            *map(type, modules),
            *(type(module) for guard in guards for module in guard.experts),
            *caches.CLASSES,
        }
        registries = [AttentionInterface._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping]
        namespaces = {id(each): each for kind in classes for each in namespaces_of(kind)}
        configs = {id(each): each for module in (owner, *modules) for each in _configs_of(module)}.values()
        settings = [vars(config) for config in configs]
        nested = [value for each in settings for value in each.values() if isinstance(value, dict | list)]
        hooks = [_global_forward_hooks, _global_forward_pre_hooks]
        self.watch = Watch([*namespaces.values(), own_namespace(type(owner)), *registries, *settings, *nested, *hooks])
        patched = [kind.__name__ for kind in classes if not is_stock(kind)]
        if not is_stock_value(type(owner).forward):
            patched.append(type(owner).__name__)
        self.obstacle: str | None = None
        if any(hooks):
            self.obstacle = "every module has a hook"
        elif any(guard.has_own_code for guard in guards):
            self.obstacle = "a module has been given a function of its own"
        elif patched:
            self.obstacle = f"the code of {', '.join(sorted(patched))} is patched, or is not transformers' own"
        elif not all(map(holds_stock_code, registries)):
            self.obstacle = "an attention function is not transformers' own"
        elif any(asks_for_inner_outputs(each) for each in settings):
            self.obstacle = "the config asks for inner outputs"
        if self.obstacle is not None:
            logger.debug("decoding is not replayed: %s", self.obstacle)


def _configs_of(module: nn.Module) -> Iterator[PreTrainedConfig]:
    config = vars(module).get("config")
    if isinstance(config, RoutedConfig):
        yield config.wrapped
    elif isinstance(config, PreTrainedConfig):
        yield config


def asks_for_inner_outputs(options: dict[str, Any]) -> bool:
    names = "output_hidden_states", "output_attentions", "_output_attentions", "output_router_logits"
    return any(map(options.get, names))
