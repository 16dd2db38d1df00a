"""Layers with a recurrent state. The signatures are those of `vllm._cpu_ops`, where slot 0 pads a batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from qx.cpu_setup.recurrent import convolve, delta_gates, delta_rule, requests, scan_one_token_each, selective_scan

__all__ = [
    "causal_conv1d_weight_pack",
    "mamba_chunk_scan_fwd_cpu",
    "selective_state_update_cpu",
]


def causal_conv1d_weight_pack(weight: Tensor) -> Tensor:
    return weight[:, None]


def causal_conv1d_update_cpu_vec(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, slots: Tensor, *_: Any
) -> Tensor:
    out = torch.zeros_like(x)
    for row, slot in enumerate(slots.flatten().tolist()):
        if slot > 0:
            out[row] = convolve(x[row : row + 1], states[slot], weight, bias, bool(activation))[0]
    return out


def mamba_chunk_scan_fwd_cpu(
    out: Tensor,
    states: Tensor,
    x: Tensor,
    steps: Tensor,
    rates: Tensor,
    writes: Tensor,
    reads: Tensor,
    skip: Tensor,
    gate: Tensor | None,
    starts: Tensor,
) -> None:
    rates, skip = rates[:, None, None], skip.view(len(skip), -1)
    for index, at in requests(starts):
        mixed = selective_scan(x[at], steps[at, :, None], rates, writes[at], reads[at], skip, states[index])
        out[at] = mixed if gate is None else mixed * functional.silu(gate[at])


def selective_state_update_cpu(
    states: Tensor,
    x: Tensor,
    steps: Tensor,
    rates: Tensor,
    writes: Tensor,
    reads: Tensor,
    skip: Tensor,
    gate: Tensor | None,
    step_bias: Tensor,
    with_softplus: bool,
    slots: Tensor,
    new_slots: Tensor | None,
    padding: int,
    out: Tensor,
    *_: Any,
) -> None:
    if states.ndim == 3:  # the first Mamba has no heads
        states, x, steps, writes, reads, out = (each[:, None] for each in (states, x, steps, writes, reads, out))
        gate = None if gate is None else gate[:, None]
    if new_slots is not None and not new_slots.equal(slots):
        states[new_slots.flatten()] = states[slots.flatten()]
        slots = new_slots
    steps = steps.float() + step_bias
    steps = functional.softplus(steps) if with_softplus else steps
    live = [-1 if slot == padding else slot for slot in slots.flatten().tolist()]
    mixed = scan_one_token_each(states, live, x, steps, rates, writes, reads, skip)
    out.copy_(mixed if gate is None else mixed * functional.silu(gate))


def cpu_gdn_attention_core(
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, layer_name: LayerNameType
) -> None:
    """The convolution and delta rule of Qwen3-Next and Qwen3.5. vLLM's own takes only bfloat16."""
    context, name = get_forward_context(), _resolve_layer_name(layer_name)
    if context.attn_metadata is None:  # a warm-up
        return
    layer = context.no_compile_layers[name]
    batch = context.attn_metadata[layer.prefix]
    histories, states = layer.kv_cache[:2]
    histories = histories if is_conv_state_dim_first() else histories.mT
    log_decay, strength = delta_gates(layer.A_log, a.flatten(1), b.flatten(1), layer.dt_bias)
    slots = batch.non_spec_state_indices_tensor.tolist()
    for index, at in requests(batch.non_spec_query_start_loc):
        history, state = histories[slots[index]], states[slots[index]]
        if batch.has_initial_state is not None and not batch.has_initial_state[index]:
            history.zero_()
            state.zero_()
        mixed = convolve(mixed_qkv[at], history, layer.conv1d.weight, layer.conv1d.bias, layer.activation == "silu")
        query, key, value = (part[0] for part in layer.rearrange_mixed_qkv(mixed))
        core_attn_out[at] = delta_rule(query, key, value, log_decay[at], strength[at], state)
