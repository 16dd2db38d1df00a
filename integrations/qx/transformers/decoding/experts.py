"""A mixture's experts in a recording, where the router's choice must not reach Python."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from quant_methods.kernels import ops
from quant_methods.kernels.cpu.plan import plan_of
from quant_methods.kernels.cpu.replay.products import add_mixture, add_routed_product
from quant_methods.kernels.cpu.replay.tracing import Trace, current_trace
from qx.transformers.modules import only_multiplies
from qx.transformers.shortcuts.base import Shortcut


class Experts(Shortcut):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        trace = None if is_compiling() else current_trace()
        if trace is None or len(args) != 3:
            return type(module).forward(module, *args, **kwargs)
        with trace.paused():
            result = type(module).forward(module, *args)
        experts = [list(module._modules[str(index)]._modules.values()) for index in range(module.count)]
        if not all(only_multiplies(layer) for expert in experts for layer in expert):
            trace.give_up("an expert is dense or has an adapter")
            return result
        # Its products are only noted, and give zeros. What follows then goes on from the true result.
        out = _note(trace, module, experts, *args)
        with trace.paused():
            return out.copy_(result)


def _note(trace: Trace, module: Any, experts: list[list[Any]], x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    ids, activation = ids.long().flatten(), module.activation
    hidden = _product(trace, x, ids, [expert[:-1] for expert in experts], None)
    if activation is None:
        if len(experts[0]) > 2:
            hidden = module.join(list(hidden.chunk(2, -1)))
        if module.has_bias:
            hidden = hidden + getattr(module, f"{module.stacks[0].name}_bias")[ids]
        hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    rows = _product(trace, hidden, ids, [expert[-1:] for expert in experts], activation)
    if module.has_bias:
        rows = rows + module.down_proj_bias[ids]
    if module.has_post_expert_norm:
        rows = module._apply_post_expert_norm(rows, ids)
    rows = rows.to(x.dtype)
    with trace.paused():
        return trace.add(add_mixture, x.new_zeros(x.shape), rows, shares)


def _product(trace: Trace, x: Tensor, ids: Tensor, experts: list[list[Any]], activation: str | None) -> Tensor:
    with trace.paused():
        weights = [
            (plan_of(layer.layout.key), layer._parameters["packed"].data) for expert in experts for layer in expert
        ]
        out = x.new_zeros(len(ids), sum(layer.layout.out_features for layer in experts[0]))
        exact = experts[0][0].exact or ops.ALWAYS_EXACT
        return trace.add(add_routed_product, out, x, ids, weights, len(experts[0]), exact, activation)
