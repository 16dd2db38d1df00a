"""`qx dequantize` beside gptqmodel's `dequantize_model` on the 1B shape, and its peak memory at ten times the size.

python -m benchmarks.dequantize [--repeats N] [--model FOLDER]
"""

from __future__ import annotations

import argparse
import math
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import llama_cpp, models
from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.writing.writer import CheckpointWriter
from quant_methods.dense.dequantizing import dense_checkpoint, write_tensors

PEER_PYTHON = Path(__file__).parents[1] / ".venv-gptqmodel" / "bin" / "python"
# Each is set-up, then the conversion of argv[1] into argv[2].
QX = (
    "import quant_methods.dense.dequantizing\nfrom qx.cli import main",
    "assert main(['dequantize', *sys.argv[1:], '--dtype', 'bfloat16']) == 0",
)
PEER = "from gptqmodel.utils.model_dequant import dequantize_model", "dequantize_model(*sys.argv[1:])"
# VmHWM, since ru_maxrss starts from the parent's.
MEASURED = """
import re, sys, time
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
{}
before, start = peak(), time.perf_counter()
{}
print("measured", time.perf_counter() - start, before, peak())
"""


class Run(NamedTuple):
    seconds: float  # of the whole process
    converting: float  # without imports
    idle_bytes: int  # peak memory after imports
    peak_bytes: int


def convert(source: Path, out: Path, python: str | Path = sys.executable, code: tuple[str, str] = QX) -> Run:
    start = time.perf_counter()
    result = subprocess.run([python, "-c", MEASURED.format(*code), source, out], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if not (figures := re.search(r"measured (\S+) (\d+) (\d+)", result.stdout)):
        raise RuntimeError(f"converting {source} failed:\n{result.stderr}")
    shutil.rmtree(out)
    return Run(seconds, float(figures[1]), int(figures[2]), int(figures[3]))


def with_layers(source: Path, count: int, out: Path) -> Path:
    """A copy of a checkpoint whose first layer is repeated."""
    checkpoint = open_checkpoint(source)
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if ".layers." not in name}
    first = {name: tensor for name, tensor in checkpoint.tensors.items() if ".layers.0." in name}
    for index in range(count):
        tensors |= {name.replace(".layers.0.", f".layers.{index}."): tensor for name, tensor in first.items()}
    with CheckpointWriter(out, sources=[source], job={}, nbytes=sum(t.nbytes for t in tensors.values())) as writer:
        write_tensors(tensors, writer, lambda done, total: None)
        writer.commit(checkpoint.config | {"num_hidden_layers": count})
    return out


def dense_sizes(source: Path) -> list[int]:
    return [tensor.nbytes for tensor in dense_checkpoint(open_checkpoint(source), "bfloat16").tensors.values()]


def tenfold(source: Path, scratch: Path) -> tuple[Path, Path]:
    """The model with one layer, and with enough layers to be ten times as large."""
    small, double = (with_layers(source, count, scratch / f"{count}-layers") for count in (1, 2))
    size = sum(dense_sizes(small))
    return small, with_layers(source, 1 + math.ceil(9 * size / (sum(dense_sizes(double)) - size)), scratch / "tenfold")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", type=Path, help="a GPTQ checkpoint, in place of the 1B shape")
    args = parser.parse_args()
    source = args.model or models.gptq_1b()
    cases = {"gptqmodel, GPTQ": (source, PEER_PYTHON, PEER), "qx, GPTQ": (source, sys.executable, QX)}
    if not args.model:
        cases["qx, GGUF Q4_K_M"] = models.gguf_1b("Q4_K_M"), sys.executable, QX

    llama_cpp.cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=llama_cpp.cache_root()) as scratch:
        out = Path(scratch, "out")
        runs: dict[str, list[Run]] = {name: [] for name in cases}
        for _ in range(args.repeats):  # interleaved, as the machine's speed drifts
            for name, (path, python, code) in cases.items():
                runs[name].append(convert(path, out, python, code))
        peer = min(runs["gptqmodel, GPTQ"])
        print("| To bfloat16 | Seconds | Of the peer's | Without imports | Of the peer's | Peak MB |")
        print("|---|---|---|---|---|---|")
        for name, best in ((name, min(found)) for name, found in runs.items()):
            print(
                f"| {name} | {best.seconds:.1f} | {best.seconds / peer.seconds:.2f} | {best.converting:.1f} "
                f"| {best.converting / peer.converting:.2f} | {best.peak_bytes / 1e6:.0f} |"
            )

        print("\n| Dense model, MB | Largest tensor, MB | Peak MB | Of which imports |\n|---|---|---|---|")
        for path in tenfold(source, Path(scratch)):
            sizes, run = dense_sizes(path), convert(path, out)
            figures = sum(sizes), max(sizes), run.peak_bytes, run.idle_bytes
            print(f"| {' | '.join(f'{figure / 1e6:.0f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
