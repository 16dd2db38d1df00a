"""Assembling a step's inputs and recording its outputs. The signatures are those of `vllm._cpu_ops`.

A batch is a list of requests: `slots` gives each one's row in the tables that outlive the step, and `starts` where its
tokens begin in the batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "post_update_cpu",
    "prepare_mrope_positions_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _tokens(slots: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch, its request's slot and its place among that request's tokens in the batch."""
    starts = starts[: len(slots) + 1].long()
    requests = torch.repeat_interleave(starts.diff())
    return slots.long()[requests], torch.arange(len(requests)) - starts[requests]


def _requests(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    bounds = starts.tolist()
    return zip(slots.tolist(), bounds, bounds[1:], strict=False)


def gather_block_table_cpu(table: Tensor, output: Tensor, slots: Tensor, block_counts: Tensor, padded: int) -> None:
    output[: len(slots)] = table[slots]
    output[len(slots) : padded] = 0


def compute_slot_mapping_cpu(
    table: Tensor,
    output: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    output.fill_(padding)
    if enabled:
        owners, _ = _tokens(slots, starts)
        positions = positions[: len(owners)]
        places = table[owners, positions // block_size].long() * block_size + positions % block_size
        output[: len(owners)] = places.where(owners >= 0, padding)


def prepare_prefill_inputs_cpu(
    ids: Tensor, upcoming: Tensor, slots: Tensor, starts: Tensor, tokens: Tensor, prompt_lengths: Tensor, done: Tensor
) -> None:
    for slot, start, stop in _requests(slots, starts):
        if (position := int(done[slot])) < prompt_lengths[slot]:
            ids[start:stop] = tokens[slot, position : position + stop - start]


def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, slots: Tensor, done: Tensor, tokens: Tensor
) -> Tensor:
    owners, offsets = _tokens(slots, starts)
    following = torch.zeros(count, dtype=torch.int64)
    following[: len(owners)] = tokens[owners, (done[owners] + offsets + 1).clamp(max=tokens.shape[1] - 1)]
    return following


def prepare_pos_seq_lens_cpu(slots: Tensor, starts: Tensor, done: Tensor, positions: Tensor, lengths: Tensor) -> None:
    owners, offsets = _tokens(slots, starts)
    positions[: len(owners)] = done[owners] + offsets
    lengths.zero_()
    lengths[: len(slots)] = done[slots] + starts[: len(slots) + 1].diff()


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prompts: Tensor,
    shifts: Tensor,
    slots: Tensor,
    starts: Tensor,
    prompt_lengths: Tensor,
    done: Tensor,
) -> None:
    """A picture's tokens have a position on each axis. After the prompt, all axes count on together."""
    axes = len(positions)
    for slot, start, stop in _requests(slots, starts):
        first = int(done[slot])
        if first < prompt_lengths[slot]:
            positions[:, start:stop] = prompts[axes * slot : axes * (slot + 1), first : first + stop - start]
        else:
            positions[:, start:stop] = torch.arange(first, first + stop - start) + shifts[slot]


def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor, slots: Tensor, last_sampled: Tensor, starts: Tensor, lengths: Tensor, prompt_lengths: Tensor, *_: Any
) -> Tensor:
    """Feed each decoding request its last token, and return the places whose logits are sampled."""
    ends = starts[1 : len(slots) + 1].long() - 1
    decoding = lengths[: len(slots)] > prompt_lengths[slots]
    ids[ends[decoding]] = last_sampled.view(-1)[slots[decoding]].to(ids.dtype)
    return ends


def post_update_cpu(
    slots: Tensor,
    done: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    rows = (slots >= 0).nonzero()[:, 0]
    live = slots[rows].long()
    computed = 0 if starts is None else starts[rows + 1] - starts[rows]
    done[live] += (computed - rejected_counts[rows]).to(done.dtype)
    rows = rows[sampled_counts[rows] > 0]  # without speculation, at most one token each
    live, new = slots[rows].long(), sampled[rows, 0]
    last_sampled.view(-1)[live] = new.to(last_sampled.dtype)
    tokens[live, lengths[live]] = new.to(tokens.dtype)
    lengths[live] += 1
    if token_counts is not None:
        token_counts[live, new] += 1
