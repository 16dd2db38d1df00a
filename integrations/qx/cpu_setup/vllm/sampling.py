"""Biasing logits and drawing tokens. The signatures are those of `vllm._cpu_ops`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

__all__ = ["apply_logit_bias_cpu", "gumbel_sample_cpu"]


def gumbel_sample_cpu(
    logits: Tensor, slots: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, divide: bool, *_: Any
) -> Tensor:
    chosen = torch.from_numpy(logits.float().numpy().argmax(-1))  # torch's own argmax is not vectorized
    for row, slot in enumerate(slots.tolist()):
        if (temperature := float(temperatures[slot])) > 0:
            # A draw depends on the request's seed and position alone, and so not on the rest of the batch.
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))))
            probabilities = (logits[row].float() / (temperature if divide else 1)).softmax(-1)
            chosen[row] = torch.multinomial(probabilities, 1, generator=generator)[0]
    return chosen


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_ids: Tensor,
    bias_counts: Tensor,
    bias_ids: Tensor,
    biases: Tensor,
    minimum_lengths: Tensor,
    stop_counts: Tensor,
    may_restore_stops: Tensor,
    stop_ids: Tensor,
    check_all_masked: bool,
) -> None:
    for scores, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        if allowed_counts[slot]:
            allowed = allowed_ids[slot, : allowed_counts[slot]].long()
            kept = scores[allowed]
            scores.fill_(-torch.inf)[allowed] = kept
        scores[bias_ids[slot, : bias_counts[slot]].long()] += biases[slot, : bias_counts[slot]]
        if position + 1 < minimum_lengths[slot]:
            stops = stop_ids[slot, : stop_counts[slot]].long()
            kept = scores[stops]
            scores[stops] = -torch.inf
            if check_all_masked and may_restore_stops[slot] and scores.isneginf().all():  # a grammar has ended
                scores[stops] = kept
