"""Seconds to read and repack a billion weights in each format, beside the time to read the same bytes alone."""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch
from safetensors.torch import save_file

from quant_methods.checkpoint import Checkpoint
from quant_methods.checkpoint.contents import QX_FORMAT
from quant_methods.checkpoint.shards import read_header
from quant_methods.formats import find_weights
from quant_methods.formats.awq import awq_tensors
from quant_methods.formats.ggml import TYPES
from quant_methods.formats.gptq import gptq_tensors

ROWS, COLUMNS, GROUP = 8192, 2048, 128


def layers(names):
    """Each format's name, config, and the tensors of one layer."""
    codes, scales = torch.randint(0, 16, (ROWS, COLUMNS), dtype=torch.uint8), torch.rand(ROWS, COLUMNS // GROUP).half()
    zeros, groups = codes[:, : COLUMNS // GROUP], torch.arange(COLUMNS) // GROUP
    for name in names:
        if name in TYPES:  # small bytes make every scale finite
            blocks = torch.randint(
                0, 16, (ROWS, COLUMNS // TYPES[name].weights * TYPES[name].nbytes), dtype=torch.uint8
            )
            yield name, QX_FORMAT, {name: blocks}
        elif name == "awq":
            yield name, {"quant_method": "awq"}, awq_tensors(codes, scales, zeros)
        else:
            g_idx = groups[torch.randperm(COLUMNS)] if name == "act-order" else groups
            yield name, {"quant_method": "gptq"}, gptq_tensors(codes, scales, zeros, g_idx, 4)


def seconds_a_billion(action, repeats):
    best = float("inf")
    for _ in range(repeats):
        start = time.process_time()
        action()
        best = min(best, time.process_time() - start)
    return best * 1e9 / (ROWS * COLUMNS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["q4_0", "q4_k", "q6_k", "q8_0", "gptq", "act-order", "awq"]
    parser.add_argument("formats", nargs="*", default=usual, help="gptq, act-order, awq, or ggml type names")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Format | Read, CPU s | Read and repack, CPU s | Reader's scratch, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, config, tensors in layers(arguments.formats):
            path = Path(folder, f"{name}.safetensors")
            save_file({f"layer.{suffix}": tensor for suffix, tensor in tensors.items()}, path)
            stored = find_weights(Checkpoint({}, config, read_header(path)))["layer"]
            reading, loading = (
                seconds_a_billion(action, arguments.repeats) for action in (path.read_bytes, stored.load)
            )
            tracemalloc.start()
            stored.load()
            scratch = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            print(f"| {name} | {reading:.2f} | {loading:.2f} | {scratch:.1f} |")


if __name__ == "__main__":
    main()
