"""A mixture of gated experts, with one launch for all the experts that share a layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quant_methods.kernels.reference.experts import CLAMPED_SWIGLU, apply_gate
from quant_methods.kernels.triton.device import experts as kernels
from quant_methods.kernels.triton.multiplying import as_rows, project
from quant_methods.kernels.triton.operands import Operand, Routing, aligned
from quant_methods.kernels.triton.resident import address_table
from quant_methods.weights.layout import Layout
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
    (tokens, top_k), inner, width = expert_ids.shape, down[0].layout.in_features, down[0].layout.out_features
    slots = tokens * top_k
    if not slots:
        return x.new_zeros(tokens, width)
    routing, x = _route(expert_ids, len(down), block_tokens(slots, len(down))), as_rows(x)

    projected, pieces = x.new_empty(slots, 2 * inner), len(gate_up) // len(down)
    for index, target in enumerate(projected.chunk(pieces, 1)):
        _project_each(gate_up[index::pieces], routing, x, target)
    if gate_up_bias is not None:
        projected += gate_up_bias[routing.ids]  # a skipped slot gets the last expert's, and is never read
    if activation == CLAMPED_SWIGLU:
        hidden = apply_gate(projected, activation).contiguous()
    else:
        hidden = x.new_empty(slots, inner)
        kernels.activate[(slots, ceil_div(inner, BLOCK))](projected, hidden, routing.ids, inner, activation)
    outputs, out = x.new_empty(slots, width), x.new_empty(tokens, width)
    _project_each(down, routing, hidden, outputs)
    kernels.combine[(tokens, ceil_div(width, BLOCK))](
        outputs, out, routing.ids, expert_weights.contiguous(), width, top_k
    )
    return out


def validate(
    x: Tensor, ids: Tensor, shares: Tensor, gate_up: Sequence[PackedWeight], down: Sequence[PackedWeight]
) -> None:
    """The kernels take the experts by address, so nothing later would notice a wrong size or device."""
    device, inner = x.device, down[0].layout.in_features
    if ids.device != device or shares.device != device or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"expected int32 or int64 expert ids, and their weights, on {device}")
    projected = 2 * inner * len(down) // len(gate_up)
    for weights, rows, columns in (gate_up, projected, x.shape[1]), (down, down[0].layout.out_features, inner):
        for index, weight in enumerate(weights):
            layout, data = weight.layout, weight.data
            found = layout.out_features, layout.in_features, data.nbytes, data.device, data.is_contiguous()
            if found != (rows, columns, layout.nbytes, device, True):
                raise ValueError(f"expert weight {index} is not a packed {rows} x {columns} matrix on {device}")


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


def _project_each(weights: Sequence[PackedWeight], routing: Routing, x: Tensor, out: Tensor) -> None:
    held = [aligned(weight.data) for weight in weights]
    addresses: dict[str, tuple[Layout, list[int]]] = {}
    for expert, (weight, data) in enumerate(zip(weights, held, strict=True)):
        layout = weight.layout
        if layout.key not in addresses:
            addresses[layout.key] = layout, [0] * len(weights)
        addresses[layout.key][1][expert] = data.data_ptr()
    for layout, starts in addresses.values():
        targets = out.split([part.out_features for part in layout.parts], 1)
        for part, offset, target in zip(layout.parts, layout.offsets, targets, strict=True):
            table = address_table(tuple(start and start + offset for start in starts), x.device)
            project(Operand(part, table, routing), x, target)
