"""For the commands that take a GGUF model together with its mmproj file, if it has one."""

from __future__ import annotations

import argparse
import sys

from quant_methods.checkpoint.gguf.mmproj import NoProjectorError, find_mmproj
from quant_methods.checkpoint.location import Location
from qx.cli.terminal import one_line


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
