"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import re
from pathlib import Path


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, a .gguf file, a Hub id, or ID:TAG such as :Q4_K_M")
    parser.add_argument("--gguf-file", metavar="NAME", help="which GGUF file, where MODEL holds several")
    parser.add_argument("--revision", help="a branch, tag or commit of a Hub repository")


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--max-shard-size", metavar="S", type=byte_count, default="5GB", help="(default: 5GB)")
    parser.add_argument("--force", action="store_true", help="replace a checkpoint that is already in OUT")


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    count = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not count:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500MB or 2GiB")
    return count


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
