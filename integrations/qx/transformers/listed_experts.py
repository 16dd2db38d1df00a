"""The weights of all of a layer's experts, kept between calls."""

from __future__ import annotations

from itertools import chain, repeat
from operator import attrgetter, contains, is_, itemgetter
from typing import Any

from torch import nn

from quant_methods.weights.packed import PackedWeight
from qx.transformers.modules import only_multiplies

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class ListedExperts:
    """`layers` are each expert's gate, up and down, and all of them only multiply."""

    def __init__(self, owner: nn.Module, layers: list[Any]) -> None:
        weights = [PackedWeight(layer.layout, layer._parameters["packed"]) for layer in layers]
        self.gate_up = [weight for position, weight in enumerate(weights) if position % 3 != 2]
        self.down, self.layers = weights[2::3], layers
        self._hooks = [getattr(layer, name) for layer in layers for name in HOOKS]
        self._state = self._read_state(owner)

    def is_current(self, owner: nn.Module) -> bool:
        """What `only_multiplies` asks of each layer, but without a call of Python for each of hundreds."""
        state = self._read_state(owner)
        if len(state) != len(self._state) or not all(map(is_, state, self._state)):
            return False
        is_offloaded = any(map(contains, map(vars, self.layers), repeat("forward")))
        return only_multiplies(self.layers[0]) and not is_offloaded and not any(self._hooks)

    def _read_state(self, owner: nn.Module) -> list[object]:
        children = map(attrgetter("_modules"), owner._modules.values())
        parameters = map(itemgetter("packed", "bias"), map(attrgetter("_parameters"), self.layers))
        return [
            *chain.from_iterable(map(dict.values, children)),
            *map(type, self.layers),
            *map(attrgetter("layout"), self.layers),
            *chain.from_iterable(parameters),
        ]
