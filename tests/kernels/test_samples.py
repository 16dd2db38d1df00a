import pytest
import torch

from quant_methods.kernels import reference
from quant_methods.kernels.samples import SAMPLES, sample_weight


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_is_whole_and_within_the_range_of_float16(name):
    weight = sample_weight(name, 256, 256, "cpu")
    top, bottom = reference.dequantize(weight.data, weight.layout, torch.float32).chunk(2)
    assert top.std() > 0.01 and top.abs().max() < 10 and top.allclose(bottom)
