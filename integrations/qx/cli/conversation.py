"""The messages of a chat, and the key-value cache that is kept between its turns."""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple

import torch
from transformers import Cache, DynamicLayer, StoppingCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from qx.cli.generating import Generator
from qx.cli.prompt import Message, text_inputs
from qx.cli.streaming import ChatStreamer

CACHE_NAME = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"  # by release
REPLY_ROOM = 1024  # old turns are dropped to leave this many tokens, or a quarter of a smaller context
_KEEPING_CACHE = {"use_cache": True, "cache_implementation": None, "return_dict_in_generate": True}


class Speed(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    seconds_to_first: float
    new_tokens: int
    tokens_a_second: float | None  # after the first


class Prefix(NamedTuple):
    """Tokens that the model has read, and transformers' cache of them."""

    tokens: list[int]
    cache: Any


NOTHING = Prefix([], None)


class _StopWhen(StoppingCriteria):
    def __init__(self, is_stopped: Callable[[], bool]) -> None:
        self.is_stopped = is_stopped

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return torch.full((len(input_ids),), self.is_stopped(), device=input_ids.device)


class Conversation:
    """Each turn renders all messages again, as templates may rewrite earlier ones, and reads only what has changed."""

    def __init__(self, generator: Generator, system: str | None) -> None:
        self.generator = generator
        self.system = system
        # transformers' speculative decoding would read the whole prompt again, on top of a filled cache.
        self.keeps_cache = not generator.is_speculative and _continues_from_cache(generator.model)
        self.needs_snapshots = False
        self.clear()

    def clear(self) -> None:
        self.messages: list[Message] = []
        self.drop_cache()

    def drop_cache(self) -> None:
        self.latest = NOTHING
        self.snapshot = NOTHING  # up to the end of the user's last message

    def reply(self, message: Message, is_stopped: Callable[[], bool]) -> Speed:
        """Print the model's reply. If that fails, the conversation is as it was."""
        messages, inputs = self._fit([*self.messages, message])
        tokens = inputs["input_ids"][0].tolist()
        room = self.generator.room_after(len(tokens))
        start = time.perf_counter()
        prefix = NOTHING if message.images else self._reusable(tokens)
        cached_tokens = len(prefix.tokens)
        self.drop_cache()  # the cache changes in place, and an error would leave it unknown
        if self.needs_snapshots:
            prefix = self._take_snapshot(messages, tokens, prefix)

        streamer = ChatStreamer(self.generator.encoder.tokenizer, inputs["input_ids"][0])
        stops = StoppingCriteriaList([_StopWhen(is_stopped)])
        latest = self._continue(prefix, inputs, max_new_tokens=room, streamer=streamer, stopping_criteria=stops)
        self.latest = latest if self.keeps_cache else NOTHING
        self.messages = [*messages, Message("assistant", streamer.answer)]

        first, last = streamer.times[0], streamer.times[-1]
        later_tokens = sum(moment > first for moment in streamer.times)
        rate = later_tokens / (last - first) if later_tokens else None
        return Speed(len(tokens), cached_tokens, first - start, len(streamer.times), rate)

    def _encode(self, messages: list[Message], add_generation_prompt: bool = True) -> dict[str, Any]:
        system = [] if self.system is None else [Message("system", self.system)]
        return self.generator.encoder.encode_chat([*system, *messages], add_generation_prompt)

    def _fit(self, messages: list[Message]) -> tuple[list[Message], dict[str, Any]]:
        """The latest messages that leave room for a reply, and their inputs."""
        context = self.generator.context_length
        limit = context - min(REPLY_ROOM, context // 4, self.generator.args.max_new_tokens or REPLY_ROOM)
        kept, inputs = messages, self._encode(messages)
        while inputs["input_ids"].shape[1] > limit and len(kept) > 1:
            kept = kept[2:]
            inputs = self._encode(kept)
        if len(kept) < len(messages) and inputs["input_ids"].shape[1] < context:
            print(f"qx: the context is full: {len(messages) - len(kept)} old messages are dropped", file=sys.stderr)
            self.drop_cache()  # other pictures may now have the places of those that it holds
        return kept, inputs

    def _reusable(self, tokens: list[int]) -> Prefix:
        """The longest start of the prompt that a cache holds. The last token is left for the model to read."""
        shared = _shared_length(self.latest.tokens, tokens[:-1])
        surplus = len(self.latest.tokens) - shared
        if not surplus:
            prefix = self.latest
        elif not _holds_every_token(self.latest.cache):
            self.needs_snapshots = True
            fits = _shared_length(self.snapshot.tokens, tokens[:-1]) == len(self.snapshot.tokens)
            prefix = self.snapshot if fits else NOTHING
        else:
            self.latest.cache.crop(-surplus)
            prefix = Prefix(tokens[:shared], self.latest.cache)
        image_token = getattr(self.generator.model.config, "image_token_id", None)
        return prefix if prefix.tokens and image_token not in tokens[len(prefix.tokens) :] else NOTHING

    def _take_snapshot(self, messages: list[Message], tokens: list[int], prefix: Prefix) -> Prefix:
        """A recurrent state or a sliding window cannot go back, as it must once the template drops the thinking."""
        inputs = self._encode(messages, add_generation_prompt=False)
        history = inputs["input_ids"][0].tolist()
        if len(history) <= len(prefix.tokens) or _shared_length(history, tokens[:-1]) < len(history):
            return prefix
        self.snapshot = self._continue(prefix, inputs, max_new_tokens=1)
        return copy.deepcopy(self.snapshot)

    def _continue(self, prefix: Prefix, inputs: dict[str, Any], **options: Any) -> Prefix:
        if prefix.cache is not None:
            inputs = text_inputs(inputs)  # it holds the pictures
            options[CACHE_NAME] = prefix.cache
        output = self.generator.generate(inputs, **options, **_KEEPING_CACHE)
        return Prefix(output.sequences[0, :-1].tolist(), output.get(CACHE_NAME))


def _continues_from_cache(model: Any) -> bool:
    """By trial. Given several new tokens, some recurrent layers, such as Mamba's, silently start from no state."""
    if CACHE_NAME not in signature(model.forward).parameters:
        return False

    def read(count: int, **options: Any) -> Any:
        ids = torch.arange(10, 10 + count, device=model.device)[None]
        options |= {"max_new_tokens": 1, "do_sample": False, "num_beams": 1, "output_logits": True}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options, **_KEEPING_CACHE)

    cache = read(8).get(CACHE_NAME)
    if not isinstance(cache, Cache):
        return False
    if _holds_every_token(cache):
        return True
    wanted = read(10).logits[0]  # in between, which upsets a state that is kept outside the cache
    continued = read(10, **{CACHE_NAME: cache}).logits[0]
    error = (continued - wanted).norm() / (wanted - wanted.mean()).norm()
    return bool(error < (1e-3 if model.dtype == torch.float32 else 0.05))


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _holds_every_token(cache: Any) -> bool:
    """Whether it has nothing but a key and a value for each token, and so can be cut short anywhere."""
    return type(cache).crop is Cache.crop and all(type(layer).crop is DynamicLayer.crop for layer in cache.layers)
