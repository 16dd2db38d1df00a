"""Each method on one matrix."""

import pytest
import torch

from quant_methods.kernels import ops
from quant_methods.quantize.awq import round_clipped, search_scales
from quant_methods.quantize.exl3 import quantize_exl3
from quant_methods.quantize.gptq import quantize_gptq
from quant_methods.quantize.hessian import Hessian, output_error
from quant_methods.quantize.rtn import round_to_nearest
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import Trellis
from quant_methods.weights.packed import PackedWeight
from tests.corpus import relative_error


def correlated_inputs(width, tokens=1024):
    mixing = torch.randn(width, width) / torch.arange(1, width + 1)[:, None] ** 0.8
    return torch.randn(tokens, width) @ mixing * torch.randn(width).exp()


def hessian_of(inputs):
    hessian = Hessian(inputs.shape[1])
    for batch in inputs.split(300):
        hessian.add(batch)
    return hessian


def values(rounded, groups):
    return rounded.scales.float()[:, groups] * (rounded.codes.float() - rounded.zeros[:, groups])


def decode_exl3(coded, bits, codebook):
    transforms = {"input_hadamard": 128, "output_hadamard": 128}
    transforms |= {"input_scale_dtype": "float16", "output_scale_dtype": "float16"}
    part = Part(Trellis(len(coded.svh), len(coded.suh), 2 * bits, codebook), **transforms)
    fields = {"tiles": coded.trellis.transpose(0, 1), "input_scales": coded.suh, "output_scales": coded.svh}
    packed = PackedWeight.from_fields(part, fields)
    return ops.dequantize(packed.data, packed.layout, torch.float32)


def test_the_hessian_is_the_mean_outer_product():
    inputs = correlated_inputs(600, 700)
    assert relative_error(hessian_of(inputs).mean(), inputs.T @ inputs / 700) < 1e-6


@pytest.mark.parametrize("act_order", [False, True])
def test_gptq_equals_the_papers_update_with_an_explicit_inverse(act_order):
    weight, hessian = torch.randn(16, 160), hessian_of(correlated_inputs(160)).mean()
    rounded, groups, damping = quantize_gptq(weight, hessian, 4, 64, False, act_order)
    assert sorted(groups.tolist()) == (torch.arange(160) // 64).tolist()
    assert act_order != torch.equal(groups, groups.sort().values)

    inverse = torch.linalg.inv(hessian.double() + damping * hessian.diagonal().mean() * torch.eye(160))
    remaining, codes = weight.double(), torch.zeros(16, 160)
    for k in hessian.diagonal().argsort(descending=True):
        scale, zero = rounded.scales[:, groups[k]].double(), rounded.zeros[:, groups[k]]
        codes[:, k] = ((remaining[:, k] / scale).round() + zero).clamp(0, 15)
        remaining -= torch.outer((remaining[:, k] - scale * (codes[:, k] - zero)) / inverse[k, k], inverse[k])
        inverse = inverse - torch.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    assert (codes == rounded.codes).all(1).sum() >= 15  # a near tie in float32 changes the rest of its row


def test_a_singular_hessian_gets_more_damping():
    weight, inputs = torch.randn(128, 128), torch.randn(3, 128)
    hessian = hessian_of(inputs).mean()
    rounded, groups, damping = quantize_gptq(weight, hessian, 4, 32, True, False, damping=0)
    assert damping > 0 and output_error(weight, values(rounded, groups), hessian) < 0.05
    _, decoded, damping = quantize_exl3(weight, hessian, 4, "mul1", 0, damping=0)
    assert damping > 0 and output_error(weight, decoded, hessian) < 0.05


def test_awq_scales_and_clipping_each_lower_the_output_error():
    weight, hessian, groups = torch.randn(64, 256), hessian_of(correlated_inputs(256)), torch.arange(256) // 64
    scales = search_scales([(weight, hessian)], torch.arange(256), 4, 64, False)
    moments = hessian.mean()
    hessian.divide_inputs(scales)
    plain = values(round_to_nearest(weight, 4, 64, False), groups)
    scaled = values(round_to_nearest(weight * scales, 4, 64, False), groups) / scales
    clipped = values(round_clipped(weight * scales, hessian.mean(), 4, 64, False), groups) / scales
    errors = [output_error(weight, rounded, moments) for rounded in (plain, scaled, clipped)]
    assert errors[1] < 0.8 * errors[0] and errors[2] < 0.9 * errors[1]


@pytest.mark.parametrize(
    ("bits", "codebook", "shape"),
    [(1, "mul1", (128, 128)), (3, "mcg", (100, 192)), (5, "3inst", (256, 64)), (8, "mul1", (128, 128))],
)
def test_exl3_tensors_decode_to_a_weight_near_the_rate_limit(bits, codebook, shape):
    weight = torch.randn(shape) * torch.rand(shape[0], 1) * 0.02
    coded, decoded, _ = quantize_exl3(weight, None, bits, codebook, seed=0)
    padded = decode_exl3(coded, bits, codebook)
    assert relative_error(padded[: shape[0], : shape[1]], decoded) < 1e-5
    assert not padded[shape[0] :].any()
    assert relative_error(decoded, weight) < 1.25 * 2.0**-bits


def test_exl3_feedback_lowers_the_output_error():
    weight, hessian = torch.randn(128, 192), hessian_of(correlated_inputs(192)).mean()
    blind, informed = (quantize_exl3(weight, given, 3, "mul1", 0)[1] for given in (None, hessian))
    assert output_error(weight, informed, hessian) < 0.5 * output_error(weight, blind, hessian)


@pytest.mark.parametrize("size", [0.0, 1e-7, 1e3])
def test_exl3_takes_any_magnitude_and_dead_channels(size):
    weight = torch.randn(128, 128) * size
    weight[5], weight[:, 9] = 0, 0
    coded, _, _ = quantize_exl3(weight, hessian_of(torch.randn(512, 128)).mean(), 4, "mul1", 0)
    decoded = decode_exl3(coded, 4, "mul1")
    assert (decoded - weight).norm() <= 0.085 * weight.norm()
    assert not decoded[5].any()
