import ctypes

import gguf
import numpy as np
import pytest
import torch

from benchmarks import llama_cpp
from quant_methods.errors import CheckpointError
from quant_methods.quantize.ggml.blocks import FORMATS
from quant_methods.quantize.ggml.encoding import decode, encode
from quant_methods.quantize.hessian import output_error

every_type = pytest.mark.parametrize("type_name", FORMATS)


def kind(type_name):
    return gguf.GGMLQuantizationType[type_name.upper()]


def dequantized(blocks, type_name):
    return torch.from_numpy(gguf.dequantize(np.asarray(blocks), kind(type_name)))


def by_ggml(weight, type_name, importance=None):
    library = ctypes.CDLL(str(llama_cpp.tool("llama-quantize").with_name("libggml-base.so")))
    blocks = np.empty(gguf.quant_shape_to_byte_shape(weight.shape, kind(type_name)), np.uint8)
    addresses = weight.data_ptr(), blocks.ctypes.data, None if importance is None else importance.data_ptr()
    source, target, counts = map(ctypes.c_void_p, addresses)
    library.ggml_quantize_chunk(int(kind(type_name)), source, target, *map(ctypes.c_int64, (0, *weight.shape)), counts)
    return dequantized(blocks, type_name)


@pytest.fixture(scope="module")
def layer():
    """Rows that fill no whole vector, and inputs that are correlated and of unequal loudness."""
    generator = torch.Generator().manual_seed(0)
    weight, mixing, noise = (torch.randn(rows, 512, generator=generator) for rows in (77, 64, 2048))
    inputs = (noise[:, :64] @ mixing / 4 + noise) * torch.randn(512, generator=generator).mul(0.7).exp()
    return weight * torch.rand(77, 512, generator=generator).add(0.5) * 0.02, inputs.T @ inputs / len(inputs)


@every_type
@pytest.mark.parametrize("isa", ["portable", "best"])
def test_each_kind_of_knowledge_lowers_the_error(type_name, isa, layer, monkeypatch):
    monkeypatch.setenv("QX_CPU_ISA", isa)
    weight, hessian = layer
    errors = []
    for knowledge in {}, {"importance": hessian.diagonal()}, {"hessian": hessian}:
        blocks = encode(weight, type_name, **knowledge)
        torch.testing.assert_close(decode(blocks, type_name), dequantized(blocks, type_name), rtol=0, atol=1e-8)
        errors.append(output_error(weight, dequantized(blocks, type_name), hessian))
    assert errors[0] < 3 * 2 ** -(FORMATS[type_name].bits - 0.5)
    assert errors[1] < errors[0]
    assert errors[2] < 0.7 * errors[1]


@pytest.mark.slow
@every_type
def test_no_worse_than_ggml(type_name, layer):
    weight, hessian = layer
    for importance in None, hessian.diagonal().contiguous():
        ours = dequantized(encode(weight, type_name, importance=importance), type_name)
        judge = None if importance is None else importance.diag()
        theirs = output_error(weight, by_ggml(weight, type_name, importance), judge)
        assert output_error(weight, ours, judge) < 1.01 * theirs


@every_type
def test_given_scales_are_kept(type_name, layer):
    weight, hessian = layer
    blocks = encode(weight, type_name, hessian=hessian)
    values, grids = decode(blocks, type_name), FORMATS[type_name].grids(blocks.numpy())
    for knowledge in {}, {"hessian": hessian}:
        assert torch.equal(decode(encode(values, type_name, scales_of=blocks, **knowledge), type_name), values)
        moved = encode(weight.roll(1, 0), type_name, scales_of=blocks, **knowledge)
        assert not torch.equal(moved, blocks)
        assert np.array_equal(FORMATS[type_name].grids(moved.numpy()), grids)


@every_type
def test_degenerate_rows_and_inputs(type_name):
    ramp = torch.linspace(1, 2, 256)
    weight = torch.stack([0 * ramp, 0 * ramp + 0.5, 0 * ramp - 0.5, ramp, -ramp, torch.eye(256)[7], ramp * 1e-38])
    singular = torch.ones(256, 256)
    for knowledge in {}, {"importance": torch.zeros(256)}, {"hessian": 0 * singular}, {"hessian": singular}:
        errors = dequantized(encode(weight, type_name, **knowledge), type_name) - weight
        assert (errors.norm(dim=1) <= 0.2 * weight.norm(dim=1) + 1e-30).all()
        assert not errors[0].any()


@pytest.mark.parametrize("type_name", ["q4_0", "q8_0", "mxfp4"])
def test_weights_on_the_grid_stay(type_name, layer):
    weight, hessian = layer
    values = dequantized(gguf.quantize(weight.numpy(), kind(type_name)), type_name)
    for knowledge in {}, {"hessian": hessian}:
        assert torch.equal(decode(encode(values, type_name, **knowledge), type_name), values)


def test_threads_change_no_byte(layer):
    weight, hessian = layer
    before = torch.get_num_threads()
    results = []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        results.append(encode(weight, "q4_k", importance=hessian.diagonal()))
    torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize("type_name", ["q4_0", "q5_1", "q4_k", "q6_k"])
@pytest.mark.parametrize(("value", "problem"), [(torch.nan, "not finite"), (1e12, "too large"), (3e38, "too large")])
def test_refuses_what_no_block_holds(type_name, value, problem):
    weight = torch.ones(3, 256)
    weight[1, 5] = value
    for knowledge in {}, {"hessian": torch.eye(256)}:
        with pytest.raises(CheckpointError, match=f"ffn_up is {problem}"):
            encode(weight, type_name, name="ffn_up", **knowledge)
