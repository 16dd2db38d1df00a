"""Runs the packed models: the adapted one writes the calibration text, and all three are scored on it."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quant_methods.checkpoint.location import Location
from quant_methods.quantize.recipe import Progress
from qx.quantizing.source import LARGEST_IN_FLOAT32, Calibration, Source
from qx.quantizing.text import sample_rows
from qx.transformers import QxConfig

STANDARD_ERRORS = 3  # a smaller gain may be chance


class Perplexities(NamedTuple):
    base: float
    adapted: float  # with the adapter beside the base, unmerged
    merged: float
    gain_kept: float | None  # of the fall in the mean loss. None if the adapter shows no clear gain on the text


class AdaptedText(Calibration):
    """By default what the adapted model writes, as that is where the adapter has its effect."""

    def _default_rows(self, progress: Progress) -> Tensor:
        source = self._source
        if not source.skeleton.writes_text:
            return super()._default_rows(progress)

        def on_token(done: int, total: int) -> None:
            progress("writing calibration text", done, total, None)

        shape = self._count, self._length
        return sample_rows(_adapted(source), source.tokenizer, *shape, self._seed, on_token, self._opening())

    def _opening(self) -> list[int]:
        opening = _chat_opening(self._source.tokenizer)
        return opening if len(opening) < self._length // 2 else []

    @property
    def unscored(self) -> int:
        """Predictions at the start of a row, of tokens that the model did not choose."""
        return 0 if self.digest else max(1, len(self._opening()))


def _chat_opening(tokenizer: Any) -> list[int]:
    """The tokens before a user's first words."""
    if not tokenizer.chat_template:
        return []
    mark = "\ue000"
    text = tokenizer.apply_chat_template([{"role": "user", "content": mark}], tokenize=False)
    return tokenizer(text.partition(mark)[0], add_special_tokens=False).input_ids


def _load(source: Source, path: Path | Location, gguf_file: str | None = None) -> Any:
    skeleton = source.skeleton
    dtype = torch.float32 if skeleton.model.num_parameters() < LARGEST_IN_FLOAT32 else "auto"
    options = {"gguf_file": gguf_file, "dtype": dtype, "device_map": skeleton.device}
    return type(skeleton.model).from_pretrained(path, quantization_config=QxConfig(), **options)


def _adapted(source: Source) -> Any:
    from peft import PeftModel

    assert source.lora
    model = _load(source, source.location, source.gguf_file)
    vocabulary = source.skeleton.model.config.get_text_config().vocab_size
    if vocabulary != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return PeftModel.from_pretrained(model, str(source.lora.source)).get_base_model()


def _losses(model: Any, rows: Tensor, unscored: int) -> Tensor:
    """Of each token. The base has no row for one that the adapter added."""
    rows = rows.clamp(max=model.config.get_text_config().vocab_size - 1).to(model.device)
    logits = (model(input_ids=row[None, :-1], use_cache=False).logits[0].float() for row in rows)
    losses = [
        torch.nn.functional.cross_entropy(x, row[1:], reduction="none") for x, row in zip(logits, rows, strict=True)
    ]
    return torch.stack(losses)[:, unscored:].flatten().double().cpu()


def compare(source: Source, merged: Path, rows: Tensor, unscored: int) -> Perplexities:
    """Holds one model at a time."""
    before = _losses(_load(source, source.location, source.gguf_file), rows, unscored)
    adapted = _losses(_adapted(source), rows, unscored)
    after = _losses(_load(source, merged), rows, unscored)
    gains = before - adapted
    is_clear = gains.mean() > STANDARD_ERRORS * gains.std() / math.sqrt(len(gains))
    kept = ((before - after).mean() / gains.mean()).item() if is_clear else None
    return Perplexities(before.mean().exp().item(), adapted.mean().exp().item(), after.mean().exp().item(), kept)
