import pytest
import torch

from benchmarks import gpu
from quant_methods.kernels import reference

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_backend")]


def test_the_benchmark_runs_at_its_smallest_size(device, capsys):
    gpu.report(device, [(256, 128)], [1], ["4-bit g128"])
    *_, name, microseconds, _, target, _ = capsys.readouterr().out.splitlines()[-1].split("|")
    assert (name.strip(), float(target)) == ("4-bit g128", 2.5) and float(microseconds) > 0


@pytest.mark.parametrize("name", gpu.FORMATS)
def test_the_benchmarks_weights_are_whole_and_finite(name):
    weight = gpu.packed(gpu.FORMATS[name][0], 256, 256, "cpu")
    top, bottom = reference.dequantize(weight.data, weight.layout, torch.float32).chunk(2)
    assert top.norm() > 0 and top.allclose(bottom)
