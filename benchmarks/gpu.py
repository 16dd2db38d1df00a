"""The GPU kernels against torch's dense bfloat16 and int4 products, on the layers of an 8B model.

Each figure is the time of one transformer layer's four products, replayed in a CUDA graph over enough copies of the
weights that none stays in the L2 cache. Run from the source tree: python -m benchmarks.gpu
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton.testing
from torch import Tensor

from quant_methods.kernels import ops, reference
from quant_methods.kernels.triton import multiplying, tiles
from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.matrices import Grouped, ceil_div
from quant_methods.weights.packed import PackedWeight
from tests.corpus import relative_error
from tests.kernels.weights import kinds, random_weight, resized

Product = Callable[[Tensor], Tensor]

LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # outputs and inputs, in Llama 3.1 8B
ROWS = (1, 16, 128, 512, 4096)
ROTATED_BYTES = 256 << 20
# The kind in tests/kernels/weights.py, and the speed-up wanted at 1 and at 16 rows.
FORMATS = {
    "4-bit g128": ("gptq", 2.5, 2.5),
    "Q4_K": ("subminimum", 2.2, 2.2),
    "NF4": ("nf4", 2.2, 2.2),
    "MXFP4": ("mxfp4", 2.2, 2.2),
    "NVFP4": ("nvfp4", 2.2, 2.2),
    "EXL3 4 bits": ("mul1-4", 1.8, None),
}
PREFILL_TARGET = 0.85


def packed(kind: str, outputs: int, inputs: int, device: torch.device) -> PackedWeight:
    """128 random rows, repeated."""
    part = Part(Grouped(128, inputs, 4, 128, zero=None)) if kind == "gptq" else kinds(128, inputs)[kind]
    block, weight = random_weight(part), PackedWeight.empty(Layout.of(resized(part, outputs)), device)
    for name, (field, _) in part.sections.items():
        weight.section(name).copy_(
            block.section(name).to(device).repeat(1 if field.packing == "shared" else outputs // 128)
        )
    return weight


def qx_products(weight: PackedWeight, x: Tensor, copies: int) -> list[Product]:
    """Refuses a wrong kernel, which the ops would replace by the reference."""
    top = weight.cut_rows(0, 128)
    actual = multiplying.linear(x, weight.data, weight.layout)[:, :128]
    if not relative_error(actual, reference.linear(x.float(), top.data, top.layout)) < 0.01:
        raise SystemExit(f"wrong results for {len(x)} rows of {weight.layout.key}")
    return [partial(ops.linear, data=weight.data.clone(), layout=weight.layout) for _ in range(copies)]


def dense_products(outputs: int, x: Tensor, copies: int) -> list[Product]:
    return [
        partial(torch.nn.functional.linear, weight=x.new_empty(outputs, x.shape[1]).normal_()) for _ in range(copies)
    ]


def int4_products(outputs: int, x: Tensor, copies: int) -> list[Product]:
    codes = torch.randint(256, (outputs, x.shape[1] // 2), dtype=torch.uint8, device=x.device)
    scales = x.new_empty(x.shape[1] // 128, outputs, 2).normal_()
    weights = [(torch._convert_weight_to_int4pack(codes, 8), 128, scales.clone()) for _ in range(copies)]
    return [lambda x, weight=weight: torch._weight_int4pack_mm(x, *weight) for weight in weights]


def microseconds(products: Sequence[Product], x: Tensor) -> float:
    def run() -> None:
        for product in products:
            product(x)

    if x.is_cuda:
        return 1e3 * triton.testing.do_bench_cudagraph(run, rep=10, return_mode="median") / len(products)
    start = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - start) / len(products)


def measure(device: torch.device, layers: Sequence[tuple[int, int]], count: int, weights: dict) -> dict[str, float]:
    totals: dict[str, float] = {}
    for outputs, inputs in layers:
        x = torch.randn(count, inputs, device=device).bfloat16()
        copies = ceil_div(ROTATED_BYTES, outputs * inputs // 2) if x.is_cuda and count < 512 else 1
        makers = {"dense bfloat16": partial(dense_products, outputs)}
        if x.is_cuda and count <= 128:
            makers["torch int4"] = partial(int4_products, outputs)
        makers |= {name: partial(qx_products, shapes[outputs, inputs]) for name, shapes in weights.items()}
        for name, make in makers.items():
            totals[name] = totals.get(name, 0) + microseconds(make(x, copies), x)
    return totals


def report(
    device: torch.device, layers: Sequence[tuple[int, int]], counts: Sequence[int], names: Sequence[str]
) -> None:
    weights = {name: {shape: packed(FORMATS[name][0], *shape, device) for shape in layers} for name in names}
    print("| Rows | Kernel | Microseconds | Against dense | Target |\n|---|---|---|---|---|")
    for count in counts:
        totals = measure(device, layers, count, weights)
        for name, total in totals.items():
            wanted = dict(zip((1, 16), FORMATS[name][1:], strict=True)) if name in FORMATS else {}
            target = PREFILL_TARGET if wanted and count >= 512 else wanted.get(count)
            print(
                f"| {count} | {name} | {total:.1f} | {totals['dense bfloat16'] / total:.2f} | {target or ''} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--fused-tokens", type=int, default=tiles.FUSED_TOKENS, help="try another switch to cuBLAS")
    parser.add_argument("--tile", type=int, nargs=5, help=f"try one tile for every format: {tiles.Tile._fields}")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    tiles.FUSED_TOKENS = options.fused_tokens
    if options.tile:
        tiles.TILES = dict.fromkeys(tiles.TILES, (tiles.Tile(*options.tile),))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    report(torch.device("cuda", 0), LAYERS, options.rows, options.formats)


if __name__ == "__main__":
    main()
