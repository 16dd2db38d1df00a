"""`qx generate`: answer one prompt. The answer goes to standard output, and all else to standard error."""

from __future__ import annotations

import argparse
import math
import sys
import time
from pathlib import Path
from typing import Any

from quant_methods.checkpoint import find_checkpoint
from quant_methods.checkpoint.gguf.mmproj import find_mmproj
from quant_methods.checkpoint.handover import fetch_adapter
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from qx.cli.arguments import add_model_arguments, positive_integer
from qx.cli.prompt import encode_text, encode_with_images, read_image
from qx.cli.terminal import plain, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompt", metavar="TEXT", required=True, help="the user's message; - reads standard input")
    parser.add_argument("--image", metavar="FILE", type=Path, action="append", help="a picture; repeat it for more")
    parser.add_argument("--mmproj", metavar="FILE", help="a GGUF model's projector (default: the one beside it)")
    parser.add_argument("--max-new-tokens", metavar="N", type=positive_integer, default=256, help="(default: 256)")
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--system", metavar="TEXT", help="a system message")
    framing.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    parser.add_argument("--temperature", metavar="T", type=_temperature, default=0, help="(default: 0, greedy)")
    parser.add_argument("--seed", metavar="N", type=int, help="for sampling")
    parser.add_argument("--adapter", metavar="PATH", help="a PEFT adapter, or a llama.cpp LoRA file")
    parser.add_argument("--dtype", choices=FLOAT_DTYPES, help="of activations (default: the checkpoint's)")
    parser.add_argument("--device", metavar="D", default="cpu", help="such as cuda, or auto (default: cpu)")
    parser.add_argument("--exact", action="store_true", help="never round 16-bit activations to int8")


def run(args: argparse.Namespace) -> None:
    images = [read_image(path) for path in args.image or ()]
    location, gguf_file = find_checkpoint(args.model, args.gguf_file, revision=args.revision)
    mmproj_file = find_mmproj(location, gguf_file, args.mmproj) if args.mmproj or (images and gguf_file) else None
    # A damaged one fails before the slow imports.
    config = preview_checkpoint(location, gguf_file, mmproj_file=mmproj_file).config
    if images and "vision_config" not in config:
        raise ValueError(f"{args.model} takes no images: its config.json has no vision_config")
    adapter = fetch_adapter(args.adapter) if args.adapter else None

    import torch
    from transformers import BatchFeature, TextStreamer
    from transformers.utils import logging

    from qx import QxConfig, load_processor, load_tokenizer

    class PlainStreamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(plain(text), stream_end)

    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    if images:
        processor = load_processor(location, gguf_file=gguf_file, mmproj_file=mmproj_file)
        tokenizer, inputs = processor.tokenizer, encode_with_images(processor, args, images)
    else:
        tokenizer = load_tokenizer(location, gguf_file=gguf_file)
        inputs = encode_text(tokenizer, args)
    model = _auto_class(config, bool(images or mmproj_file)).from_pretrained(
        location,
        gguf_file=gguf_file,
        mmproj_file=mmproj_file,
        quantization_config=QxConfig(exact=args.exact),
        dtype=args.dtype or "auto",
        device_map=args.device,
        trust_remote_code=False,
    )
    if adapter:
        model.load_adapter(str(adapter))
    if args.seed is not None:
        torch.manual_seed(args.seed)
    prompt_tokens = inputs["input_ids"].shape[1]
    room = getattr(model.config.get_text_config(), "max_position_embeddings", math.inf) - prompt_tokens
    if room < 1:
        raise ValueError(f"the prompt has {prompt_tokens} tokens, and the model holds {prompt_tokens + room} in all")

    start = time.perf_counter()
    output = model.generate(
        **BatchFeature(dict(inputs)).to(model.device, model.dtype),
        **({"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}),
        max_new_tokens=min(args.max_new_tokens, room),
        num_beams=1,
        streamer=PlainStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )
    count, seconds = output.shape[1] - prompt_tokens, time.perf_counter() - start
    memory = size(model.get_memory_footprint())
    print(f"qx: {count} tokens in {seconds:.1f} s ({count / seconds:.1f} a second); weights {memory}", file=sys.stderr)


def _auto_class(config: dict[str, Any], needs_tower: bool) -> Any:
    """Many image models have no class for their text alone."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    is_whole = "vision_config" in config and config.get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForImageTextToText if needs_tower or is_whole else AutoModelForCausalLM


def _temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)
