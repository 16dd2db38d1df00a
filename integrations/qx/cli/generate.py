"""`qx generate`: answer one prompt. The answer goes to standard output, and all else to standard error."""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

from qx.cli.arguments import positive_integer
from qx.cli.generating import Generator, add_generating_arguments
from qx.cli.prompt import Message, PromptEncoder, read_image
from qx.cli.terminal import size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", required=True, help="the user's message; - reads standard input")
    parser.add_argument("--max-new-tokens", metavar="N", type=positive_integer, default=256, help="(default: 256)")
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--system", metavar="TEXT", help="a system message")
    framing.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    add_generating_arguments(parser, default_temperature="0, unless --top-k, --top-p or --min-p is given")


def run(args: argparse.Namespace) -> None:
    images = [read_image(path) for path in args.image or ()]
    generator = Generator(args, with_images=bool(images))
    text = sys.stdin.read().removeprefix("\ufeff") if args.prompt == "-" else args.prompt
    encoder = generator.load_encoder()
    inputs = _encode(encoder, Message("user", text, images), args)
    generator.load_model()

    from qx.cli.streaming import PlainStreamer

    prompt_tokens = inputs["input_ids"].shape[1]
    streamer = PlainStreamer(encoder.tokenizer, skip_prompt=True, skip_special_tokens=True)
    room = generator.room_after(prompt_tokens)
    start = time.perf_counter()
    output = generator.generate(inputs, max_new_tokens=room, do_sample=False, streamer=streamer)
    seconds = time.perf_counter() - start
    count = output.shape[1] - prompt_tokens
    memory = size(generator.model.get_memory_footprint())
    print(f"qx: {count} tokens in {seconds:.1f} s ({count / seconds:.1f} a second); weights {memory}", file=sys.stderr)


def _encode(encoder: PromptEncoder, message: Message, args: argparse.Namespace) -> dict[str, Any]:
    if encoder.has_template and not args.raw:
        system = [] if args.system is None else [Message("system", args.system)]
        return encoder.encode_chat([*system, message])
    if args.system is not None:
        raise ValueError(f"--system needs a chat template, and {args.model} has none")
    return encoder.encode_raw(message)
