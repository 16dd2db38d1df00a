"""The small fused operators that SGLang's Qwen, Gemma 4 and MiniMax call on any CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quant_methods.kernels import reference
from quant_methods.kernels.backends import backend

__all__ = [
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "fused_sigmoid_mul_cpu",
    "gemma4_fused_routing_cpu",
    "gemma_dual_rmsnorm_residual_scalar_cpu",
    "gemma_qkv_rmsnorm_cpu",
    "gemma_rmsnorm_residual_scalar_cpu",
    "gemma_routing_post_topk_cpu",
]


def _norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed = functional.rms_norm(x.float(), x.shape[-1:], None if weight is None else weight.float(), eps)
    return normed.to(x.dtype)


def fused_sigmoid_mul_cpu(x: Tensor, gate: Tensor) -> None:
    x *= gate.reshape(x.shape).sigmoid()


def fused_qk_gemma_rmsnorm_cpu(
    query: Tensor, key: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, width: int
) -> tuple[Tensor, Tensor]:
    queries, keys = query.reshape(-1, width), key.reshape(-1, width)
    return _norm(queries, 1 + query_weight.float(), eps), _norm(keys, 1 + key_weight.float(), eps)


def fused_qk_gemma_rmsnorm_with_gate_cpu(
    gated: Tensor, key: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, width: int, heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    query, gate = gated.reshape(-1, 2, width).unbind(1)
    return *fused_qk_gemma_rmsnorm_cpu(query, key, query_weight, key_weight, eps, width), gate.contiguous()


def fused_qkvzba_split_reshape_cat_contiguous_cpu(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_width: int, value_width: int
) -> tuple[Tensor, ...]:
    qkv, z = qkvz.tensor_split([2 * key_heads * key_width + value_heads * value_width], -1)
    return tuple(part.contiguous() for part in (qkv, z.unflatten(-1, (value_heads, -1)), *ba.chunk(2, -1)))


def gemma_qkv_rmsnorm_cpu(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    query_weight: Tensor,
    key_weight: Tensor | None,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    eps: float,
) -> None:
    for x, weight in (query, query_weight), (key, key_weight), (value, None):
        if x is not None:
            x.copy_(_norm(x.reshape(-1, head_dim), weight, eps).view(x.shape))


def gemma_rmsnorm_residual_scalar_cpu(x: Tensor, weight: Tensor, residual: Tensor, scale: Tensor, eps: float) -> Tensor:
    return ((_norm(x, weight, eps) + residual) * scale).to(x.dtype)


def gemma_dual_rmsnorm_residual_scalar_cpu(
    first: Tensor,
    first_weight: Tensor,
    second: Tensor,
    second_weight: Tensor,
    weight: Tensor,
    residual: Tensor,
    scale: Tensor,
    first_eps: float,
    second_eps: float,
    eps: float,
) -> Tensor:
    both = _norm(first, first_weight, first_eps) + _norm(second, second_weight, second_eps)
    return gemma_rmsnorm_residual_scalar_cpu(both, weight, residual, scale, eps)


def gemma_routing_post_topk_cpu(scores: Tensor, ids: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return scores.float().softmax(-1) * scales[ids], ids.to(torch.int32)


def gemma4_fused_routing_cpu(scores: Tensor, scales: Tensor, count: int) -> tuple[Tensor, Tensor]:
    best, ids = scores.topk(count)
    return gemma_routing_post_topk_cpu(best, ids, scales)


def gemma4_norm(module: Any, x: Tensor) -> Tensor:
    """SGLang's own leaves out the weight of a norm without a scale, where its router keeps one all the same."""
    return _norm(x, module.weight.float() + module.scale_shift * module.with_scale, module.eps)


def add_gated(x: Tensor, gate: Tensor, shared: Tensor, out: Tensor) -> None:
    """The shared expert of Qwen's mixtures."""
    out += (x @ gate).sigmoid()[:, None] * shared


def gated_norm(module: Any, x: Tensor, gate: Tensor) -> Tensor:
    opened = gate.sigmoid() if module.activation == "sigmoid" else functional.silu(gate)
    return _norm(x, module.weight, module.eps) * opened


def sums_of_squares(query: Tensor, key: Tensor) -> Tensor:
    return torch.stack([x.float().square().sum(-1, keepdim=True) for x in (query, key)])


def norms_from_sums(
    query: Tensor, key: Tensor, query_weight: Tensor, key_weight: Tensor, sums: Tensor, ranks: int, eps: float
) -> list[Tensor]:
    """MiniMax's norms span all heads, so the sums are over all ranks."""
    triples = zip((query, key), (query_weight, key_weight), sums, strict=True)
    return [(x * torch.rsqrt(total / (ranks * x.shape[-1]) + eps) * weight).to(x.dtype) for x, weight, total in triples]


def rms_norm(
    stock: Callable[..., Any], module: Any, x: Tensor, residual: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    """One call of qx's kernel in place of ten of torch, for the plain kind of norm in 16 bits."""
    has_more = any(extra is not None for extra in (*args, *kwargs.values()))
    is_special = module.fp32_residual or module.override_orig_dtype or module.variance_size_override
    if not (has_more or is_special or backend("cpu") is reference):
        from quant_methods.kernels.cpu.layers import normalize

        total = x if residual is None else x + residual
        normed = normalize(total, module.weight, module.variance_epsilon)
        if normed is not None:
            return normed if residual is None else (normed, total)
    return stock(module, x, residual, *args, **kwargs)
