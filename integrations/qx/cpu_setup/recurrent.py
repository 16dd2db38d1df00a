"""The layers with a recurrent state, for one request and a token at a time. Each updates its state in place."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional


def requests(starts: Tensor) -> Iterator[tuple[int, slice]]:
    """Each request that has tokens in a batch, and where they lie."""
    bounds = starts.tolist()
    for index in range(len(bounds) - 1):
        if bounds[index] < bounds[index + 1]:
            yield index, slice(bounds[index], bounds[index + 1])


def convolve(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, with_silu: bool) -> Tensor:
    """A causal convolution of each channel of x, [tokens, channels]. `state` has the last inputs, channels first."""
    kept = weight.shape[-1] - 1
    inputs = torch.cat([state[:, :kept].float(), x.T.float()], 1)
    state[:, :kept] = inputs[:, -kept:]
    out = (inputs.unfold(1, kept + 1, 1) * weight.float().view(-1, 1, kept + 1)).sum(-1).T
    if bias is not None:
        out = out + bias
    return (functional.silu(out) if with_silu else out).to(x.dtype)


def delta_gates(log_rates: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of each head's decay, and the strength of its update."""
    return -log_rates.float().exp() * functional.softplus(a.float() + bias), b.float().sigmoid()


def delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, state: Tensor) -> Tensor:
    """Gated Delta Networks (Yang et al., 2024, arXiv:2412.06464), with queries and keys of length 1.

    The inputs are [tokens, heads, width] and [tokens, heads], and `state` is [heads, value width, key width].
    """

    def unit(x: Tensor) -> Tensor:
        x = x.float()
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(value.shape[1] // x.shape[1], 1)[..., None]

    queries, keys = unit(query) * query.shape[-1] ** -0.5, unit(key)
    decays, strengths = log_decay.float().exp()[..., None, None], strength.float()[..., None, None]
    memory, out = state.float(), torch.empty_like(value)
    for token, wanted in enumerate(value.float()[..., None]):
        memory *= decays[token]
        memory.addcmul_((wanted - memory @ keys[token]) * strengths[token], keys[token].mT)
        out[token] = (memory @ queries[token])[..., 0]
    state.copy_(memory)
    return out


def selective_scan(
    x: Tensor, steps: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, skip: Tensor | None, state: Tensor
) -> Tensor:
    """Mamba (Gu and Dao, 2023, arXiv:2312.00752), where the last five are called dt, A, B, C and D.

    x is [tokens, heads, width], `writes` and `reads` are [tokens, groups, size], and `state` is [heads, width, size].
    `steps`, `rates` and `skip` broadcast to x, the state and a token.
    """
    repeats = x.shape[1] // writes.shape[1]
    writes, reads = (each.float().repeat_interleave(repeats, 1) for each in (writes, reads))
    memory, out = state.float(), torch.empty(x.shape, dtype=torch.float32)
    for token, step in enumerate(steps.float()[..., None]):
        memory *= (step * rates).exp()
        memory.addcmul_(step * x[token, ..., None], writes[token, :, None])
        out[token] = (memory @ reads[token, ..., None])[..., 0]
    state.copy_(memory)
    return out if skip is None else out + x.float() * skip


def scan_one_token_each(
    states: Tensor,
    slots: list[int],
    x: Tensor,
    steps: Tensor,
    rates: Tensor,
    writes: Tensor,
    reads: Tensor,
    skip: Tensor,
) -> Tensor:
    """`selective_scan` of a batch that decodes. A negative slot pads the batch."""
    out = torch.zeros(x.shape, dtype=torch.float32)
    for row, slot in enumerate(slots):
        if slot >= 0:
            at = slice(row, row + 1)
            out[at] = selective_scan(x[at], steps[at], rates, writes[at], reads[at], skip, states[slot])
    return out
