"""Loading other weights into a running model. Graphs hold the tensors' addresses, so bytes are copied in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from quant_methods.errors import CheckpointError
from quant_methods.weights.packed import PackedWeight


class BuiltLayer:
    """A layer as it runs, set aside while it is traced and built once more."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._tensors = layer, _held_tensors(layer)
        self._state = {key: value.copy() if type(value) is dict else value for key, value in vars(layer).items()}
        placeholders: Any = layer.qx_placeholders
        for name, placeholder in placeholders.items():
            layer.register_parameter(name, placeholder)

    def take_new_values(self) -> None:
        """From the layer as it has just been built again."""
        new = _held_tensors(self._layer)
        if [tensor.shape for tensor in new] != [tensor.shape for tensor in self._tensors]:
            raise CheckpointError("the new weights are cut otherwise than those in use: restart the server")
        for own, values in zip(self._tensors, new, strict=True):
            own.data.copy_(values)
        self.restore()

    def restore(self) -> None:
        vars(self._layer).clear()
        vars(self._layer).update(self._state)


def _held_tensors(layer: nn.Module) -> list[torch.Tensor]:
    named = dict([*layer.named_parameters(), *layer.named_buffers()])
    experts: list[PackedWeight] = [*getattr(layer, "qx_gate_up", ()), *getattr(layer, "qx_down", ())]
    return [*(named[name] for name in sorted(named)), *(expert.data for expert in experts)]
