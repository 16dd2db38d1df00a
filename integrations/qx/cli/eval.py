"""`qx eval`: perplexity and size, and with a reference the KL divergence, of checkpoints of one model."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Column, Table

from qx.cli.arguments import add_model_arguments, positive_integer
from qx.cli.terminal import console, plain, size

if TYPE_CHECKING:
    from qx.quantizing import Score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, several=True)
    parser.add_argument("--adapter", metavar="PATH", help="a PEFT adapter, or a llama.cpp LoRA file, for each MODEL")
    parser.add_argument("--reference", metavar="DENSE", help="the original model, for the KL divergence")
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
    if args.plot and not args.reference:
        raise ValueError("--plot draws the KL divergence, which needs --reference")

    import torch
    from transformers.utils.logging import disable_progress_bar

    from qx.quantizing import evaluate

    if args.plot:  # before the long part, as matplotlib may be missing
        from qx.quantizing.plot import plot_quality

    disable_progress_bar()
    with console(stderr=True).status("Loading") as status:
        scores = evaluate(
            args.model,
            args.reference,
            args.text,
            adapter=args.adapter,
            gguf_file=args.gguf_file,
            revision=args.revision,
            row_length=args.row_length,
            max_tokens=args.max_tokens,
            dtype=getattr(torch, args.dtype),
            device=args.device,
            progress=lambda tokens: status.update(f"{tokens:,} tokens"),
        )
    if args.json:
        print(json.dumps([score._asdict() for score in scores], indent=2))
    else:
        console().print(_table(scores))
    if args.plot:
        points = [(plain(Path(score.model).name), score.bits, score.kl_divergence or 0) for score in scores[1:]]
        plot_quality({"models": points}, args.plot, f"Against {plain(args.reference)}")


def _table(scores: list[Score]) -> Table:
    is_compared = scores[0].kl_divergence is not None
    titles = ["size", "bits", "perplexity"]
    if is_compared:
        titles += ["KL", "top token"]
    figures = [Column(title, justify="right", no_wrap=True) for title in titles]
    table = Table(Column("model", overflow="fold"), *figures, caption=f"{scores[0].tokens:,} tokens", box=None)
    for score in scores:
        cells = [plain(score.model), size(score.size), f"{score.bits:.2f}", f"{score.perplexity:.3f}"]
        if is_compared:
            cells += [f"{score.kl_divergence:.4f}", f"{score.top_token_agreement:.1%}"]
        table.add_row(*cells)
    return table
