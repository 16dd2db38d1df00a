"""RMS norms and gated MLPs."""

from __future__ import annotations

from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from quant_methods.kernels import cpu, ops
from quant_methods.kernels.cpu import layers
from qx.transformers.experts import activation_name
from qx.transformers.modules import only_multiplies
from qx.transformers.shortcuts.base import Shortcut, Verdicts, agree, is_inference, kernels_for, sampler, tried

EPSILONS = ("variance_epsilon", "eps")
ACTIVATIONS: dict[str, Any] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Block(Shortcut):
    def __init__(self, module: nn.Module, verdicts: Verdicts | None = None) -> None:
        super().__init__(module)
        self.verdicts = {} if verdicts is None else verdicts
        self.found: Any = None
        self.tried_forward: Any = None

    def verdict(self, module: nn.Module) -> Any:
        if not is_compiling():
            self.found, self.tried_forward = tried(self.trial, module, self.verdicts), type(module).forward
        return self.found if self.tried_forward is type(module).forward else None

    @staticmethod
    def trial(module: Any) -> Any:
        raise NotImplementedError


class Norm(Block):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if len(args) == 1 and not kwargs and not is_compiling() and is_inference(args[0]):
            x, weight, found = args[0], module._parameters.get("weight"), self.verdict(module)
            if found is not None and type(weight) is nn.Parameter and weight.dtype is x.dtype:
                out = kernels_for(x).normalize(x, weight, *found)
                if out is not None:
                    return out
        return type(module).forward(module, *args, **kwargs)

    @staticmethod
    def trial(module: Any) -> tuple[float, float] | None:
        """Its epsilon, and what it adds to its weight."""
        epsilon = next(float(vars(module)[name]) for name in EPSILONS if name in vars(module))
        random, width = sampler(), len(module.weight)
        # The mean tells a layer norm, the ramp a norm by groups, and the small row the epsilon.
        sizes = torch.tensor([[1.0], [epsilon**0.5], [100.0]], device="cpu")
        x = ((random(3, width) + 1) * torch.linspace(0.2, 2, width, device="cpu") * sizes).bfloat16()[None]
        weight = random(width).bfloat16()
        wanted = type(module).forward(_twin(module, _parameters={"weight": weight}), x)
        for offset in 0.0, 1.0:
            if agree(layers.normalize(x, weight, epsilon, offset), wanted, 0.01):
                return epsilon, offset
        return None


class Roles(NamedTuple):
    """The names of an MLP's children."""

    gate: str
    up: str
    down: str
    activation: str  # a child's name too, or else one of ACTIVATIONS


class GatedMlp(Block):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if len(args) == 1 and not kwargs and is_inference(args[0]):
            out = self._run(module, args[0])
            if out is not None:
                return out
        return type(module).forward(module, *args, **kwargs)

    def _run(self, module: nn.Module, x: Tensor) -> Tensor | None:
        children: dict[str, Any] = module._modules
        if sum([only_multiplies(child) for child in children.values()]) != 3 or (cpu.HAS_AMX and cpu.suits_amx(x)):
            return None
        roles = self.verdict(module)
        if roles is None:
            return None
        gate, up, down = children[roles.gate], children[roles.up], children[roles.down]
        activation = activation_name(children[roles.activation]) if roles.activation in children else roles.activation
        if activation is None:
            return None
        data = gate._parameters["packed"], up._parameters["packed"], down._parameters["packed"]
        keys = gate.layout.key, up.layout.key, down.layout.key
        return kernels_for(x).feed_forward(x, *data, *keys, activation, down.exact or ops.ALWAYS_EXACT)

    @staticmethod
    def trial(module: Any) -> Roles | None:
        random = sampler()
        matrices = {name: random(8, 8) for name, child in module._modules.items() if isinstance(child, nn.Linear)}
        # Any function will do for a child, which is looked at before each call.
        activations: dict[str, Any] = {name: torch.sin for name in module._modules if name not in matrices}
        stand_ins = activations | {name: partial(functional.linear, weight=matrix) for name, matrix in matrices.items()}
        x = random(1, 4, 8) * torch.tensor([[0.3], [0.3], [1.0], [300.0]], device="cpu")  # the last meets any clamp
        wanted = type(module).forward(_twin(module, _modules=stand_ins), x)
        for gate, up, down in permutations(matrices):
            for name, activation in (activations or ACTIVATIONS).items():
                if agree(stand_ins[down](activation(stand_ins[gate](x)) * stand_ins[up](x)), wanted, 1e-5):
                    return Roles(gate, up, down, name)
        return None


def _twin(module: nn.Module, **replaced: Any) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **replaced)
    return twin


def attach(module: nn.Module, verdicts: Verdicts) -> Block | None:
    """Gives the module a shortcut if it is built like a norm or a gated MLP."""
    children, parameters = module._modules, module._parameters
    shortcut: Block
    if module._buffers or type(module).forward is nn.Module.forward:
        return None
    if not children and parameters.keys() == {"weight"} and any(name in vars(module) for name in EPSILONS):
        shortcut = Norm(module, verdicts)
    elif len(children) <= 4 and not parameters and sum(isinstance(it, nn.Linear) for it in children.values()) == 3:
        shortcut = GatedMlp(module, verdicts)
    else:
        return None
    shortcut.install()
    return shortcut
