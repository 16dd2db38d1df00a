"""Rotary embeddings, short convolutions, the gated delta rule and Mamba-2.

transformers gives each module its own handle on these functions, for hub kernels to replace. A kernel here takes the
function's arguments, and gives None for those that it cannot serve.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from quant_methods.kernels.cpu import layers
from qx.transformers.shortcuts.base import Verdicts, agree, is_inference, kernels_for, sampler, tried

UNROUTED = nn.Module()  # given any `self` that it knows, a handle's forward would come back to its replacement
PACKED_SEQUENCES = ("cu_seqlens", "seq_idx")
SILU = {None: False, "silu": True, "swish": True}
Call = tuple[tuple[Any, ...], dict[str, Any]]
_verdicts: Verdicts = {}


def _rotary(q: Tensor, k: Any = None, cos: Any = None, sin: Any = None, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not isinstance(sin, Tensor):
        return None
    kernels = kernels_for(q)
    query, key = kernels.rotate(q, cos, sin), kernels.rotate(k, cos, sin)
    return None if query is None or key is None else (query, key)


def _convolution_step(
    hidden_states: Tensor,
    conv_state: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | None:
    if activation not in SILU:
        return None
    out = kernels_for(hidden_states).convolve(hidden_states.transpose(1, 2), weight, bias, conv_state, SILU[activation])
    return None if out is None else out.transpose(1, 2)


def _convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor | None:
    return _convolution_step(hidden_states, None, weight, bias, activation) if dilation == 1 else None


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None] | None:
    batch, positions, heads, width = value.shape
    state = initial_state
    if state is None:
        state = value.new_zeros(batch, heads, key.shape[3], width, dtype=torch.float32)
    if not use_qk_l2norm_in_kernel or not layers.can_recur(state, positions):
        return None
    out, state = kernels_for(query).recur(state, query, key, value, g[..., None], beta[..., None], True)
    return out, state if output_final_state else None


def _state_space(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int = 0,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = (0.0, float("inf")),
    return_final_states: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Any:
    batch, positions, heads, rows = hidden_states.shape
    state = initial_states
    if state is None:
        state = B.new_zeros(batch, heads, rows, B.shape[3], dtype=torch.float32)
    if z is not None or not layers.can_recur(state, positions):
        return None
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    if dt_softplus:
        dt = functional.softplus(dt)
    if dt_limit is not None:
        dt = dt.clamp(*dt_limit)
    x, decay = hidden_states.float(), dt.float() * A.float()
    out, state = kernels_for(x).recur(state, C, B, x, decay[..., None], dt[..., None], False)
    if D is not None:
        out = out + x * D[:, None]
    return (out, state) if return_final_states else out


def _state_space_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor | None:
    # Mamba-2 has one of each for a head, spread over its rows. The first Mamba has one for each value.
    if (
        D is None
        or dt_bias is None
        or state.ndim != 4
        or any([*A.stride()[1:], dt.stride(2), D.stride(1), dt_bias.stride(1)])
    ):
        return None
    inputs = hidden_states[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None]
    options = {"D": D[:, 0], "dt_bias": dt_bias[:, 0], "dt_softplus": dt_softplus, "dt_limit": None, "z": z}
    found = _state_space(*inputs, initial_states=state, return_final_states=True, **options)  # type: ignore[arg-type]
    if found is None:
        return None
    state.copy_(found[1])
    return found[0][:, 0].to(hidden_states.dtype)


def _sample_call(kernel: Callable[..., Any]) -> Call:
    floats = sampler()

    def random(*shape: int) -> Tensor:
        return floats(*shape).half()

    if kernel is _rotary:
        return (random(1, 2, 3, 8), random(1, 1, 3, 8), random(1, 3, 8), random(1, 3, 8)), {}
    if kernel is _convolution:
        return (random(2, 6, 9), random(6, 4), random(6)), {"activation": "silu"}
    if kernel is _convolution_step:
        return (random(32, 6, 9), random(32, 6, 4), random(6, 4), random(6)), {"activation": "silu"}
    if kernel is _delta_rule:
        options = {"g": -floats(1, 3, 2).abs(), "beta": random(1, 3, 2).sigmoid(), "initial_state": floats(1, 2, 8, 16)}
        flags = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return (random(1, 3, 2, 8), random(1, 3, 2, 8), random(1, 3, 2, 16)), options | flags
    x, dt, decays, (keys, queries) = random(1, 3, 4, 8), random(1, 3, 4), -floats(4).abs(), random(2, 1, 3, 2, 16)
    skip, bias, state = random(4), random(4), floats(1, 4, 8, 16)
    if kernel is _state_space:
        flags = {"dt_softplus": True, "return_final_states": True}
        return (x, dt, decays, keys, queries, 2, skip, bias, state), flags | {"dt_limit": (0.3, 1.5)}
    spread = dt[:, 0, :, None].expand(1, 4, 8), decays[:, None, None].expand(4, 8, 16), keys[:, 0], queries[:, 0]
    return (state, x[:, 0], *spread, skip[:, None].expand(4, 8), bias[:, None].expand(4, 8), True), {}


KERNELS: dict[str, Callable[..., Any]] = {
    "rotary_pos_emb": _rotary,
    "causal_conv1d_fn": _convolution,
    "causal_conv1d_update": _convolution_step,
    "chunk_gated_delta_rule": _delta_rule,
    "fused_recurrent_gated_delta_rule": _delta_rule,
    "mamba_chunk_scan_combined": _state_space,
    "selective_state_update": _state_space_step,
}


def _trial(handle: Any) -> bool:
    """Whether the kernel gives what the function does, and changes its arguments in the same way."""
    kernel = KERNELS[handle.kernel_layer_name]
    # Without the wrapper that tells the user how slow the function is.
    function = inspect.unwrap(inspect.getclosurevars(type(handle).forward).nonlocals["func"])
    outcomes = []
    for each in kernel, function:
        args, kwargs = _sample_call(kernel)
        outcomes.append((each(*args, **kwargs), *args[:2]))
    return outcomes[0][0] is not None and agree(outcomes[0], outcomes[1], 0.01)


def _forward(handle: Any, *args: Any, **kwargs: Any) -> Any:
    kernel = KERNELS[handle.kernel_layer_name]
    # Mamba-2's step takes its float32 state first.
    x = args[1] if kernel is _state_space_step and len(args) > 1 else next(iter(args), None)
    applies = not is_compiling() and is_inference(x) and all(kwargs.get(name) is None for name in PACKED_SEQUENCES)
    out = kernel(*args, **kwargs) if applies and tried(_trial, handle, _verdicts) else None
    return type(handle).forward(UNROUTED, *args, **kwargs) if out is None else out


def handles_of(module: nn.Module) -> list[Any]:
    return list(vars(module).get("_kernel_funcs", {}).values())


def attach(module: nn.Module) -> None:
    for handle in handles_of(module):
        if getattr(handle, "kernel_layer_name", None) in KERNELS:
            vars(handle).setdefault("forward", MethodType(_forward, handle))  # it must be a method, and holds no weight


def detach(module: nn.Module) -> None:
    for handle in handles_of(module):
        if getattr(vars(handle).get("forward"), "__func__", None) is _forward:
            del handle.forward
