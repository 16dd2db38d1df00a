"""A mixture's experts as one module each, in place of transformers' stacked 3-D parameters.

Experts may so differ in bit width, and PEFT can put an adapter on each.
"""

from __future__ import annotations

from functools import cache
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.activations import ACT2CLS
from transformers.integrations import moe

from quant_methods.errors import CheckpointError
from quant_methods.kernels import ops
from quant_methods.weights.packed import PackedWeight
from qx.transformers.modules import only_multiplies

ACTIVATIONS: dict[object, str] = {
    nn.SiLU: "silu",
    ACT2CLS["silu"]: "silu",
    ACT2CLS["gelu"]: "gelu",
    ACT2CLS["gelu_new"]: "gelu_tanh",
    ACT2CLS["gelu_pytorch_tanh"]: "gelu_tanh",
}


class Expert(nn.Module):
    """Its last child is the down projection. The outputs of those before it, side by side, are what the gate takes."""


class SplitExperts(nn.Module):
    """Its children "0", "1"... are the experts."""

    stacked_class: ClassVar[type[nn.Module]]

    count: int
    activation: str | None  # as `ops.experts` names it; None if that cannot compute this model's gate
    has_gate: bool
    has_bias: bool  # the biases stay stacked, as parameters of this module
    is_transposed: bool
    act_fn: Any
    _apply_gate: Any
    _modules: dict[str, Any]
    _parameters: dict[str, Any]

    def forward(self, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling() and torch.is_grad_enabled():
            return self._run_modules(x, top_k_index, top_k_weights)
        if _shapes_are_fixed(x):
            used, ids = list(range(self.count)), top_k_index
        else:
            chosen, ids = top_k_index.unique(return_inverse=True)
            used = chosen.tolist()
        if self.activation and used and used[0] >= 0 and used[-1] < self.count:
            layers = [layer for index in used for layer in self._modules[str(index)]._modules.values()]
            if all(only_multiplies(layer) for layer in layers):
                weights = [PackedWeight(layer.layout, layer._parameters["packed"]) for layer in layers]
                gate_up = [weight for position, weight in enumerate(weights) if position % 3 != 2]
                return ops.experts(x, ids, top_k_weights, gate_up, weights[2::3], self.activation, layers[0].exact)
        return self._run_modules(x, top_k_index, top_k_weights)

    def _run_modules(self, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(x)
        if _shapes_are_fixed(x):  # every expert then sees every token
            for index in range(self.count):
                routed = ids == index
                output = self._run_expert(index, x) * (shares * routed).sum(-1, keepdim=True)
                total = total + torch.where(routed.any(-1, keepdim=True), output, 0).to(x.dtype)
            return total
        # An expert without tokens still runs in training, as DDP waits for a gradient from each adapter.
        for index in range(self.count) if self.training else ids.unique().tolist():
            if 0 <= index < self.count:
                tokens, slots = torch.where(ids == index)
                output = self._run_expert(index, x[tokens]) * shares[tokens, slots, None]
                total.index_add_(0, tokens, output.to(x.dtype))
        return total

    def _run_expert(self, index: int, x: torch.Tensor) -> torch.Tensor:
        *firsts, down = self._modules[str(index)].children()
        hidden = torch.cat([layer(x) for layer in firsts], -1)
        if self.has_bias:
            hidden = hidden + getattr(self, f"{stacked_names(self)[0]}_bias")[index]
        output = down(self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden))
        return output + self._parameters["down_proj_bias"][index] if self.has_bias else output

    def restack(self) -> None:
        """Become the model's own module again. The experts must be dense."""
        experts = [[layer.weight for layer in self._modules.pop(str(index)).children()] for index in range(self.count)]
        stacks = [torch.cat(weights[:-1]) for weights in experts], [weights[-1] for weights in experts]
        for name, matrices in zip(stacked_names(self), stacks, strict=True):
            stack = torch.stack([matrix.T if self.is_transposed else matrix for matrix in matrices])
            self.register_parameter(name, nn.Parameter(stack.detach()))
        del self.count, self.activation
        self.__class__ = self.stacked_class  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_split, (self.stacked_class,), self.__getstate__()


def _shapes_are_fixed(x: torch.Tensor) -> bool:
    """A graph that is being recorded cannot depend on the routing."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


@cache
def _split_class(stacked_class: type[nn.Module]) -> type[SplitExperts]:
    return type(f"Split{stacked_class.__name__}", (SplitExperts, stacked_class), {"stacked_class": stacked_class})


def _new_split(stacked_class: Any) -> SplitExperts:
    return object.__new__(_split_class(stacked_class))


def refuse_if_adapted(model: nn.Module) -> None:
    """Stacking the experts again would drop their adapters."""
    for name, module in model.named_modules():
        if isinstance(module, Expert) and not all(isinstance(layer, nn.Linear) for layer in module.children()):
            raise ValueError(f"{name} has an adapter: call merge_and_unload() or unload() before dequantize()")


def is_stacked(module: nn.Module) -> bool:
    """Whether it follows transformers' common interface for experts."""
    return hasattr(module, "is_concatenated") and module._parameters.get("down_proj") is not None


def stacked_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def split(module: Any, projections: tuple[str, str, str]) -> None:
    """Give stacked experts on the meta device a dense module each, under these names for gate, up and down."""
    if getattr(module, "has_post_expert_norm", False):
        raise CheckpointError(f"qx cannot yet run {type(module).__name__} packed: a norm follows each expert")
    count, *shape = module.down_proj.shape
    hidden, width = shape[::-1] if module.is_transposed else shape
    features = dict(zip(projections, [(hidden, width), (hidden, width), (width, hidden)], strict=True))
    if not module.has_gate:
        del features[projections[0]]
    elif not module.is_concatenated:  # gate and up rows alternate, and so stay together
        features = {"gate_up_proj": (hidden, 2 * width), projections[2]: (width, hidden)}
    for index in range(count):
        expert = Expert()
        for name, (inputs, outputs) in features.items():
            expert.add_module(name, nn.Linear(inputs, outputs, False, "meta", module.down_proj.dtype))
        module.add_module(str(index), expert)
    for name in stacked_names(module):
        delattr(module, name)
    is_usual = module.has_gate and module.is_concatenated and not module.has_bias
    plain_gate = is_usual and type(module)._apply_gate is moe._default_apply_gate
    module.count, module.activation = count, ACTIVATIONS.get(type(module.act_fn)) if plain_gate else None
    module.__class__ = _split_class(module.__class__)
    module._is_hf_initialized = True  # the model's initializer would look for the stacked parameters
