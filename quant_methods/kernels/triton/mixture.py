"""A mixture of gated experts, with one launch for all the experts that share a layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quant_methods.kernels.reference.experts import CLAMPED_SWIGLU, apply_gate
from quant_methods.kernels.triton.device import experts as kernels
from quant_methods.kernels.triton.multiplying import as_rows, project
from quant_methods.kernels.triton.operands import Operand, Routing
from quant_methods.kernels.triton.planning import Launch, Plan, plan_for
from quant_methods.weights.matrices import ceil_div
from quant_methods.weights.packed import PackedWeight

BLOCK = kernels.BLOCK.value


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Sequence[PackedWeight],
    down: Sequence[PackedWeight],
    activation: str,
    exact: bool = True,
    gate_up_bias: Tensor | None = None,
) -> Tensor:
    return run(plan_for(gate_up, down, x.device), x, expert_ids, expert_weights, activation, gate_up_bias)


def run(
    plan: Plan, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, activation: str, gate_up_bias: Tensor | None
) -> Tensor:
    (tokens, top_k), inner, width = expert_ids.shape, plan.inner, plan.outputs
    slots = tokens * top_k
    if not slots:
        return x.new_zeros(tokens, width)
    routing, x = _route(expert_ids, plan.experts, block_tokens(slots, plan.experts)), as_rows(x)

    projected = x.new_empty(slots, 2 * inner)
    _project_each(plan.gate_up, routing, x, projected)
    if gate_up_bias is not None:
        projected += gate_up_bias[routing.ids]  # a skipped slot gets the last expert's, and is never read
    if activation == CLAMPED_SWIGLU:
        hidden = apply_gate(projected, activation).contiguous()
    else:
        hidden = x.new_empty(slots, inner)
        kernels.activate[(slots, ceil_div(inner, BLOCK))](projected, hidden, routing.ids, inner, activation)
    outputs, out = x.new_empty(slots, width), x.new_empty(tokens, width)
    _project_each(plan.down, routing, hidden, outputs)
    kernels.combine[(tokens, ceil_div(width, BLOCK))](
        outputs, out, routing.ids, expert_weights.contiguous(), width, top_k
    )
    return out


def block_tokens(slots: int, experts: int) -> int:
    return 16 if slots <= 16 * experts else 64


def _route(expert_ids: Tensor, experts: int, tokens: int) -> Routing:
    """Gather the slots into blocks of `tokens`."""
    count = expert_ids.numel()
    blocks = min(count, count // tokens + experts)
    sizes = [blocks * tokens, count, 1]
    slots, ids, last_block = torch.full((sum(sizes),), -1, dtype=torch.int32, device=expert_ids.device).split(sizes)
    kernels.route[(experts,)](expert_ids.contiguous(), count, ids, slots, last_block, tokens)
    return Routing(ids, slots.view(blocks, tokens))


def _project_each(launches: list[Launch], routing: Routing, x: Tensor, out: Tensor) -> None:
    for part, addresses, outputs in launches:
        project(Operand(part, addresses, routing), x, out[:, outputs])
