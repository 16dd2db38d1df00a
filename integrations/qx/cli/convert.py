"""`qx convert`: repack a quantized checkpoint in another format."""

from __future__ import annotations

import argparse

from quant_methods.quantize.schemes import CONVERTED_FORMATS
from qx.cli.arguments import add_model_arguments, add_output_arguments
from qx.cli.terminal import one_line, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument(
        "--format", choices=CONVERTED_FORMATS, required=True, type=str.lower, help="with gguf, OUT is a file"
    )
    parser.add_argument("--round-offsets", action="store_true", help="accept 16-bit offsets in MLX and AWQ's GEMV_FAST")
    parser.add_argument("--base", metavar="PATH", help="an adapter's base, if not the one that its config names")


def run(args: argparse.Namespace) -> None:
    from quant_methods.quantize.convert import convert

    options = ("round_offsets", "base", "gguf_file", "revision", "force", "max_shard_size")
    with progress_bar("converting") as report:
        convert(args.model, args.out, args.format, progress=report, **{name: getattr(args, name) for name in options})
    print(f"wrote {one_line(args.out)}: {args.format}")
