"""Single layers, with enough copies that each is read from memory and not from a cache."""

from __future__ import annotations

import ctypes
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import llama_cpp
from benchmarks.cpu.report import Row
from quant_methods.kernels import ops
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import Dense, Grouped
from quant_methods.weights.memory import zeros_on_huge_pages
from quant_methods.weights.packed import PackedWeight
from qx.transformers.modules import PackedLinear
from tests.kernels.weights import E2M1, NORMAL_QUANTILES, random_weight

SHAPE = (8192, 2048)
STREAMED_BYTES = 400_000_000
STREAMED = {
    "4 bits (Q4_0)": (Grouped(*SHAPE, 4, 32, zero=8), 0.85),
    "4 bits (GPTQ)": (Grouped(*SHAPE, 4, 128, zero=None), 0.85),
    "8 bits (Q8_0)": (Grouped(*SHAPE, 8, 32, zero=128), 0.85),
    "dense bfloat16": (Dense(*SHAPE, "bfloat16"), 0.75),
    "2 bits (GPTQ)": (Grouped(*SHAPE, 2, 32, zero=None), 0.6),
    "3 bits (GPTQ)": (Grouped(*SHAPE, 3, 128, zero=None), 0.6),
    "5 bits (Q5_0)": (Grouped(*SHAPE, 5, 32, zero=16), 0.6),
    "6 bits (Q6_K)": (Grouped(*SHAPE, 6, 16, zero=32, scale_span=16, subscale_bits=8), 0.6),
    "NF4": (Grouped(*SHAPE, 4, 64, "float32", table=NORMAL_QUANTILES), 0.6),
    "MXFP4": (Grouped(*SHAPE, 4, 32, "float8_e8m0fnu", table=E2M1), 0.6),
    "NVFP4": (Grouped(*SHAPE, 4, 16, "float8_e4m3fn", table=E2M1), 0.6),
    "FP8": (Grouped(*SHAPE, 8, 128, "float32", table="float8_e4m3fn"), 0.6),
}


def best_seconds(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return [min(times) for times in zip(*([timed(call) for call in calls] for _ in range(rounds)), strict=True)]


class Stream:
    def __init__(self, matrix: Grouped | Dense) -> None:
        weight = random_weight(Part(matrix))
        self.layout = weight.layout
        count = STREAMED_BYTES // weight.layout.nbytes
        self.copies = [PackedWeight.empty(weight.layout).data.copy_(weight.data) for _ in range(count)]

    def product(self, rows: int) -> Callable[[], object]:
        x = torch.randn(rows, SHAPE[1]).bfloat16()
        return lambda: [ops.linear(x, data, self.layout) for data in self.copies]


def readers(threads: int) -> list[Callable[[], object]]:
    command = [
        "cc",
        "-O2",
        "-march=native",
        "-fopenmp",
        "-shared",
        "-fPIC",
        Path(__file__).with_name("read_bandwidth.c"),
    ]
    library = ctypes.CDLL(
        str(llama_cpp.cached("read_bandwidth.so", lambda out: subprocess.check_call([*command, "-o", out])))
    )
    memory = zeros_on_huge_pages(STREAMED_BYTES).fill_(1).numpy()  # as the weights are
    lines = ctypes.c_int64(STREAMED_BYTES // 32)
    return [lambda level=level: library.read_all(memory.ctypes, lines, threads, level) for level in (0, 1, 2)]


def layers(threads: int, rounds: int) -> Iterator[Row]:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    reads = readers(threads)
    for name, (matrix, target) in STREAMED.items():
        stream = Stream(matrix)
        ours, *limits = best_seconds([stream.product(1), *reads], 3 * rounds)
        rates = len(stream.copies) * stream.layout.nbytes / ours / 1e9, STREAMED_BYTES / min(limits) / 1e9
        yield Row(f"One row, {name}", *rates, "GB/s", "reading memory", target)

    stream = Stream(STREAMED["4 bits (Q4_0)"][0])
    four, one = (
        seconds / len(stream.copies) * 1e6 for seconds in best_seconds([stream.product(4), stream.product(1)], rounds)
    )
    yield Row("Four rows, 4 bits", four, one, "µs", "one row", 1.5, lower_is_better=True)
    dense = [torch.randn(SHAPE).bfloat16() for _ in range(3)]
    for rows in 2, 16, 64:
        x = torch.randn(rows, SHAPE[1]).bfloat16()
        ours, theirs = best_seconds([stream.product(rows), lambda x=x: [x @ weight.T for weight in dense]], rounds)
        times = ours / len(stream.copies) * 1e6, theirs / len(dense) * 1e6
        yield Row(f"{rows} rows, 4 bits", *times, "µs", "dense bfloat16", 1.0, lower_is_better=True)
    yield tiny_call(rounds)


def tiny_call(rounds: int) -> Row:
    dense, packed = (torch.nn.Linear(64, 64, bias=False, dtype=torch.bfloat16) for _ in range(2))
    weight, x = random_weight(Part(Grouped(64, 64, 4, 32, zero=8))), torch.randn(1, 1, 64).bfloat16()
    del packed.weight
    packed.__class__ = PackedLinear
    packed.packed, packed.layout, packed.exact = torch.nn.Parameter(weight.data, False), weight.layout, False
    times = best_seconds([lambda layer=layer: [layer(x) for _ in range(1000)] for layer in (packed, dense)], 3 * rounds)
    return Row("A 64 x 64 layer's call", times[0] * 1e3, times[1] * 1e3, "µs", "nn.Linear", 1.0, lower_is_better=True)
