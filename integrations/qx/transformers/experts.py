"""A mixture's experts as one module each, in place of transformers' stacked 3-D parameters.

Experts may so differ in bit width, and PEFT can put an adapter on each.
"""

from __future__ import annotations

from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers.activations import ACT2CLS
from transformers.integrations import moe

from quant_methods.kernels import ops
from quant_methods.weights.packed import PackedWeight
from qx.transformers.listed_experts import ListedExperts
from qx.transformers.modules import Assignments, bare_linear, is_intercepted, only_multiplies

ACTIVATIONS: dict[object, str] = {
    nn.SiLU: "silu",
    ACT2CLS["silu"]: "silu",
    ACT2CLS["gelu"]: "gelu",
    ACT2CLS["gelu_new"]: "gelu_tanh",
    ACT2CLS["gelu_pytorch_tanh"]: "gelu_tanh",
}
_FORWARDS = {kind: getattr(kind, "forward") for kind in ACTIVATIONS}  # noqa: B009


def activation_name(function: Any) -> str | None:
    """What the kernels call it. None if they lack it, or if a hook or a patch has a say in its result."""
    kind = type(function)
    if kind not in ACTIVATIONS or kind.forward is not _FORWARDS[kind] or is_intercepted(function):
        return None
    return None if _global_forward_hooks or _global_forward_pre_hooks else ACTIVATIONS[kind]


class Stack(NamedTuple):
    """A parameter of the model that holds all experts, and the layers of each expert that take its place."""

    name: str
    leaves: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool  # an expert's matrix is [in, out]


class Expert(nn.Module):
    """Its last child is the down projection. The outputs of those before it are what the gate takes."""

    def __setattr__(self, name: str, value: Any) -> None:
        Assignments.count += 1
        super().__setattr__(name, value)


class SplitExperts(nn.Module):
    """Its children "0", "1"... are the experts. The flags are those of transformers' common interface."""

    stacked_class: ClassVar[type[nn.Module]]

    count: int
    stacks: tuple[Stack, ...]
    has_gate: bool
    has_bias: bool  # the biases stay stacked, as parameters of this module
    has_post_expert_norm = False
    is_concatenated: bool  # or else gate and up outputs alternate
    is_transposed: bool
    act_fn: Any
    _apply_gate: Any
    _kernels_gate: Any  # the `_apply_gate` that the kernels can stand in for, if the flags allow any
    _apply_post_expert_norm: Any
    _listed: ListedExperts
    _modules: dict[str, Any]
    _parameters: dict[str, Any]

    @property
    def activation(self) -> str | None:
        """As `ops.experts` names it; None if that cannot compute this model's gate."""
        is_plain = type(self)._apply_gate is self._kernels_gate and "_apply_gate" not in self.__dict__
        return activation_name(self.act_fn) if is_plain else None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, activation = hidden_states, self.activation
        if activation is None or (torch.compiler.is_compiling() and torch.is_grad_enabled()):
            return self._run_modules(x, top_k_index, top_k_weights)
        if _takes_all_experts(x):
            listed = self._list_experts()
            if listed is None:
                return self._run_modules(x, top_k_index, top_k_weights)
            exact = listed.layers[0].exact
            return ops.experts(x, top_k_index, top_k_weights, listed.gate_up, listed.down, activation, exact)
        if _shapes_are_fixed(x):
            used, ids = list(range(self.count)), top_k_index
        else:
            chosen, ids = top_k_index.unique(return_inverse=True)
            used = chosen.tolist()
        if used and used[0] >= 0 and used[-1] < self.count:
            layers = [layer for index in used for layer in self._modules[str(index)]._modules.values()]
            if all(only_multiplies(layer) for layer in layers):
                weights = [PackedWeight(layer.layout, layer._parameters["packed"]) for layer in layers]
                gate_up = [weight for position, weight in enumerate(weights) if position % 3 != 2]
                return ops.experts(x, ids, top_k_weights, gate_up, weights[2::3], activation, layers[0].exact)
        return self._run_modules(x, top_k_index, top_k_weights)

    def _list_experts(self) -> ListedExperts | None:
        """None unless every layer only multiplies."""
        listed = self.__dict__.get("_listed")
        if listed is None or not listed.is_current(self):
            self.__dict__.pop("_listed", None)
            layers = [layer for index in range(self.count) for layer in self._modules[str(index)]._modules.values()]
            if not all(only_multiplies(layer) for layer in layers):
                return None
            listed = self._listed = ListedExperts(self, layers)
        return listed

    def _run_modules(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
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

    def _run_expert(self, index: int, x: Tensor) -> Tensor:
        *firsts, down = self._modules[str(index)].children()
        hidden = self.join([layer(x) for layer in firsts])
        if self.has_bias:
            hidden = hidden + getattr(self, f"{self.stacks[0].name}_bias")[index]
        output = down(self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden))
        if self.has_bias:
            output = output + self._parameters["down_proj_bias"][index]
        if self.has_post_expert_norm:
            output = self._apply_post_expert_norm(output, torch.full(x.shape[:1], index, device=x.device))
        return output

    def join(self, outputs: list[Tensor]) -> Tensor:
        """The outputs of a stack's leaves, along the last axis, in the order that the stack has them."""
        return torch.cat(outputs, -1) if self.is_concatenated else torch.stack(outputs, -1).flatten(-2)

    def rows_of(self, stack: Stack, leaf: str) -> slice:
        """Which of an expert's outputs in the stack are this leaf's."""
        order = stack.leaves.index(leaf)
        rows = self._modules["0"]._modules[leaf].out_features
        return (
            slice(order * rows, (order + 1) * rows) if self.is_concatenated else slice(order, None, len(stack.leaves))
        )

    def restack(self) -> None:
        """Become the model's own module again. The experts must be dense."""
        experts = [self._modules.pop(str(index)) for index in range(self.count)]
        for stack in self.stacks:
            matrices = [self.join([getattr(expert, leaf).weight.T for leaf in stack.leaves]) for expert in experts]
            values = torch.stack([matrix if stack.transposed else matrix.T for matrix in matrices])
            path, _, name = stack.name.rpartition(".")
            self.get_submodule(path).register_parameter(name, nn.Parameter(values.detach().reshape(stack.shape)))
        self.__dict__.pop("_listed", None)
        del self.count, self.stacks, self._kernels_gate
        self.__class__ = self.stacked_class  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        state.pop("_listed", None)
        return _new_split, (self.stacked_class,), state

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.__dict__.pop("_listed", None)  # or it would keep the weights on the device that they are leaving
        return super()._apply(*args, **kwargs)


class _OwnInterface(SplitExperts):
    """Gated experts whose class lacks transformers' flags."""

    has_gate = is_concatenated = True
    has_bias = is_transposed = False
    _apply_gate = moe._default_apply_gate


class _Llama4Experts(_OwnInterface):
    is_transposed = True

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        """Each expert has its own copy of every token, which is zero unless the token is routed to it."""
        if _shapes_are_fixed(hidden_states):
            return torch.cat([self._run_expert(index, x) for index, x in enumerate(hidden_states.chunk(self.count))])
        rows = hidden_states.any(-1).nonzero()
        ids = rows // (len(hidden_states) // self.count)
        outputs = super().forward(hidden_states[rows[:, 0]], ids, hidden_states.new_ones(ids.shape))
        return torch.zeros_like(hidden_states).index_copy_(0, rows[:, 0], outputs)


class _DbrxExperts(_OwnInterface):
    @property
    def act_fn(self) -> Any:
        return self._modules["mlp"].activation_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return super().forward(hidden_states.flatten(0, -2), top_k_index, top_k_weights).view(hidden_states.shape)


_OWN_INTERFACES: dict[str, type[SplitExperts]] = {"Llama4TextExperts": _Llama4Experts, "DbrxExperts": _DbrxExperts}


def _takes_all_experts(x: Tensor) -> bool:
    """To name only the chosen experts, a GPU's host would wait for the routing and then upload their addresses."""
    return x.is_cuda and not torch.compiler.is_compiling()


def _shapes_are_fixed(x: Tensor) -> bool:
    """A graph that is being recorded cannot depend on the routing."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


@cache
def _split_class(stacked_class: type[nn.Module]) -> type[SplitExperts]:
    base = _OWN_INTERFACES.get(stacked_class.__name__, SplitExperts)
    return type(f"Split{stacked_class.__name__}", (base, stacked_class), {"stacked_class": stacked_class})


def _new_split(stacked_class: Any) -> SplitExperts:
    return object.__new__(_split_class(stacked_class))


def refuse_if_adapted(model: nn.Module) -> None:
    """Stacking the experts again would drop their adapters."""
    for name, module in model.named_modules():
        if isinstance(module, Expert) and not all(isinstance(layer, nn.Linear) for layer in module.children()):
            raise ValueError(f"{name} has an adapter: call merge_and_unload() or unload() before dequantize()")


def is_stacked(module: nn.Module) -> bool:
    """Whether it holds stacked experts that `split` knows."""
    if type(module).__name__ in _OWN_INTERFACES:
        return True
    return module._parameters.get("down_proj") is not None and hasattr(module, "is_concatenated")


def stacked_names(module: Any) -> tuple[str, ...]:
    if isinstance(module, _DbrxExperts) or type(module).__name__ == "DbrxExperts":
        return "mlp.w1", "mlp.v1", "mlp.w2"
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def split(module: Any, projections: tuple[str, str, str], apart: bool = False) -> None:
    """Give stacked experts on the meta device a dense module each, under these names for gate, up and down.

    Gate and up rows that alternate stay one layer, `gate_up_proj`, unless they are asked for `apart`.
    """
    module.__class__ = _split_class(module.__class__)
    gate, up, down = projections
    leaves: list[tuple[str, ...]]
    if issubclass(module.__class__, _DbrxExperts):  # its stacks are flat, and only the last is transposed
        count, leaves, transposed = module.num_experts, [(gate,), (up,), (down,)], [False, False, True]
    else:
        gated = (gate, up) if module.is_concatenated or apart else ("gate_up_proj",)
        leaves = [gated if module.has_gate else (up,), (down,)]
        count, transposed = len(module.down_proj), [module.is_transposed] * 2
    stacks = []
    weights: dict[str, Tensor] = {}
    for name, names, is_transposed in zip(stacked_names(module), leaves, transposed, strict=True):
        stacked = module.get_parameter(name)
        stacks.append(Stack(name, names, tuple(stacked.shape), is_transposed))
        rows, columns = stacked.numel() // (count * stacked.shape[-1]), stacked.shape[-1]
        inputs, outputs = (rows, columns) if is_transposed else (columns, rows)
        weights |= dict.fromkeys(names, torch.empty(outputs // len(names), inputs, dtype=stacked.dtype, device="meta"))
        path, _, attribute = name.rpartition(".")
        holder = module.get_submodule(path)
        delattr(holder, attribute)
        holder._is_hf_initialized = True  # the model's initializer would look for the stacked parameter
    module.count, module.stacks = count, tuple(stacks)
    is_usual = module.has_gate and module.is_concatenated and not (module.has_bias or module.has_post_expert_norm)
    module._kernels_gate = moe._default_apply_gate if is_usual else None
    for index in range(count):
        expert = module._modules[str(index)] = Expert()
        expert._modules.update({name: bare_linear(nn.Parameter(weight)) for name, weight in weights.items()})
