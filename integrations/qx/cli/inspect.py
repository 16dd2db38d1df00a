"""`qx inspect`: what a checkpoint is, and why it would not load. Only --verify reads tensors or imports torch."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict

from rich.table import Column, Table

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.bases import find_model
from quant_methods.checkpoint.gguf.parts import open_first_header
from quant_methods.checkpoint.handover import check_side_documents
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.errors import CheckpointError
from quant_methods.formats import StoredWeight, find_weights
from quant_methods.inspection.summary import MAX_PROBLEMS, Summary, describe_config, describe_weights
from qx.cli.arguments import add_mmproj_arguments, add_model_arguments, chosen_mmproj
from qx.cli.terminal import console, one_line, progress_bar, size

MAX_ROWS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_mmproj_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--verify", action="store_true", help="also read every quantized tensor, and check its values")


def run(args: argparse.Namespace) -> None:
    summary = Summary(args.model)
    try:
        _examine(summary, args)
    except CheckpointError as error:
        summary.problems.append(str(error))
    if args.json:
        print(json.dumps(asdict(summary) | {"loadable": not summary.problems}, indent=2))
    elif summary.format:
        _show(summary, args.verify)
    if summary.problems:
        raise CheckpointError(summary.problems[0])


def _examine(summary: Summary, args: argparse.Namespace) -> None:
    location, gguf_file, adapter = find_model(args.model, args.gguf_file, revision=args.revision)
    if adapter:
        summary.model = f"{location}:{gguf_file}" if gguf_file else str(location)
        print(f"qx: {one_line(adapter)} is an adapter, and this is its base", file=sys.stderr)
    summary.mmproj = chosen_mmproj(args, location, gguf_file)
    if args.verify:
        checkpoint = open_checkpoint(location, gguf_file, mmproj_file=summary.mmproj)
    else:
        checkpoint = preview_checkpoint(location, gguf_file, 0, summary.mmproj)
    describe_config(summary, checkpoint)
    if gguf_file:
        metadata = open_first_header(location.in_ranges(0), gguf_file).metadata
        if "general.quantized_by" in metadata:
            summary.writer = metadata.text("general.quantized_by")[:200]
    weights = find_weights(checkpoint)
    describe_weights(summary, checkpoint, weights)
    if gguf_file is None:
        check_side_documents(location)
    if args.verify:
        summary.problems += _faults_in_values(list(weights.values()))[:MAX_PROBLEMS]


def _faults_in_values(weights: list[StoredWeight]) -> list[str]:
    faults = []
    with progress_bar("verifying") as report:
        for done, weight in enumerate(weights, 1):
            try:
                weight.load()
            except CheckpointError as error:
                faults.append(str(error))
            report(done, len(weights))
    return faults


def _show(summary: Summary, verified: bool) -> None:
    settings = ", ".join(f"{key}={value!s:.40}" for key, value in summary.settings.items())
    facts = [
        ("model", summary.model),
        *([("mmproj", summary.mmproj)] if summary.mmproj else []),
        ("architecture", summary.architecture or "not recorded"),
        ("format", f"{summary.format} ({settings})" if settings else summary.format),
        ("writer", summary.writer or "not recorded"),
    ]
    if summary.memory_bytes and summary.dense_bytes:
        quantized = summary.quantized_bits_per_weight
        in_layers = f", {quantized:.2f} in the quantized layers" if quantized else ""
        facts += [
            ("parameters", f"{summary.parameters:,}"),
            ("bits a weight", f"{summary.bits_per_weight:.2f} in all{in_layers}"),
            ("memory", f"{size(summary.memory_bytes)} for the weights ({size(summary.dense_bytes)} in 16 bits)"),
        ]
    if summary.cache_bytes_per_token:
        facts.append(("cache", f"{size(1000 * summary.cache_bytes_per_token)} for each 1,000 tokens"))
    facts += [("problem", problem) for problem in summary.problems]
    if not summary.problems:
        unchecked = "" if summary.checked_against_architecture else "; not compared with the architecture's modules"
        facts.append(("problems", f"none in the headers{' or the quantized values' * verified}{unchecked}"))
    for label, text in facts:
        print(f"{label:15}{one_line(text)}")
    if summary.layers:
        print()
        console().print(_table(summary))


def _table(summary: Summary) -> Table:
    numbers = (Column(title, justify="right") for title in ("count", "parameters", "size", "bits"))
    table = Table(Column("layer", overflow="fold"), "format", *numbers, box=None, pad_edge=False)
    for row in summary.layers[:MAX_ROWS]:
        cells = (
            row.kind[:80],
            row.format,
            row.count,
            f"{row.parameters:,}",
            size(row.bytes),
            f"{row.bits_per_weight:.2f}",
        )
        table.add_row(*map(one_line, cells))
    if len(summary.layers) > MAX_ROWS:
        table.caption = f"and {len(summary.layers) - MAX_ROWS} smaller kinds, which --json lists"
    return table
