"""Timing the kernels on the layers of an 8B model, beside other libraries' in the same run.

A figure is the time of one transformer layer's four products, replayed in a CUDA graph over enough copies of the
weights that none stays in the L2 cache.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import triton.testing
from torch import Tensor

from quant_methods.kernels import ops, reference
from quant_methods.kernels.samples import DISTINCT_ROWS, sample_weight
from quant_methods.kernels.triton import multiplying
from quant_methods.weights.matrices import ceil_div

Product = Callable[[Tensor], Tensor]
Shapes = Sequence[tuple[int, int]]  # outputs and inputs

LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # of Llama 3.1 8B
ROTATED_BYTES = 256 << 20
LORA_RANK = 16
DENSE, INT4 = "dense bfloat16", "torch int4"
# The speed-up over dense bfloat16 that is wanted of an H100.
DECODE_TARGETS = {"4-bit g128": 2.5, "Q4_K": 2.2, "NF4": 2.2, "MXFP4": 2.2, "NVFP4": 2.2, "EXL3 4 bits": 1.8}
PREFILL_TARGET = 0.85


def table(device: torch.device, layers: Shapes, counts: Sequence[int], names: Sequence[str]) -> Iterator[str]:
    """Lines of Markdown, as they are measured. `names` are samples, or INT4."""
    yield "| Rows | Kernel | Microseconds | Against dense | Target on an H100 |"
    yield "|---|---|---|---|---|"
    for count in counts:
        dense = _layer_time(DENSE, device, layers, count)
        yield f"| {count} | {DENSE} | {dense:.1f} | 1.00 | |"
        for name in names if count <= 128 else [name for name in names if name != INT4]:
            total, target = _layer_time(name, device, layers, count), ""
            if name in DECODE_TARGETS and not 16 < count < 512:
                target = str(DECODE_TARGETS[name] if count <= 16 else PREFILL_TARGET)
            yield f"| {count} | {name} | {total:.1f} | {dense / total:.2f} | {target} |"


def lora_step_time(make_base: Callable[[int, int], Product], device: torch.device, layers: Shapes, rows: int) -> float:
    """Microseconds for the forward and backward passes through a frozen product and its adapter, for each layer."""
    total = 0.0
    for outputs, inputs in layers:
        shapes = (rows, inputs), (inputs, LORA_RANK), (LORA_RANK, outputs)
        trained = [torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        step = partial(_lora_step, make_base(outputs, inputs), trained, trained[0].new_ones(rows, outputs))
        total += _microseconds(step, device, partial(triton.testing.do_bench, rep=50))
    return total


def qx_nf4(device: torch.device, outputs: int, inputs: int) -> Product:
    weight = sample_weight("NF4", outputs, inputs, device)
    return partial(ops.linear, data=weight.data, layout=weight.layout)


def bitsandbytes_nf4(device: torch.device, outputs: int, inputs: int) -> Product:
    from bitsandbytes.nn import Linear4bit  # type: ignore[import-not-found, unused-ignore]

    return Linear4bit(inputs, outputs, bias=False, compute_dtype=torch.bfloat16, quant_type="nf4").to(device)


def _lora_step(base: Product, trained: list[Tensor], gradient: Tensor) -> None:
    x, down, up = trained
    torch.autograd.grad(base(x) + x @ down @ up, trained, gradient)


def _layer_time(name: str, device: torch.device, layers: Shapes, count: int) -> float:
    make = {DENSE: _dense_products, INT4: _int4_products}.get(name, partial(_qx_products, name))
    total = 0.0
    for outputs, inputs in layers:
        x = torch.randn(count, inputs, device=device).bfloat16()
        copies = ceil_div(ROTATED_BYTES, outputs * inputs // 2) if x.is_cuda and count < 512 else 1
        run = partial(_run_each, make(outputs, x, copies), x)
        total += _microseconds(run, device, partial(triton.testing.do_bench_cudagraph, rep=10)) / copies
    return total


def _run_each(products: list[Product], x: Tensor) -> None:
    for product in products:
        product(x)


def _microseconds(run: Callable[[], None], device: torch.device, bench: Callable[..., Any]) -> float:
    if device.type == "cuda":
        return 1e3 * bench(run, return_mode="median")
    start = time.perf_counter()  # in Triton's interpreter
    run()
    return 1e6 * (time.perf_counter() - start)


def _qx_products(name: str, outputs: int, x: Tensor, copies: int) -> list[Product]:
    """Refuses a wrong kernel, which the ops would replace by the reference."""
    weight = sample_weight(name, outputs, x.shape[1], x.device)
    top = weight.cut_rows(0, DISTINCT_ROWS)
    wanted = reference.linear(x.float(), top.data, top.layout)
    actual = multiplying.linear(x, weight.data, weight.layout)[:, -DISTINCT_ROWS:]
    if not (actual - wanted).norm() < 0.01 * wanted.norm():
        raise ValueError(f"the kernel for {name} is wrong on {len(x)} rows of {outputs} x {x.shape[1]}")
    return [partial(ops.linear, data=weight.data.clone(), layout=weight.layout) for _ in range(copies)]


def _dense_products(outputs: int, x: Tensor, copies: int) -> list[Product]:
    weights = [x.new_empty(outputs, x.shape[1]).normal_() for _ in range(copies)]
    return [partial(torch.nn.functional.linear, weight=weight) for weight in weights]


def _int4_products(outputs: int, x: Tensor, copies: int) -> list[Product]:
    codes = torch.randint(256, (outputs, x.shape[1] // 2), dtype=torch.uint8, device=x.device)
    scales = x.new_empty(x.shape[1] // 128, outputs, 2).normal_()

    def product(words: Tensor, scales: Tensor, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x, words, 128, scales)

    return [partial(product, torch._convert_weight_to_int4pack(codes, 8), scales.clone()) for _ in range(copies)]
