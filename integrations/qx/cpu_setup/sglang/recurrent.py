"""Layers with a recurrent state. The arguments have SGLang's names, and a negative slot pads a batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from qx.cpu_setup.recurrent import convolve, delta_gates, delta_rule, requests, scan_one_token_each, selective_scan

__all__ = [
    "causal_conv1d_fn_cpu",
    "causal_conv1d_update_cpu",
    "chunk_gated_delta_rule_cpu",
    "fused_gdn_gating_cpu",
    "fused_sigmoid_gating_delta_rule_update_cpu",
]


def causal_conv1d_fn_cpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor | None,
    activation: str | None,
    **_: Any,
) -> Tensor:
    tokens, slots = x.T, cache_indices.tolist()
    out = torch.zeros(tokens.shape, dtype=x.dtype)
    for index, at in requests(query_start_loc):
        if has_initial_state is None or not has_initial_state[index]:
            conv_states[slots[index]] = 0
        out[at] = convolve(tokens[at], conv_states[slots[index]], weight, bias, bool(activation))
    return out.T


def causal_conv1d_update_cpu(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, conv_state_indices: Tensor
) -> Tensor:
    out = torch.zeros_like(x)
    for row, slot in enumerate(conv_state_indices.tolist()):
        if slot >= 0:
            out[row] = convolve(x[row : row + 1], states[slot], weight, bias, bool(activation))[0]
    return out


def fused_gdn_gating_cpu(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    log_decay, strength = delta_gates(A_log, a, b, dt_bias)
    return log_decay[None], strength[None]


def chunk_gated_delta_rule_cpu(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    **_: Any,
) -> tuple[Tensor, None, None]:
    out, slots = torch.zeros_like(v), initial_state_indices.tolist()
    for index, at in requests(cu_seqlens):
        if slots[index] >= 0:
            out[0, at] = delta_rule(q[0, at], k[0, at], v[0, at], g[0, at], beta[0, at], initial_state[slots[index]])
    return out, None, None


def fused_sigmoid_gating_delta_rule_update_cpu(
    *, A_log: Tensor, dt_bias: Tensor, a: Tensor, b: Tensor, initial_state_source: Tensor, **others: Any
) -> Tensor:
    log_decay, strength = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    return chunk_gated_delta_rule_cpu(g=log_decay, beta=strength, initial_state=initial_state_source, **others)[0]


def mamba_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    initial_states: Tensor | None,
    out: Tensor,
    state_dtype: torch.dtype,
    **_: Any,
) -> tuple[None, Tensor, None]:
    shape = len(cu_seqlens) - 1, *x.shape[2:], B.shape[-1]
    states = torch.zeros(shape, dtype=state_dtype) if initial_states is None else initial_states.clone()
    steps = softplus(dt[0].float() + dt_bias)[..., None]
    for index, at in requests(cu_seqlens):
        out[0, at] = selective_scan(
            x[0, at], steps[at], A[:, None, None], B[0, at], C[0, at], D[:, None], states[index]
        )
    return None, states, None


def selective_state_update(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    *,
    z: None,
    dt_bias: Tensor,
    dt_softplus: bool,
    state_batch_indices: Tensor,
    out: Tensor,
) -> None:
    steps = softplus(dt.float() + dt_bias) if dt_softplus else dt.float() + dt_bias
    out.copy_(scan_one_token_each(states, state_batch_indices.tolist(), x, steps, A, B, C, D))
