"""Prints a reply while it is generated."""

from __future__ import annotations

import time
from typing import Any

import torch
from transformers import TextStreamer

from qx.cli.terminal import console, plain

# What opens a reply's thinking, and what closes it.
THINKING_MARKS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "<|channel|>analysis<|message|>": "assistant<|channel|>final<|message|>",  # gpt-oss
    "<|channel|>final<|message|>": "",  # the same, if it answers at once
}


class PlainStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(plain(text), stream_end)


class ThinkingSplitter:
    """Parts a reply into thinking and answer, piece by piece. A mark counts only where it opens the reply."""

    def __init__(self, prompt_end: str) -> None:
        opened = [end for start, end in THINKING_MARKS.items() if prompt_end.rstrip().endswith(start)]
        self.closing: str | None = opened[0] if opened else None  # None until it is known, and "" in the answer
        self.pending = ""  # which may yet turn out to be part of a mark

    def feed(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """The thinking and the answer that can now be shown."""
        self.pending += text
        if self.closing is None:
            self._read_opening(is_last)
        if self.closing is None:
            return "", ""
        thinking = ""
        if self.closing and self.closing not in self.pending:
            held = 0 if is_last else _overlap(self.pending, self.closing)
            shown = len(self.pending) - held
            thinking, self.pending = self.pending[:shown], self.pending[shown:]
            return thinking, ""
        if self.closing:
            thinking, _, self.pending = self.pending.partition(self.closing)
            self.closing = ""
        answer, self.pending = self.pending, ""
        return thinking, answer

    def _read_opening(self, is_last: bool) -> None:
        text = self.pending.lstrip()
        for start, end in THINKING_MARKS.items():
            if text.startswith(start):
                self.closing, self.pending = end, text.removeprefix(start)
                return
        if is_last or not any(start.startswith(text) for start in THINKING_MARKS):
            self.closing = ""


def _overlap(text: str, mark: str) -> int:
    """The length of the longest start of `mark` that ends `text`."""
    return max(length for length in range(len(mark)) if text.endswith(mark[:length]))


class ChatStreamer(TextStreamer):
    """The answer goes to standard output, and the thinking, dimmed, to standard error."""

    def __init__(self, tokenizer: Any, prompt: torch.Tensor) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=False)
        marks = " ".join((*THINKING_MARKS, *THINKING_MARKS.values()))
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.hidden = {index for index, text in special.items() if text not in marks}
        self.splitter = ThinkingSplitter(tokenizer.decode(prompt[-16:]))
        self.errors = console(stderr=True)
        self.thinking = ""
        self.answer = ""
        self.times: list[float] = []  # at which each token came

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt:
            return super().put(value)
        self.times += [time.perf_counter()] * value.numel()
        shown = [token for token in value.flatten().tolist() if token not in self.hidden]
        if shown:
            super().put(torch.tensor(shown))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        thinking, answer = self.splitter.feed(text, stream_end)
        if not self.thinking:
            thinking = thinking.lstrip()
        if not self.answer:
            answer = answer.lstrip()
        self.thinking += thinking
        if thinking:
            self.errors.out(plain(thinking), style="dim italic", end="")
        if self.thinking and not self.answer and (answer or stream_end):
            self.errors.out("" if self.thinking.endswith("\n") else "\n")
        self.answer += answer
        super().on_finalized_text(plain(answer), stream_end)
