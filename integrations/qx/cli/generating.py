"""What `qx generate` and `qx chat` share: their arguments, loading the model, and the options of its `generate`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from quant_methods.checkpoint.bases import find_model
from quant_methods.checkpoint.gguf.mmproj import find_mmproj
from quant_methods.checkpoint.handover import fetch_adapter
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from qx.cli.arguments import add_model_arguments, number_between, positive_integer, resolve_model, whole_number
from qx.cli.prompt import PromptEncoder

LOOKUP_TOKENS = 5
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p")


def add_generating_arguments(parser: argparse.ArgumentParser, default_temperature: str) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--adapter", metavar="PATH", help="a PEFT adapter, or a llama.cpp LoRA file")
    add("--image", metavar="FILE", type=Path, action="append", help="a picture; repeat it for more")
    add("--mmproj", metavar="FILE", help="a GGUF model's projector (default: the one beside it)")
    add("--think", action=argparse.BooleanOptionalAction, help="where the chat template offers the choice")
    add("--dtype", choices=FLOAT_DTYPES, help="of activations (default: the checkpoint's)")
    add("--device", metavar="D", default="cpu", help="such as cuda, or auto (default: cpu)")
    add("--exact", action="store_true", help="never round 16-bit activations to int8")

    add = parser.add_argument_group("sampling", "What is not given is the model's own setting.").add_argument
    add("--temperature", metavar="T", type=number_between(0), help=f"0 is greedy (default: {default_temperature})")
    add("--top-k", metavar="K", type=whole_number, help="sample among the K likeliest tokens; 0 is all")
    add("--top-p", metavar="P", type=number_between(0, 1), help="among the likeliest that add up to P")
    add("--min-p", metavar="P", type=number_between(0, 1), help="among those at least P times as likely as the first")
    add("--repetition-penalty", metavar="R", type=number_between(0.01), help="1 is none")
    add("--seed", metavar="N", type=int, help="makes sampling repeatable")

    group = parser.add_argument_group("speculative decoding", "The model checks several guessed tokens in one step.")
    guesser = group.add_mutually_exclusive_group()
    guesser.add_argument("--prompt-lookup", action="store_true", help="guess from the prompt, as suits editing")
    guesser.add_argument("--draft", metavar="MODEL", help="guess with this smaller model")
    group.add_argument("--draft-tokens", metavar="N", type=positive_integer, help="the most to guess in one step")


class Generator:
    """The model that the arguments name. A damaged one fails here, before `load` does the slow imports."""

    model: Any
    encoder: PromptEncoder

    def __init__(self, args: argparse.Namespace, with_images: bool) -> None:
        self.is_speculative = bool(args.prompt_lookup or args.draft)
        if args.draft_tokens and not self.is_speculative:
            raise ValueError("--draft-tokens needs --prompt-lookup or --draft")
        if with_images and self.is_speculative:
            raise ValueError("--prompt-lookup and --draft take no images")
        self.args = args
        self.with_images = with_images
        self.location, self.gguf_file = resolve_model(args)
        needs_mmproj = args.mmproj or (with_images and self.gguf_file)
        self.mmproj_file = find_mmproj(self.location, self.gguf_file, args.mmproj) if needs_mmproj else None
        self.config = preview_checkpoint(self.location, self.gguf_file, mmproj_file=self.mmproj_file).config
        if with_images and "vision_config" not in self.config:
            raise ValueError(f"{args.model} takes no images: its config.json has no vision_config")
        self.adapter = fetch_adapter(args.adapter, with_tokenizer=True) if args.adapter else None
        self.draft = find_model(args.draft) if args.draft else None
        self.assistant: dict[str, Any] = {}

    def load_encoder(self) -> PromptEncoder:
        from qx import load_processor, load_tokenizer

        processor: Any = None
        if self.with_images:
            processor = load_processor(self.location, gguf_file=self.gguf_file, mmproj_file=self.mmproj_file)
            tokenizer = processor.tokenizer
        else:
            tokenizer = load_tokenizer(self.location, gguf_file=self.gguf_file)
        template = self.adapter and self.adapter / "chat_template.jinja"
        if template and template.is_file():  # the one that it was trained with
            (processor or tokenizer).chat_template = template.read_text(encoding="utf-8")
        self.encoder = PromptEncoder(self.args.model, tokenizer, processor, self.args.think)
        return self.encoder

    def load_model(self) -> None:
        import torch
        from transformers.utils import logging

        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        auto_class = _auto_class(self.config, self.with_images or bool(self.mmproj_file))
        self.model = self._from_pretrained(auto_class, self.location, self.gguf_file, self.mmproj_file)
        if self.adapter:
            self.model.load_adapter(str(self.adapter))
        if self.draft:
            self.assistant = self._load_draft(*self.draft)
        if self.args.seed is not None:
            torch.manual_seed(self.args.seed)

    @property
    def context_length(self) -> int:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize

    def room_after(self, prompt_tokens: int) -> int:
        """The most tokens that a reply may have."""
        room = self.context_length - prompt_tokens
        if room < 1:
            raise ValueError(f"the prompt has {prompt_tokens} tokens, and the model holds {self.context_length} in all")
        return min(room, self.args.max_new_tokens or room)

    def generate(self, inputs: dict[str, Any], **options: Any) -> Any:
        """The model's `generate`. The arguments override `options`, and those the model's own settings."""
        from transformers import BatchFeature

        args = self.args
        options |= _sampling_options(args) | self.assistant
        if args.prompt_lookup:
            options["prompt_lookup_num_tokens"] = args.draft_tokens or LOOKUP_TOKENS
        placed = BatchFeature(inputs).to(self.model.device, self.model.dtype)
        return self.model.generate(**placed, **options, num_beams=1, num_return_sequences=1)

    def _from_pretrained(self, auto_class: Any, location: Location, gguf_file: str | None, mmproj: str | None) -> Any:
        from qx import QxConfig

        return auto_class.from_pretrained(
            location,
            gguf_file=gguf_file,
            mmproj_file=mmproj,
            quantization_config=QxConfig(exact=self.args.exact),
            dtype=self.args.dtype or "auto",
            device_map=self.args.device,
            trust_remote_code=False,
        )

    def _load_draft(self, location: Location, gguf_file: str | None, adapter: Location | None) -> dict[str, Any]:
        """The options of `generate` that put it to use."""
        from qx import load_tokenizer

        auto_class = _auto_class(preview_checkpoint(location, gguf_file).config, needs_tower=False)
        draft = self._from_pretrained(auto_class, location, gguf_file, None)
        if adapter:
            draft.load_adapter(str(fetch_adapter(adapter)))
        if self.args.draft_tokens:
            draft.generation_config.num_assistant_tokens = self.args.draft_tokens
        options = {"assistant_model": draft}
        if draft.config.get_text_config().vocab_size != self.model.config.get_text_config().vocab_size:
            options["tokenizer"] = self.encoder.tokenizer
            options["assistant_tokenizer"] = load_tokenizer(location, gguf_file=gguf_file)
        return options


def _sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """Any setting of sampling turns it on, unless the temperature is 0."""
    options = {name: getattr(args, name) for name in SAMPLING_OPTIONS if getattr(args, name) is not None}
    if args.temperature == 0:
        options = {"do_sample": False}
    elif options:
        options["do_sample"] = True
    if args.repetition_penalty is not None:
        options["repetition_penalty"] = args.repetition_penalty
    return options


def _auto_class(config: dict[str, Any], needs_tower: bool) -> Any:
    """Many image models have no class for their text alone."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    is_whole = "vision_config" in config and config.get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForImageTextToText if needs_tower or is_whole else AutoModelForCausalLM
