"""`qx dequantize`, and so `optimum-cli export qx`: any checkpoint as dense safetensors."""

from __future__ import annotations

import argparse
import sys
from importlib.metadata import version

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from qx.cli.arguments import (
    add_mmproj_arguments,
    add_model_arguments,
    add_output_arguments,
    chosen_mmproj,
    resolve_model,
)
from qx.cli.terminal import one_line, progress_bar, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_mmproj_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument("--dtype", choices=FLOAT_DTYPES, help="of the result (default: the checkpoint's)")
    parser.add_argument("--adapter", metavar="PATH", help="a PEFT LoRA, or a llama.cpp LoRA file, to merge")
    parser.add_argument("--device", metavar="D", default="cpu", help="where to dequantize (default: cpu)")


def run(args: argparse.Namespace) -> None:
    location, gguf_file = resolve_model(args)
    mmproj_file = chosen_mmproj(args, location, gguf_file)
    preview = preview_checkpoint(location, gguf_file, mmproj_file=mmproj_file)

    from quant_methods.checkpoint.writing.side_files import adapter_to_merge
    from quant_methods.checkpoint.writing.writer import CheckpointWriter, check_output
    from quant_methods.dense.dequantizing import read_adapter, write_tensors
    from qx.exporting import dense_checkpoint, save_side_files

    check_output(args.out, args.force)
    adapter_path = adapter_to_merge(location, gguf_file, args.adapter)
    adapter = read_adapter(adapter_path, preview.config) if adapter_path else None
    source = preview if location.is_local else open_checkpoint(location, gguf_file, mmproj_file=mmproj_file)
    dense = dense_checkpoint(source, args.dtype, adapter, args.device)
    nbytes = sum(tensor.nbytes for tensor in dense.tensors.values())
    job = {"command": "dequantize", "qx": version("qx-quant"), "file": gguf_file, "dtype": args.dtype}
    with CheckpointWriter(
        args.out,
        sources=[location.require(gguf_file or "config.json").parent, *([adapter.source] if adapter else [])],
        job=job | {"mmproj": mmproj_file},
        nbytes=nbytes,
        force=args.force,
        max_shard_size=args.max_shard_size,
    ) as writer:
        if not writer.is_finished:
            save_side_files(writer, source, location, gguf_file, adapter)
            done = sum(name in writer for name in dense.tensors)
            if done:
                print(f"qx: resuming after {done} of {len(dense.tensors)} tensors", file=sys.stderr)
            with progress_bar("dequantizing") as report:
                write_tensors(dense.tensors, writer, report)
            writer.commit(dense.config)
    print(f"wrote {one_line(args.out)}: {len(dense.tensors)} tensors, {size(nbytes)}, {dense.config['dtype']}")
