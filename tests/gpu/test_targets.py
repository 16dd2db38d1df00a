"""The machine code for every supported GPU. `make test-triton-targets` runs it under the Triton of each engine."""

import pytest
import torch
import triton

from quant_methods.kernels.triton import dequantizing, mixture, multiplying, tiles
from quant_methods.kernels.triton.description import describe
from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.packed import PackedWeight
from tests.gpu.offline import TARGETS, compiling_for
from tests.gpu.test_compiled import KINDS, blank, compiled, rows, starting

pytestmark = [pytest.mark.triton, pytest.mark.parametrize("target", TARGETS)]
TENSOR_CORES = ("HMMA", "HGMMA", "UTCHMMA", "v_mfma")
# The most instructions that the main loop may issue for a weight, at 1 row and at 256. Each thread's are counted.
CEILINGS = {
    "gptq": {"ampere": (6, 19), "hopper": (7, 10), "blackwell": (6, 8.5), "amd": (14, 18)},
    "subminimum": {"ampere": (8, 19), "hopper": (8.5, 11), "blackwell": (6.5, 8.5), "amd": (13.5, 19)},
    "mul1-4": {"ampere": (12, 22), "hopper": (10.5, 10.5), "blackwell": (10, 10), "amd": (18.5, 20.5)},
}


def activations(target, count):
    return rows(count, dtype=torch.float16 if target == "sm_75" else torch.bfloat16)


@pytest.mark.parametrize("count", [1, 256])
@pytest.mark.parametrize("name", CEILINGS)
def test_products(target, name, count):
    (data, layout), x = blank(name), activations(target, count)
    codes = compiled(target, lambda: multiplying.linear(x, data, layout))
    if target == "sm_75":
        assert ("decode_block" if count > 1 else "multiply") in codes
        return
    with compiling_for(target):
        tile = tiles.product_tile(describe(layout.parts[0], x.device).coding, x, count)
        generation = tiles.hardware(x.device).generation
    code, loop = codes["multiply"], codes["multiply"].main_loop()
    cost = loop.total() * code.threads / (tile.rows * tile.columns)
    print(f"\nTriton {triton.__version__} {target} {name} {count}: {cost:.1f} a weight, {code.registers} registers")
    assert "decode_block" not in codes and starting(loop, *TENSOR_CORES)
    assert cost <= CEILINGS[name][generation][count > 1]


def test_backward_float32_and_lookups(target):
    def work():
        multiplying.linear_transposed(activations(target, 16), *blank("nf4"))
        multiplying.linear(rows(1, dtype=torch.float32), *blank("gptq"))
        dequantizing.dequantize(*blank("subminimum"), torch.float16)
        dequantizing.lookup(torch.tensor([1]), *blank("subminimum"), torch.float16)

    assert set(compiled(target, work)) >= {"multiply_transposed", "multiply", "decode_block", "decode_rows"}


def test_experts(target):
    weights = [PackedWeight.empty(Layout.of(Part(KINDS["subminimum"].matrix, permuted=True)))] * 4
    ids, shares = torch.zeros(40, 2, dtype=torch.int64), torch.ones(40, 2)
    codes = compiled(
        target, lambda: mixture.experts(activations(target, 40), ids, shares, weights, weights[:2], "silu")
    )
    assert set(codes) == {"route", "step", "multiply", "activate", "combine"}
