"""Each way that a call can be divided among kernels, and awkward inputs."""

import random
from dataclasses import replace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.language import target_info
from triton.runtime.interpreter import InterpreterBuilder

from quant_methods.kernels import reference
from quant_methods.kernels.triton import dequantizing, mixture, multiplying, tiles
from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.matrices import Grouped, Trellis
from quant_methods.weights.packed import PackedWeight
from tests.corpus import relative_error
from tests.gpu import checks
from tests.kernels.weights import kinds, random_fields, random_weight

pytestmark = pytest.mark.triton
KINDS = kinds(rows=40, columns=256)


def weight_of(part, device):
    (part,) = Layout.of(KINDS.get(part, part)).parts
    return checks.moved(random_weight(part), device)


@pytest.mark.parametrize("dtype", checks.DTYPES, ids=str)
@pytest.mark.parametrize("count", [1, 17, 70, 140, tiles.FUSED_TOKENS + 1])
def test_every_batch_size(device, count, dtype):
    weight = weight_of(Grouped(21, 72, 4, 32, zero=None), device)
    checks.check_linear(weight, count, dtype, biased=count > 1)
    checks.check_transposed(weight, count, dtype)


@pytest.mark.parametrize("generation", ["turing", "ampere", "hopper"])
def test_a_narrow_output_is_split_along_the_input(device, monkeypatch, generation):
    monkeypatch.setattr(tiles, "hardware", lambda device: tiles.Hardware(132, generation))
    for count in 2, 130:
        checks.check_linear(weight_of(Grouped(20, 300, 4, 32, zero=None), device), count, torch.bfloat16)
    checks.check_transposed(weight_of(Grouped(300, 20, 4, 32, zero=None), device), 2, torch.float32)


@pytest.mark.parametrize("name", ["nvfp4", "padded-trellis", "bfloat16"])
def test_many_rows_go_through_scratch_memory_in_blocks(device, monkeypatch, name):
    monkeypatch.setattr(tiles, "SCRATCH_WEIGHTS", 4)
    monkeypatch.setattr(tiles, "FUSED_TOKENS", 2)
    weight = weight_of(kinds(rows=264, columns=512 if name == "nvfp4" else 256)[name], device)
    checks.check_linear(weight, 3, torch.bfloat16)
    checks.check_transposed(weight, 3, torch.bfloat16)
    checks.check_dequantize(weight, torch.float16)


@pytest.mark.parametrize("seed", range(3))
def test_cuts_of_a_fused_layer(device, seed):
    rng, names = random.Random(seed), [("act-order", "e4m3"), ("subminimum", "mcg-3"), ("nf4", "zeros3")][seed]
    fused = PackedWeight.concatenate([random_weight(KINDS[name]) for name in names])
    weight = fused.cut_rows(rng.randrange(1, 39), rng.randrange(42, 80))
    weight = checks.moved(weight.cut_columns(rng.randrange(1, 60), rng.randrange(64, 128)), device)
    checks.check_linear(weight, 2, torch.float32)
    checks.check_transposed(weight, 2, torch.bfloat16)
    checks.check_dequantize(weight, torch.float32)
    checks.check_lookup(weight, torch.float16)


@pytest.mark.parametrize("name", ["nf4", "iq2_xs", "mul1-4", "ternary"])
def test_the_wide_tile_of_ampere_on_other_codings(device, monkeypatch, name):
    monkeypatch.setattr(tiles, "hardware", lambda device: tiles.Hardware(1, "ampere"))
    matrix = Trellis(32, 64, 8, "mul1") if name == "mul1-4" else KINDS[name].matrix
    checks.check_linear(weight_of(matrix, device), 65, torch.float16)


@pytest.mark.parametrize("name", ["zeros8", "nf4", "iq2_xs", "mul1-2.5"])
def test_the_instructions_for_amd(device, monkeypatch, name):
    if device.type == "cpu":
        monkeypatch.setattr(target_info, "current_target", lambda: GPUTarget("hip", "gfx942", 64))
        monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", None)
    checks.check_dequantize(
        weight_of(Trellis(32, 64, 5, "mul1") if name == "mul1-2.5" else name, device), torch.float32
    )


def test_a_trellis_that_ends_inside_a_tile(device):
    checks.check_dequantize(weight := weight_of(Trellis(32, 96, 6, "mcg"), device), torch.float32)
    checks.check_linear(weight, 1, torch.float16)


def test_empty_strided_and_unaligned_inputs(device):
    weight = weight_of(Grouped(20, 64, 4, 32, zero=8), device)
    layout, matrix = weight.layout, checks.dense(weight)
    data = torch.cat([weight.data[:1], weight.data])[1:]
    wide, bias = torch.randn(3, 2, 129, device=device), torch.randn(40, device=device)[::2]
    for x in wide[..., 1::2], wide[..., 1:65], wide[:1, :1, :64].expand(3, 2, 64):
        wanted = x.cpu().double() @ matrix.T + bias.cpu()
        checks.assert_close(multiplying.linear(x, data, layout, bias), wanted, torch.float32)
    assert multiplying.linear(wide[:0, :, :64], data, layout).shape == (0, 2, 20)
    assert multiplying.linear_transposed(wide[:0, :, :20], data, layout).shape == (0, 2, 64)
    assert dequantizing.lookup(wide[:0, :, 0].long(), data, layout, torch.float16).shape == (0, 2, 64)


def test_nan_and_infinity_stay_in_their_rows(device):
    weight = weight_of(Grouped(20, 64, 4, 32, zero=8), device)
    x = torch.randn(3, 64, device=device).bfloat16()
    x[0, 5], x[2, 63] = torch.nan, torch.inf
    finite = multiplying.linear(x, weight.data, weight.layout).isfinite()
    assert finite[1].all() and not finite[0::2].any()


@pytest.mark.parametrize(
    ("table", "scale_dtype"), [("float8_e4m3fn", "float8_e4m3fn"), ("float8_e5m2", "float8_e8m0fnu")]
)
def test_every_float8_code_and_scale(device, table, scale_dtype):
    part = Part(Grouped(32, 256, 8, 32, scale_dtype, table=table))
    every = torch.arange(256, dtype=torch.uint8)
    fields = {"codes": every.repeat(32, 1), "scales": every.view(32, 8).view(getattr(torch, scale_dtype))}
    weight = checks.moved(PackedWeight.from_fields(part, fields), device)
    actual = dequantizing.dequantize(weight.data, weight.layout, torch.float32)
    torch.testing.assert_close(actual.cpu(), checks.dense(weight).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("count", [2, tiles.FUSED_TOKENS + 1])
def test_a_global_scale_does_not_overflow_float16(device, count):
    part = replace(KINDS["nvfp4"], matrix=replace(KINDS["nvfp4"].matrix, columns=64), in_features=0)
    fields = random_fields(part)
    fields |= {"scales": (fields["scales"].float() * 256).to(torch.float8_e4m3fn)}
    fields["output_scales"] *= 1e-4
    weight = checks.moved(PackedWeight.from_fields(part, fields), device)
    x = (torch.randn(count, 64) * 100).half()
    actual = multiplying.linear(x.to(device), weight.data, weight.layout)
    checks.assert_close(actual, x.double() @ checks.dense(weight).T, torch.float16)


def test_an_id_out_of_range_is_refused(device):
    if device.type == "cuda":
        pytest.skip("a device-side assertion would end the process's use of the GPU")
    weight = weight_of("affine4", device)
    for bad in -1, 40:
        with pytest.raises(RuntimeError, match="embedding of 40 rows"):
            dequantizing.lookup(torch.tensor([0, bad]), weight.data, weight.layout, torch.float32)


def expert_weights(case):
    """Three experts: the weights of gate and up, and of down."""
    hidden, inner = 64, 32

    def make(rows, columns, seed):
        matrix = Grouped(rows, columns, 4 if case != "mixed" else 3 + seed % 2, 32, zero=None)
        transforms = {"permuted": True, "output_hadamard": 4, "output_scale_dtype": "float16"}
        return random_weight(Part(matrix, **transforms if case == "transformed" else {}), seed)

    down = [make(hidden, inner, seed) for seed in range(3)]
    halves = [make(inner, hidden, seed) for seed in range(3, 9)]
    if case == "split":
        return halves, down
    if case == "mixed":
        return [PackedWeight.concatenate(halves[index : index + 2]) for index in (0, 3, 4)], down
    return [make(2 * inner, hidden, seed) for seed in range(3)], down


@pytest.mark.parametrize(
    ("case", "tokens", "activation", "dtype"),
    [
        ("fused", 1, "silu", torch.bfloat16),
        ("fused", 20, "gelu", torch.float32),
        ("split", 26, "gelu_tanh", torch.float32),
        ("mixed", 3, "silu", torch.float16),
        ("transformed", 3, "silu", torch.float32),
        ("fused", 5, "swigluoai", torch.float32),
    ],
)
def test_experts(device, case, tokens, activation, dtype):
    gate_up, down = expert_weights(case)
    x, shares, ids = torch.randn(tokens, 64).to(dtype), torch.rand(tokens, 2), torch.randint(1, 3, (tokens, 2))
    ids[:, 0] = 0
    ids[1:3, 1], shares[1:3, 1] = torch.tensor([-1, 3])[: tokens - 1], torch.nan
    bias = 5 * torch.randn(3, 64) if activation == "swigluoai" else None
    wanted = reference.experts(x.float(), ids, shares, gate_up, down, activation, True, bias)
    bias = None if bias is None else bias.to(device)
    on_device = ([checks.moved(weight, device) for weight in weights] for weights in (gate_up, down))
    actual = mixture.experts(x.to(device), ids.to(device), shares.to(device), *on_device, activation, True, bias)
    assert actual.dtype == dtype
    assert relative_error(actual.cpu(), wanted) < 2 * checks.TOLERANCES[dtype]
