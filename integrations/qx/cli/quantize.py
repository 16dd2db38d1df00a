"""`qx quantize`: make a GGUF file, or an EXL3, GPTQ or AWQ checkpoint."""

from __future__ import annotations

import argparse
import sys
import time
from dataclasses import fields
from datetime import timedelta
from pathlib import Path

from quant_methods.quantize.ggml.mixes import MIXES
from quant_methods.quantize.layer import LayerReport
from quant_methods.quantize.recipe import FORMATS, Recipe
from quant_methods.weights.matrices import CODEBOOKS
from qx.cli.arguments import add_model_arguments, add_output_arguments, byte_count, positive_integer
from qx.cli.terminal import one_line, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_output_arguments(parser)
    add = parser.add_argument
    add("--format", choices=FORMATS, required=True, type=str.lower)
    add("--bits", metavar="B", type=float, help="EXL3: any average from 1 to 8; GPTQ: 2, 3, 4, 8; AWQ: 4 (default: 4)")
    add("--type", metavar="T", help=f"GGUF: {', '.join(MIXES)}")
    add(
        "--size", metavar="S", type=byte_count, help="GGUF: the types that best fill a file of this size, such as 4.5GB"
    )
    add("--method", choices=("rtn", "gptq"), help="rtn needs no calibration; gptq folds no channel scales into a GGUF")
    add("--imatrix", metavar="FILE", type=Path, help="GGUF: llama.cpp's importance matrix, in place of calibration")
    add("--head-bits", metavar="B", type=int, help="16 keeps it dense (default: 6 for an untied EXL3 head, else 16)")
    add("--group-size", metavar="G", type=int, help="-1 for whole rows (default: the first of 128, 64, 32 that fits)")
    add("--sym", action=argparse.BooleanOptionalAction, help="symmetric grids (default: for GPTQ, and not for AWQ)")
    add("--act-order", action="store_true", help="GPTQ: form groups in order of importance")
    add("--codebook", choices=CODEBOOKS, help="EXL3 (default: mul1)")
    add("--calibration", metavar="FILE", type=Path, help="text to calibrate on (default: the model writes its own)")
    add("--rows", metavar="N", type=positive_integer, help="of calibration tokens (default: by the model's width)")
    add("--row-length", metavar="N", type=positive_integer, help=f"(default: {Recipe.row_length} tokens)")
    add("--seed", type=int, help="(default: 0)")
    add("--adapter", metavar="PATH", help="a PEFT LoRA, or a llama.cpp LoRA file, to merge first")
    add("--device", metavar="D", default="cpu", help="where to calibrate (default: cpu)")


class _Log:
    """A line for each layer, or else for each tenth of a stage, with the time left in that stage."""

    stage = ""

    def __call__(self, stage: str, done: int, total: int, layer: LayerReport | None) -> None:
        if stage != self.stage:
            self.stage, self.start, self.done_before, self.tenths = stage, time.monotonic(), done, 0
            resumes = stage == "quantizing" and done
            print(f"qx: resuming at {done / total:.0%}" if resumes else f"qx: {stage}", file=sys.stderr)
        elif layer or 10 * done // total > self.tenths:
            self.tenths = 10 * done // total
            left = timedelta(
                seconds=round((time.monotonic() - self.start) * (total - done) / (done - self.done_before))
            )
            text = (
                f"{layer.bits:.3g} bits, error {layer.error:6.2%}  {one_line(layer.name)} {layer.note}" if layer else ""
            )
            print(f"{done / total:4.0%}, {left} left  {text}".rstrip(), file=sys.stderr)


def run(args: argparse.Namespace) -> None:
    recipe = Recipe(**{f.name: value for f in fields(Recipe) if (value := getattr(args, f.name)) is not None})

    from transformers.utils.logging import disable_progress_bar

    from qx.quantizing import quantize

    disable_progress_bar()
    options = ("calibration", "imatrix", "adapter", "device", "gguf_file", "revision", "force", "max_shard_size")
    reports = quantize(args.model, args.out, recipe, progress=_Log(), **{name: getattr(args, name) for name in options})
    files = [args.out] if recipe.format == "gguf" else args.out.glob("model*.safetensors")
    nbytes = sum(path.stat().st_size for path in files)
    layers = f"{len(reports)} layers in " if reports else ""
    print(f"wrote {one_line(args.out)}: {layers}{recipe.type or recipe.format}, {size(nbytes)}")
    if worst := max(reports, key=lambda report: report.error, default=None):
        print(f"largest error: {worst.error:.2%}, in {one_line(worst.name)}")
    if noted := [report for report in reports if report.note]:
        print(f"{len(noted)} layers have notes, the first: {one_line(noted[0].name)} {noted[0].note}")
