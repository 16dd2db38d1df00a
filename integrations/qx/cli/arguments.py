"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path

from quant_methods.checkpoint.bases import find_model
from quant_methods.checkpoint.gguf.mmproj import NoProjectorError, find_mmproj
from quant_methods.checkpoint.handover import fetch_adapter
from quant_methods.checkpoint.location import Location
from qx.cli.terminal import one_line

MODEL_HELP = "a folder, a .gguf file, a Hub id, ID:Q4_K_M, ID:FILE.gguf, or an adapter's folder"


def add_model_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="+" if several else None, help=MODEL_HELP)
    parser.add_argument("--gguf-file", metavar="NAME", help="which GGUF file, where MODEL holds several")
    parser.add_argument("--revision", help="a branch, tag or commit of a Hub repository")


def resolve_model(args: argparse.Namespace) -> tuple[Location, str | None]:
    """Where MODEL's weights are. If it names an adapter, `args` then name its base, with it as `--adapter`."""
    location, gguf_file, adapter = find_model(args.model, args.gguf_file, revision=args.revision)
    if adapter is None:
        return location, gguf_file
    if args.adapter:
        raise ValueError(f"{args.model} is an adapter already: with --adapter, MODEL is the base")
    args.adapter = str(fetch_adapter(adapter, with_tokenizer=True))
    args.model, args.gguf_file, args.revision = location.root, gguf_file, location.hub_options.get("revision")
    return location, gguf_file


def add_mmproj_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--mmproj", metavar="FILE", help="a GGUF model's projector (default: the one beside it)")
    group.add_argument("--no-mmproj", action="store_true", help="take a GGUF language model without its projector")


def chosen_mmproj(args: argparse.Namespace, location: Location, gguf_file: str | None) -> str | None:
    if args.no_mmproj or not (gguf_file or args.mmproj):
        return None
    try:
        return find_mmproj(location, gguf_file, args.mmproj)
    except NoProjectorError as error:
        for reason in error.reasons:
            print(f"qx: warning: a projector is left out: {one_line(reason)}", file=sys.stderr)
        return None


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--max-shard-size", metavar="S", type=byte_count, default="5GB", help="(default: 5GB)")
    parser.add_argument("--force", action="store_true", help="replace a checkpoint that is already in OUT")


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    count = 0
    if match:
        number, prefix, is_binary = match.groups()
        base = 1024 if is_binary else 1000
        count = int(float(number) * base ** " kmgt".index(prefix or " "))
    if not count:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500MB or 2GiB")
    return count


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def number_between(low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = float(text)
        if not (low <= value <= high and math.isfinite(value)):
            end = "up" if high == math.inf else f"to {high}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {low} {end}")
        return value

    return number
