"""The machine code of each kernel, for an A100 and an H100. No GPU is needed."""

import pytest
import torch

from quant_methods.kernels.triton import dequantizing, mixture, multiplying
from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.matrices import Grouped
from quant_methods.weights.packed import PackedWeight
from tests.gpu.checks import moved
from tests.gpu.offline import MachineCode, compiling_for
from tests.kernels.weights import kinds

pytestmark = pytest.mark.triton
each_gpu = pytest.mark.parametrize("target", ["sm_80", "sm_90"])
KINDS = kinds(rows=1024, columns=1024) | {"gptq": Part(Grouped(1024, 1024, 4, 128, zero=None))}
# At an odd width the activations are stored to shared memory one by one, which would hide any store of weights.
KINDS["one-group"] = Part(Grouped(1024, 1024, 8, 1024, "float32", zero=128))
# The most that a program gets. Elsewhere it is held to the 99 KB of sm_86, sm_89 and sm_120.
SHARED_BYTES = {"sm_75": 64 * 1024, "gfx942": 64 * 1024}
# One for each branch of the decoders. Those whose codes are read a strip at a time come first.
IN_STRIPS = ("gptq", "one-group", "subminimum", "affine7", "nf4", "nvfp4", "e4m3", "iq2_xs")
OTHERS = ("ternary", "mul1-4", "mul1-2.5", "mcg-8", "ragged", "row-trellis", "float16")


def blank(name):
    weight = moved(PackedWeight.empty(Layout.of(KINDS[name])), "cpu")
    return weight.data, weight.layout


def rows(count, width=1024, dtype=torch.bfloat16):
    return torch.zeros(count, width, dtype=dtype)


def compiled(target, work):
    with compiling_for(target) as binaries:
        work()
    codes = [MachineCode(binary) for binary in binaries]
    for code in codes:
        # The sine of a huge angle is worked out in an array on the stack.
        assert code.spilled_bytes == (32 if code.name == "rotate" else 0), code.name
        assert code.shared_bytes <= SHARED_BYTES.get(target, 99 * 1024), code.name
    return {code.name: code for code in codes}


def starting(opcodes, *prefixes):
    return [opcode for opcode in opcodes if opcode.startswith(prefixes)]


@each_gpu
@pytest.mark.parametrize("name", IN_STRIPS + OTHERS)
def test_a_few_rows_are_multiplied_on_tensor_cores(target, name):
    data, layout = blank(name)
    x = rows(1, layout.in_features, torch.float16 if name in ("e4m3", "mcg-8") else torch.bfloat16)
    loop = compiled(target, lambda: multiplying.linear(x, data, layout))["multiply"].main_loop()
    assert starting(loop, "HGMMA" if target == "sm_90" else "HMMA")
    if name in IN_STRIPS:
        assert not starting(loop, "STS"), "decoded weights go through shared memory"
        assert not starting(loop, "I2F"), "codes go through the slow conversion unit"
        assert "LDGSTS.E.BYPASS.128" in loop or name == "iq2_xs", "codes are not copied ahead in 16-byte vectors"


@each_gpu
def test_larger_batches_and_the_backward_pass(target):
    weight = blank("subminimum")
    for count in 32, 256:
        code = compiled(target, lambda: multiplying.linear(rows(count), *weight))["multiply"]  # noqa: B023
        assert starting(code.main_loop(), "HMMA", "HGMMA")
    code = compiled(target, lambda: multiplying.linear_transposed(rows(64), *weight))["multiply_transposed"]
    assert starting(code.main_loop(), "HMMA", "HGMMA")


@each_gpu
def test_float32_stays_off_the_tensor_cores(target):
    x, weight = rows(1, dtype=torch.float32), blank("gptq")
    codes = compiled(target, lambda: (multiplying.linear(x, *weight), multiplying.linear_transposed(x, *weight)))
    for name in "multiply", "multiply_transposed":
        assert not starting(codes[name].opcodes(), "HMMA", "HGMMA")


@each_gpu
def test_dense_rows_are_stored_in_vectors(target):
    def work():
        dequantizing.dequantize(*blank("subminimum"), torch.bfloat16)
        for name in "subminimum", "mul1-4":
            dequantizing.lookup(torch.tensor([1]), *blank(name), torch.bfloat16)

    codes = compiled(target, work)
    assert starting(codes["decode_block"].opcodes(), "STG") == ["STG.E.128"]
    assert {"decode_rows", "decode_mixed_rows"} <= set(codes)


@each_gpu
def test_experts_and_their_transforms(target):
    part = Part(KINDS["gptq"].matrix, rotation_rounds=2, rotation_span=128, mix_order=4, permuted=True)
    weights = [PackedWeight.empty(Layout.of(part))] * 4
    ids, shares = torch.zeros(1, 2, dtype=torch.int64), torch.ones(1, 2)
    codes = compiled(target, lambda: mixture.experts(rows(1), ids, shares, weights, weights[:2], "gelu"))
    assert set(codes) == {"route", "step", "rotate", "mix", "multiply", "activate", "combine"}
    assert "LDGSTS.E.BYPASS.128" in codes["multiply"].main_loop()
