"""`qx quantize`: make a GGUF file, or an EXL3, GPTQ or AWQ checkpoint."""

from __future__ import annotations

import argparse
import sys
import time
from dataclasses import fields
from datetime import timedelta
from pathlib import Path
from typing import Any

from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.checkpoint.settings import Settings
from quant_methods.quantize.ggml.mixes import MIXES
from quant_methods.quantize.recipe import FORMATS, LayerReport, Recipe
from quant_methods.weights.matrices import CODEBOOKS
from qx.cli.arguments import (
    add_mmproj_arguments,
    add_model_arguments,
    add_output_arguments,
    byte_count,
    chosen_mmproj,
    positive_integer,
    resolve_model,
)
from qx.cli.terminal import one_line, size

GRID_OPTIONS = ("bits", "type", "size", "imatrix", "head_bits", "group_size", "sym", "codebook")
QUANTIZING_AGAIN = (
    "rounding a quantized model afresh can erase a small update, and nothing checks for that. "
    "With --adapter alone, the model keeps its format and the result is measured"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_mmproj_arguments(parser)
    add_output_arguments(parser)
    add = parser.add_argument
    add("--format", choices=FORMATS, type=str.lower, help="with --adapter, the default is the model's own")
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
    add(
        "--adapter",
        metavar="PATH",
        help="a PEFT LoRA, or a llama.cpp LoRA file, to merge. With no type or bits, on the model's own grids",
    )
    add("--wider", metavar="T", help="in such a merge, for the adapted tensors: a GGUF type such as Q8_0, or bits")
    add("--min-kept", metavar="F", type=float, help="such a merge fails if it keeps a smaller share (default: 0.9)")
    add("--device", metavar="D", default="cpu", help="where to calibrate (default: cpu)")


class _Log:
    """A line for each layer, or else for each tenth of a stage, with the time left in that stage."""

    stage = ""
    tenths = 0

    def __call__(self, stage: str, done: int, total: int, layer: LayerReport | None) -> None:
        if stage != self.stage:
            self._begin(stage, done, total)
        elif layer or 10 * done // total > self.tenths:
            self.tenths = 10 * done // total
            seconds_each = (time.monotonic() - self.start) / (done - self.done_before)
            left = timedelta(seconds=round(seconds_each * (total - done)))
            line = f"{done / total:4.0%}, {left} left"
            if layer:
                line += f"  {layer.bits:.3g} bits, error {layer.error:6.2%}  {one_line(layer.name)} {layer.note}"
            print(line.rstrip(), file=sys.stderr)

    def _begin(self, stage: str, done: int, total: int) -> None:
        self.stage = stage
        self.start = time.monotonic()
        self.done_before = done
        self.tenths = 0
        resumes = stage == "quantizing" and done
        print(f"qx: resuming at {done / total:.0%}" if resumes else f"qx: {stage}", file=sys.stderr)


def _stored_formats(location: Location, gguf_file: str | None) -> tuple[str, ...]:
    """The names that --format has for the model's own. A dense one has none."""
    if gguf_file:
        return ("gguf",)
    settings = Settings(preview_checkpoint(location, None).quantization)
    layout = settings.get("format", "")
    return (settings.method, layout, f"{settings.method}-{layout}") if settings.values else ()


def _is_merge(args: argparse.Namespace, location: Location, gguf_file: str | None) -> bool:
    if not args.adapter:
        return False
    stored = _stored_formats(location, gguf_file)
    asks_for_grids = args.act_order or any(getattr(args, name) is not None for name in GRID_OPTIONS)
    if not asks_for_grids and (args.format is None or args.format in stored):
        return True
    if stored and args.format:
        print(f"qx: warning: {QUANTIZING_AGAIN}", file=sys.stderr)
    return False


def _merge(args: argparse.Namespace) -> None:
    if args.mmproj:
        raise ValueError("--mmproj does not apply to a merge: the base's projector serves the result as it is")

    from transformers.utils.logging import disable_progress_bar

    from qx.quantizing import merge

    disable_progress_bar()
    names = ("wider", "min_kept", "method", "calibration", "rows", "row_length", "seed", "device", "gguf_file")
    given = _given(args, [*names, "revision", "force", "max_shard_size"])
    result = merge(args.model, args.out, args.adapter, progress=_Log(), **given)
    print(f"wrote {one_line(args.out)}: {len(result.layers)} tensors merged, {size(_size_of(args.out))}")
    print(f"kept {result.kept:.1%} of the update")
    found = result.perplexities
    if found:
        gain = "no clear gain on this text" if found.gain_kept is None else f"{found.gain_kept:.1%} of the gain kept"
        print(f"perplexity: base {found.base:.2f}, adapted {found.adapted:.2f}, merged {found.merged:.2f} ({gain})")


def _given(args: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _size_of(out: Path) -> int:
    return sum(path.stat().st_size for path in (out.glob("model*.safetensors") if out.is_dir() else [out]))


def run(args: argparse.Namespace) -> None:
    location, gguf_file = resolve_model(args)
    if _is_merge(args, location, gguf_file):
        return _merge(args)
    if args.format is None:
        raise ValueError("--format is needed, unless --adapter is merged into a model that keeps its own")
    if args.wider is not None or args.min_kept is not None:
        raise ValueError("--wider and --min-kept apply to merging --adapter with no type or bits")
    recipe = Recipe(**_given(args, [field.name for field in fields(Recipe)]))

    from qx.quantizing import quantize

    if recipe.method != "rtn" and not args.imatrix:  # only calibration loads a model, and this import takes a second
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
    options = ("calibration", "imatrix", "adapter", "device", "gguf_file", "revision", "force", "max_shard_size")
    settings = {name: getattr(args, name) for name in options}
    if recipe.format != "gguf" or args.mmproj:
        settings["mmproj_file"] = chosen_mmproj(args, location, gguf_file)
    reports = quantize(args.model, args.out, recipe, progress=_Log(), **settings)
    layers = f"{len(reports)} layers in " if reports else ""
    print(f"wrote {one_line(args.out)}: {layers}{recipe.type or recipe.format}, {size(_size_of(args.out))}")
    worst = max(reports, key=lambda report: report.error, default=None)
    if worst:
        print(f"largest error: {worst.error:.2%}, in {one_line(worst.name)}")
    noted = [report for report in reports if report.note]
    if noted:
        print(f"{len(noted)} layers have notes, the first: {one_line(noted[0].name)} {noted[0].note}")
