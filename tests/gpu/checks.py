"""Comparisons of the bare kernels, which cannot fall back, with the reference's dense weight on the CPU."""

from importlib.util import find_spec

import pytest
import torch

from quant_methods.kernels import reference
from quant_methods.kernels.triton import dequantizing, multiplying
from quant_methods.weights.matrices import GRIDS
from quant_methods.weights.packed import PackedWeight
from tests.corpus import relative_error

HAS_GGUF = find_spec("gguf") is not None
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 6e-3, torch.float16: 1e-3}


def moved(weight, device):
    if any(getattr(part.matrix, "table", None) in GRIDS for part in weight.layout.parts):
        pytest.importorskip("gguf", reason="ggml's grids come from the gguf library, which GPU hosts may lack")
    return PackedWeight(weight.layout, weight.data.to(device))


def dense(weight):
    return reference.dequantize(weight.data.cpu(), weight.layout, torch.float32).double()


def activations(count, width, dtype):
    """With a few outlier channels."""
    values = torch.randn(count, width)
    values[:, ::37] *= 8
    return values.to(dtype)


def assert_close(actual, wanted, dtype):
    assert (actual.dtype, actual.shape) == (dtype, wanted.shape) and actual.is_contiguous()
    assert relative_error(actual.cpu(), wanted) < TOLERANCES[dtype]


def check_linear(weight, count, dtype, biased=True):
    device, matrix = weight.data.device, dense(weight)
    x = activations(count, weight.layout.in_features, dtype)
    wanted = x.double() @ matrix.T
    bias = (torch.randn(len(matrix)) * wanted.abs().mean()).to(dtype)
    actual = multiplying.linear(x.to(device), weight.data, weight.layout, bias.to(device) if biased else None)
    assert_close(actual, wanted + bias * biased, dtype)


def check_transposed(weight, count, dtype):
    grad = activations(count, weight.layout.out_features, dtype)
    actual = multiplying.linear_transposed(grad.to(weight.data.device), weight.data, weight.layout)
    assert_close(actual, grad.double() @ dense(weight), dtype)


def check_dequantize(weight, dtype):
    actual, wanted = dequantizing.dequantize(weight.data, weight.layout, dtype), dense(weight)
    assert_close(actual, wanted, dtype)
    # A fused multiply-add rounds a minimum once, where the reference rounds twice.
    parts = weight.layout.parts
    if not any(part.transforms_input or part.transforms_output or "minimums" in part.sections for part in parts):
        assert torch.equal(actual.cpu(), wanted.to(dtype))


def check_lookup(weight, dtype):
    last = weight.layout.out_features - 1
    ids = torch.tensor([[last, 0, last // 2]])
    actual = dequantizing.lookup(ids.to(weight.data.device), weight.data, weight.layout, dtype)
    assert_close(actual, dense(weight)[ids], dtype)
