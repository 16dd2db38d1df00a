"""Rows of tokens, from a text file or from the model itself."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from quant_methods.errors import CheckpointError
from qx.quantizing.passages import read_passages

CHUNK = 1 << 16  # characters tokenized at a time
CANDIDATES = 64  # rows read from a calibration file for each one used
SAMPLED_TOGETHER = 64


def read_tokens(path: Path, tokenizer: Any) -> Iterator[list[int]]:
    """The file's tokens, a run at a time. The first is read at once, so that a bad or empty file is refused early."""
    runs = _runs(path, tokenizer)
    first: list[int] = []
    for run in runs:
        first += run
        if len(first) > 1:
            return chain([first], runs)
    raise ValueError(f"{path} holds no text")


def _runs(path: Path, tokenizer: Any) -> Iterator[list[int]]:
    """Records follow one another as documents do in training: after a start token, or else an end token."""
    prefix = _prefix(tokenizer)
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    separator: list[int] = []  # the first row's prefix starts the first passage
    for passage in read_passages(path, tokenizer, CHUNK):
        yield separator
        for index, chunk in enumerate(passage.chunks):
            run = tokenizer(chunk, add_special_tokens=False, verbose=False).input_ids
            repeats_prefix = passage.is_chat and index == 0 and run[:1] == prefix
            yield run[1:] if repeats_prefix else run
        separator = prefix or ([] if passage.is_chat else ending)


def token_rows(path: Path, tokenizer: Any, length: int) -> Iterator[list[int]]:
    return as_rows(read_tokens(path, tokenizer), tokenizer, length)


def as_rows(runs: Iterator[list[int]], tokenizer: Any, length: int) -> Iterator[list[int]]:
    """Rows of `length` tokens and then a shorter one. Each starts as the tokenizer starts a text."""
    prefix = _prefix(tokenizer)
    room, pending = length - len(prefix), []
    for run in runs:
        pending += run
        whole = len(pending) - len(pending) % room
        yield from (prefix + pending[start : start + room] for start in range(0, whole, room))
        del pending[:whole]
    if len(pending) > 1:
        yield prefix + pending


def _prefix(tokenizer: Any) -> list[int]:
    first = tokenizer("a").input_ids[:1]
    return first if first == [tokenizer.bos_token_id] else []


def rows_from_file(path: Path, tokenizer: Any, count: int, length: int, seed: int) -> Tensor:
    """At most `count` rows, drawn from the first `count * CANDIDATES` of the file."""
    rows = [torch.tensor(row) for row in islice(token_rows(path, tokenizer, length), count * CANDIDATES)]
    rows = [row for row in rows if len(row) == len(rows[0])]
    return torch.stack(random.Random(seed).sample(rows, min(count, len(rows))))


def sample_rows(
    model: Any,
    tokenizer: Any,
    count: int,
    length: int,
    seed: int,
    report: Callable[[int, int], None],
    opening: Sequence[int] = (),
) -> Tensor:
    """Text that the model writes at temperature 1, each row from a random token, so that their subjects differ.

    `opening` comes before that token, in place of the tokenizer's own start.
    """
    generator = torch.Generator().manual_seed(seed)
    vocabulary = min(len(tokenizer), model.config.get_text_config().vocab_size)
    opening = opening or _prefix(tokenizer)
    starts = [[*opening, token] for token in torch.randint(vocabulary, (count,), generator=generator).tolist()]
    done = 0

    def draw(so_far: Tensor, scores: Tensor) -> Tensor:
        """Leaves greedy decoding one choice. This takes one random number a row, from a generator of our own."""
        nonlocal done
        done += len(so_far)
        report(done, count * (length - len(starts[0])))
        if not scores.amax(1).isfinite().all():
            raise CheckpointError(f"{model.name_or_path} gives logits that are not finite, so it cannot write text")
        shares = scores.softmax(1).cumsum(1)
        points = torch.rand(len(shares), 1, generator=generator).to(shares.device) * shares[:, -1:]
        return torch.zeros_like(scores).scatter_(1, torch.searchsorted(shares, points), 1)

    model.generation_config = GenerationConfig(max_length=length, do_sample=False)  # no penalty, and no end token
    batches = torch.tensor(starts, device=model.device).split(SAMPLED_TOGETHER)
    rows = [model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[draw]) for ids in batches]
    return torch.cat(rows).cpu()
