"""The operators as torch sees them, and what they refuse."""

import re
from pathlib import Path

import pytest
import torch

from quant_methods.kernels import ops
from tests.corpus import relative_error
from tests.kernels.weights import kinds, random_weight

WEIGHT = random_weight(kinds(128, 256)["act-order"])
DATA, LAYOUT = WEIGHT.data, WEIGHT.layout


def test_schemas_fakes_and_gradients_are_consistent():
    x, grad, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 256), (3, 128), (128,)))
    down = random_weight(kinds(256, 256)["affine4"]).cut_columns(0, 64)
    routing = torch.zeros(6, 1, dtype=torch.int64), torch.ones(6, 1)
    keys = f"{LAYOUT.key}\n{down.layout.key}"
    calls = {
        torch.ops.qx.linear: (x, DATA, LAYOUT.key, bias, False),
        torch.ops.qx.linear_transposed: (grad, DATA, LAYOUT.key, False),
        torch.ops.qx.lookup: (torch.tensor([[5, 1]]), DATA, LAYOUT.key, torch.bfloat16),
        torch.ops.qx.dequantize: (DATA, LAYOUT.key, torch.float16),
        torch.ops.qx.dense_linear: (torch.randn(1, 8).half(), torch.randn(5, 8).half(), None),
        torch.ops.qx.experts: (x.detach().view(6, 256), *routing, [DATA, down.data], keys, 1, "gelu", False, None),
    }
    for op, arguments in calls.items():
        torch.library.opcheck(
            op, arguments, test_utils=("test_schema", "test_autograd_registration", "test_faketensor")
        )


def test_gradients_match_the_dense_layers():
    dense, grad = ops.dequantize(DATA, LAYOUT, torch.float32), torch.randn(2, 3, 128)
    x, bias = torch.randn(2, 3, 256, requires_grad=True), torch.randn(128, requires_grad=True)
    ops.linear(x, DATA, LAYOUT, bias).backward(grad)
    assert relative_error(x.grad, grad @ dense) < 1e-5
    assert relative_error(bias.grad, grad.sum((0, 1))) < 1e-6


def test_autocast_sets_the_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.linear(torch.randn(1, 256), DATA, LAYOUT, torch.randn(128)).dtype == torch.bfloat16


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_a_dense_head_matches_torch(rows):
    x, weight, bias = torch.randn(1, rows, 100).bfloat16(), torch.randn(77, 100).bfloat16(), torch.randn(77).bfloat16()
    with torch.no_grad():
        assert relative_error(ops.dense_linear(x, weight, bias), x.float() @ weight.float().T + bias) < 0.004


@pytest.mark.parametrize(
    ("x", "data", "bias", "message"),
    [
        (torch.ones(2, 255), DATA, None, "expected rows of 256"),
        (torch.ones(2, 256).double(), DATA, None, "got torch.float64"),
        (torch.ones(2, 256), DATA[:-1], None, f"expected {LAYOUT.nbytes} contiguous packed bytes"),
        (torch.ones(2, 256), DATA.repeat(2)[::2], None, "contiguous packed bytes"),
        (torch.ones(2, 256), DATA.float(), None, "got torch.float32"),
        (torch.ones(2, 256), DATA.to("meta"), None, "is on meta, and its input on cpu"),
        (torch.ones(2, 256), DATA, torch.ones(127), "bias of 128"),
    ],
)
def test_a_tensor_that_does_not_fit_never_reaches_a_kernel(x, data, bias, message):
    with pytest.raises(ValueError, match=message):
        ops.linear(x, data, LAYOUT, bias)


def test_ten_thousand_calls_give_one_answer_in_flat_memory():
    def resident_kib():
        return int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    x = torch.randn(2, 256).bfloat16()
    wanted, before = ops.linear(x, DATA, LAYOUT), resident_kib()
    assert all(torch.equal(ops.linear(x, DATA, LAYOUT), wanted) for _ in range(10_000))
    assert resident_kib() - before < 1024
