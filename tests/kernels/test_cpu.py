"""The C++ kernels, on each instruction set that this CPU has, against the reference."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from quant_methods.kernels import cpu, ops, reference
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import Grouped
from quant_methods.weights.packed import PackedWeight
from tests.corpus import relative_error
from tests.kernels.contract import HALVES, check_contract
from tests.kernels.weights import kinds, random_weight

KINDS = kinds()
each_kind = pytest.mark.parametrize("kind", KINDS)
each_path = pytest.mark.parametrize("kind", ["affine4", "subminimum", "e4m3", "mul1-4", "mcg-4", "bfloat16"])
pytestmark = pytest.mark.usefixtures("isa")


@cache
def sample(kind):
    weight = random_weight(KINDS[kind])
    return weight, reference.dequantize(weight.data, weight.layout, torch.float32)


def linear(x, weight, bias=None, exact=False):
    return ops.linear(x, weight.data, weight.layout, bias, exact)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@each_kind
def test_products_keep_the_numerical_contract(kind):
    check_contract(*sample(kind))


@each_kind
def test_rows_and_transposed_products_match_the_reference(kind):
    weight, dense = sample(kind)
    ids, grad = torch.tensor([[70, 0], [33, 16]]), torch.randn(5, len(dense))
    assert relative_error(ops.dequantize(weight.data, weight.layout, torch.float32), dense) < 1e-6
    for dtype in torch.float32, *HALVES:
        assert relative_error(ops.lookup(ids, weight.data, weight.layout, dtype), dense[ids].to(dtype)) < 1e-4
    assert relative_error(ops.linear_transposed(grad, weight.data, weight.layout), grad @ dense) < 1e-5
    assert relative_error(ops.linear_transposed(grad.bfloat16(), weight.data, weight.layout), grad @ dense) < 0.01


@each_path
def test_many_rows_keep_the_contract_on_the_path_for_amx(kind, monkeypatch):
    weight, dense = sample(kind)
    x, bias = torch.randn(cpu.AMX_ROWS, dense.shape[1]).bfloat16(), torch.randn(len(dense)).bfloat16()
    monkeypatch.setattr(cpu, "HAS_AMX", True)
    monkeypatch.delattr(cpu._native, "linear")
    assert relative_error(linear(x, weight, bias), x.float() @ dense.T + bias) < 0.01


@pytest.mark.parametrize("seed", range(12))
def test_random_cuts_of_random_fusions(seed, two_threads):
    rng = random.Random(seed)
    choices = [part for part in kinds(rng.randint(1, 150), 768).values() if part.in_features == 768]
    weight = PackedWeight.concatenate([random_weight(part, seed) for part in rng.sample(choices, 3)])
    weight = weight.cut_rows(rng.randrange(2), weight.layout.out_features)
    weight = weight.cut_columns(rng.randrange(300), rng.randrange(400, 769))
    dense = reference.dequantize(weight.data, weight.layout, torch.float32)
    x, bias = torch.randn(rng.choice([1, 3, 17, 131, 260]), dense.shape[1]), torch.randn(len(dense)).half()
    assert relative_error(linear(x, weight, bias), x @ dense.T + bias) < 1e-5
    assert relative_error(linear(x.half(), weight, bias), x @ dense.T + bias) < 0.01


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("rows", [1, 5])
def test_the_largest_codes_and_inputs_do_not_overflow(bits, rows):
    codes = torch.tensor([0, (1 << bits) - 1], dtype=torch.uint8)[:, None].expand(2, 64)
    matrix = Grouped(2, 64, bits, 32, zero=1 << bits - 1)
    weight = PackedWeight.from_fields(matrix, {"codes": codes, "scales": torch.ones(2, 2).half()})
    for x in torch.ones(rows, 64), -torch.ones(rows, 64):
        assert relative_error(linear(x.half(), weight), x @ (codes.float() - matrix.zero).T) < 1e-6


@each_path
@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_inputs_are_passed_on_in_their_own_row(kind, rows, dtype, value):
    weight, dense = sample(kind)
    x = torch.randn(rows, dense.shape[1]).to(dtype)
    x[-1, 37] = value
    finite = linear(x, weight).isfinite()
    assert finite[:-1].all() and not finite[-1].any()


@each_path
@pytest.mark.parametrize("scale", [1e-25, 1e5, 1e25])
def test_bfloat16_keeps_its_range(kind, scale):
    weight, dense = sample(kind)
    for rows in 1, 9:
        x = (torch.randn(rows, dense.shape[1]) * scale).bfloat16()
        assert relative_error(linear(x, weight), x.double() @ dense.double().T) < 0.01
    assert not linear(torch.zeros_like(x), weight).any()


def test_float16_results_round_and_overflow_as_in_torch():
    weight = PackedWeight.from_dense(torch.tensor([[1e-7], [3e-5], [0.33333], [65519.0], [65520.0], [-1e9]]))
    x = torch.ones(1, 1).half()
    assert torch.equal(linear(x, weight)[0], weight.read_field("values")[:, 0].half())


@each_path
def test_empty_strided_and_unaligned_inputs(kind):
    weight, dense = sample(kind)
    outputs, inputs = dense.shape
    assert linear(torch.empty(2, 0, inputs), weight).shape == (2, 0, outputs)
    x = torch.randn(inputs, 3).bfloat16().T
    wanted = linear(x.contiguous(), weight)
    shifted = PackedWeight(weight.layout, torch.cat([weight.data[:1], weight.data])[1:])
    assert torch.equal(linear(x, shifted), wanted)
    assert torch.equal(linear(torch.cat([x[0, :1], x.flatten()])[1:].view(x.shape), weight), wanted)


def test_damaged_indices_stay_inside_their_buffers():
    matrix = Grouped(40, 128, 4, 0, ragged_groups=3)
    weight = random_weight(Part(matrix, permuted=True, rotation_rounds=1, rotation_span=64))
    for name in "order", "groups", "pairs":
        weight.section(name).fill_(0x7F)
    assert linear(torch.randn(2, 128), weight).isfinite().all()


@pytest.mark.parametrize("bad", [-1, 72])
def test_an_id_out_of_range_is_refused(bad):
    weight, _ = sample("affine4")
    with pytest.raises(IndexError, match=f"72 rows got the id {bad}"):
        ops.lookup(torch.tensor([3, bad]), weight.data, weight.layout, torch.float32)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("tokens", [1, 70])
def test_experts_match_the_reference(split, tokens, two_threads):
    parts, names = kinds(256, 256), ["affine4", "mul1-3", "act-order", "iq2_xs"]
    gate_up = [random_weight(parts[name], seed) for name in names for seed in (0, 1)]
    if not split:
        gate_up = [PackedWeight.concatenate(gate_up[index : index + 2]) for index in range(0, 8, 2)]
    down = [random_weight(parts[name], 2) for name in reversed(names)]
    x, shares = torch.randn(tokens, 256), torch.rand(tokens, 3)
    ids = torch.rand(tokens, 6).argsort(1)[:, :3] - 1
    wanted = reference.experts(x, ids, shares, gate_up, down, "silu", True)
    assert relative_error(ops.experts(x, ids, shares, gate_up, down, "silu"), wanted) < 1e-5
    assert not ops.experts(x, ids * 0 - 1, shares, gate_up, down, "silu").any()


def test_python_threads_get_the_same_answers(two_threads):
    weight, _ = sample("subminimum")
    inputs = [torch.randn(rows, 512).bfloat16() for rows in (1, 2, 40, 7)] * 10
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: linear(x, weight), inputs))
    assert all(torch.equal(result, linear(x, weight)) for x, result in zip(inputs, results, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_the_same_answer(two_threads):
    weight, _ = sample("affine4")
    x = torch.randn(40, 512).bfloat16()
    wanted = linear(x, weight)
    if not (child := os.fork()):
        os._exit(0 if torch.equal(linear(x, weight), wanted) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_instruction_set_can_be_capped(isa):
    assert cpu.ISAS[cpu.best_isa(isa)] == ops.backend_name("cpu") == isa
    with pytest.raises(ValueError, match="QX_CPU_ISA is 'sse'"):
        cpu.best_isa("sse")
