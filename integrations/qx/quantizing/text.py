"""Rows of tokens, from a text file or from the model itself."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from quant_methods.errors import CheckpointError

CHUNK = 1 << 16  # characters tokenized at a time
CANDIDATES = 64  # rows read from a calibration file for each one used
SAMPLED_TOGETHER = 64


def token_rows(path: Path, tokenizer: Any, length: int) -> Iterator[list[int]]:
    """The file in rows of `length` tokens and then a shorter one. Each starts as the tokenizer starts a text."""
    prefix = _prefix(tokenizer)
    room, pending = length - len(prefix), []
    for chunk in _chunks(path):
        pending += tokenizer(chunk, add_special_tokens=False, verbose=False).input_ids
        whole = len(pending) - len(pending) % room
        yield from (prefix + pending[start : start + room] for start in range(0, whole, room))
        del pending[:whole]
    if len(pending) > 1:
        yield prefix + pending


def _prefix(tokenizer: Any) -> list[int]:
    first = tokenizer("a").input_ids[:1]
    return first if first == [tokenizer.bos_token_id] else []


def _chunks(path: Path) -> Iterator[str]:
    """Cut before a space, where tokenizers also cut."""
    carried = ""
    try:
        with path.open(encoding="utf-8-sig") as file:
            while fresh := file.read(CHUNK):
                cut = fresh.rfind(" ") if " " in fresh else len(fresh)
                yield carried + fresh[:cut]
                carried = fresh[cut:]
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    yield carried


def rows_from_file(path: Path, tokenizer: Any, count: int, length: int, seed: int) -> Tensor:
    """At most `count` rows, drawn from the first `count * CANDIDATES` of the file."""
    rows = [torch.tensor(row) for row in islice(token_rows(path, tokenizer, length), count * CANDIDATES)]
    if not rows:
        raise ValueError(f"{path} holds no text to calibrate on")
    rows = [row for row in rows if len(row) == len(rows[0])]
    return torch.stack(random.Random(seed).sample(rows, min(count, len(rows))))


def sample_rows(
    model: Any, tokenizer: Any, count: int, length: int, seed: int, report: Callable[[int, int], None]
) -> Tensor:
    """Text that the model writes at temperature 1, each row from a random token, so that their subjects differ."""
    generator = torch.Generator().manual_seed(seed)
    vocabulary = min(len(tokenizer), model.config.get_text_config().vocab_size)
    starts = [
        [*_prefix(tokenizer), token] for token in torch.randint(vocabulary, (count,), generator=generator).tolist()
    ]
    done = 0

    def draw(so_far: Tensor, scores: Tensor) -> Tensor:
        """Leaves greedy decoding one choice. This takes one random number a row, from a generator of our own."""
        nonlocal done
        report(done := done + len(so_far), count * (length - len(starts[0])))
        if not scores.amax(1).isfinite().all():
            raise CheckpointError(f"{model.name_or_path} gives logits that are not finite, so it cannot write text")
        shares = scores.softmax(1).cumsum(1)
        points = torch.rand(len(shares), 1, generator=generator).to(shares.device) * shares[:, -1:]
        return torch.zeros_like(scores).scatter_(1, torch.searchsorted(shares, points), 1)

    model.generation_config = GenerationConfig(max_length=length, do_sample=False)  # no penalty, and no end token
    batches = torch.tensor(starts, device=model.device).split(SAMPLED_TOGETHER)
    rows = [model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[draw]) for ids in batches]
    return torch.cat(rows).cpu()
