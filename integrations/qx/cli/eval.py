"""`qx eval`: size and quality of several checkpoints of one model, side by side."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from rich.table import Column, Table

from qx.cli.arguments import positive_integer
from qx.cli.terminal import console, plain, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="a folder, a .gguf file or a Hub id")
    parser.add_argument("--reference", metavar="DENSE", required=True, help="the model that they were made from")
    parser.add_argument(
        "--text", metavar="FILE", type=Path, required=True, help="text or JSON Lines, not calibrated on; - is stdin"
    )
    parser.add_argument("--max-tokens", metavar="N", type=positive_integer, help="(default: the whole text)")
    parser.add_argument("--row-length", metavar="N", type=positive_integer, default=512, help="(default: 512 tokens)")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--plot", metavar="FILE", type=_picture, help="draw KL divergence against bits: .svg, .png, .pdf"
    )


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".svg", ".png", ".pdf") or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a .svg, .png or .pdf file in a folder that exists")
    return Path(text)


def run(args: argparse.Namespace) -> None:
    import torch
    from transformers.utils.logging import disable_progress_bar

    from qx.quantizing import evaluate

    if args.plot:  # before the long part, as matplotlib may be missing
        from qx.quantizing.plot import plot_quality

    disable_progress_bar()
    with console(stderr=True).status("Loading") as status:
        scores = evaluate(
            args.models,
            args.reference,
            args.text,
            row_length=args.row_length,
            max_tokens=args.max_tokens,
            dtype=getattr(torch, args.dtype),
            device=args.device,
            progress=lambda tokens: status.update(f"{tokens:,} tokens"),
        )
    if args.json:
        print(json.dumps([score._asdict() for score in scores], indent=2))
    else:
        figures = (
            Column(name, justify="right", no_wrap=True) for name in ("size", "bits", "perplexity", "KL", "top token")
        )
        table = Table(Column("model", overflow="fold"), *figures, caption=f"{scores[0].tokens:,} tokens", box=None)
        for score in scores:
            quality = f"{score.perplexity:.3f}", f"{score.kl_divergence:.4f}", f"{score.top_token_agreement:.1%}"
            table.add_row(plain(score.model), size(score.size), f"{score.bits:.2f}", *quality)
        console().print(table)
    if args.plot:
        points = [(plain(Path(score.model).name), score.bits, score.kl_divergence) for score in scores[1:]]
        plot_quality({"models": points}, args.plot, f"Against {plain(args.reference)}")
