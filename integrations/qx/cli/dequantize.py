"""`qx dequantize`, and so `optimum-cli export qx`: any checkpoint as dense safetensors."""

from __future__ import annotations

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.errors import CheckpointError
from quant_methods.export.side_files import TOKENIZER_FILES, copy_side_files
from qx.cli.arguments import add_model_arguments, add_output_arguments
from qx.cli.terminal import one_line, progress_bar, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument("--dtype", choices=FLOAT_DTYPES, help="of the result (default: the checkpoint's)")
    parser.add_argument("--adapter", metavar="PATH", help="a PEFT LoRA, or a llama.cpp LoRA file, to merge")
    parser.add_argument("--device", metavar="D", default="cpu", help="where to dequantize (default: cpu)")


def run(args: argparse.Namespace) -> None:
    location, gguf_file = find_checkpoint(args.model, args.gguf_file, revision=args.revision)
    source = open_checkpoint(location.root, gguf_file, revision=args.revision)

    from quant_methods.export.dense import dense_checkpoint, read_adapter, write_tensors
    from quant_methods.export.writer import CheckpointWriter

    check_device(args.device)
    adapter = read_adapter(args.adapter, source.config) if args.adapter else None
    dense = dense_checkpoint(source, args.dtype, adapter, args.device)
    nbytes = sum(tensor.nbytes for tensor in dense.tensors.values())
    with CheckpointWriter(
        args.out,
        sources=[location.require(gguf_file or "config.json").parent, *([adapter.source] if adapter else [])],
        job={"command": "dequantize", "qx": version("qx-quant"), "file": gguf_file, "dtype": args.dtype},
        nbytes=nbytes,
        force=args.force,
        max_shard_size=args.max_shard_size,
    ) as writer:
        save_side_files(location, gguf_file, writer.side_folder, adapter.source if adapter else None)
        if gguf_file and dense.generation_config:
            writer.write_json("generation_config.json", dense.generation_config)
        if done := sum(name in writer for name in dense.tensors):
            print(f"qx: resuming after {done} of {len(dense.tensors)} tensors", file=sys.stderr)
        with progress_bar("dequantizing") as report:
            write_tensors(dense.tensors, writer, report)
        writer.commit(dense.config)
    print(f"wrote {one_line(args.out)}: {len(dense.tensors)} tensors, {size(nbytes)}, {dense.config['dtype']}")


def save_side_files(location: Location, gguf_file: str | None, folder: Path, adapter: Path | None = None) -> None:
    """The tokenizer, chat template and the like. Those saved with an adapter win, as it was trained with them."""
    if gguf_file is None:
        copy_side_files(location, folder)
    else:
        from qx import load_tokenizer

        try:
            load_tokenizer(location.root, gguf_file=gguf_file, **location.hub_options).save_pretrained(folder)
        except CheckpointError as error:  # the weights are still of use, with the original model's tokenizer
            print(f"qx: warning: no tokenizer is written: {one_line(error)}", file=sys.stderr)
    if adapter is not None and adapter.is_dir():
        copy_side_files(Location(str(adapter)), folder, TOKENIZER_FILES)


def check_device(device: str) -> None:
    import torch

    try:
        torch.ones(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for some absent device
        raise ValueError(f"the device {device} cannot be used: {str(error).splitlines()[0]}") from error
