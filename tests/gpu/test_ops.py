"""The back end behind the public ops: its self-check, gradients, compilation and CUDA graphs."""

import pytest
import torch

from quant_methods.kernels import backends, ops, reference
from quant_methods.kernels.triton import mixture, multiplying, selfcheck
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import Grouped
from quant_methods.weights.packed import PackedWeight
from tests.corpus import relative_error
from tests.gpu import checks
from tests.gpu.test_paths import expert_weights, weight_of
from tests.kernels.weights import kinds, random_weight

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_backend")]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def weight(device):
    return weight_of(Grouped(24, 64, 4, 32, zero=None), device)


def test_every_op_passes_its_check(device, weight):
    data, layout, matrix = weight.data, weight.layout, checks.dense(weight)
    x, ids = torch.randn(2, 64, device=device, requires_grad=True), torch.tensor([3], device=device)
    y = ops.linear(x, data, layout)
    y.sum().backward()
    checks.assert_close(y, x.cpu().double() @ matrix.T, torch.float32)
    checks.assert_close(x.grad, matrix.sum(0).expand(2, 64), torch.float32)
    checks.assert_close(ops.lookup(ids, data, layout, torch.float16), matrix[3:4], torch.float16)
    checks.assert_close(ops.dequantize(data, layout, torch.bfloat16), matrix, torch.bfloat16)

    gate_up, down = ([checks.moved(each, device) for each in weights] for weights in expert_weights("split"))
    arguments = x.detach(), torch.tensor([[2], [0]], device=device), x.detach()[:, :1], gate_up, down, "silu", True
    assert relative_error(ops.experts(*arguments), reference.experts(*arguments)) < 1e-5
    assert ops.backend_name(device) == "triton"
    assert list(selfcheck._passed.values()) == [True] * 6


@pytest.mark.parametrize("fault", ["is off by", "could not run"])
def test_a_faulty_kernel_is_named_once_and_replaced(device, weight, monkeypatch, fault):
    def faulty(operand, x, out, bias):
        out.copy_(x[:, :24] if fault == "is off by" else x)

    monkeypatch.setattr(multiplying, "project", faulty)
    x, state = torch.randn(2, 64, device=device), torch.get_rng_state()
    with pytest.warns(selfcheck.KernelWarning, match=f"`linear` for .*Grouped.* {fault}") as caught:
        results = [ops.linear(x, weight.data, weight.layout) for _ in range(2)]
    assert len(caught) == 1 and torch.equal(state, torch.get_rng_state())
    for y in results:
        checks.assert_close(y, x.cpu().double() @ checks.dense(weight).T, torch.float32)


def test_a_server_stops_at_a_faulty_kernel(device, weight, monkeypatch):
    monkeypatch.setattr(multiplying, "project", lambda operand, x, out, bias: out.fill_(1))
    monkeypatch.setattr(selfcheck, "may_fall_back", True)
    backends.forbid_reference()
    with pytest.raises(selfcheck.KernelError, match=r"`linear` for .*Grouped.* is off by .*`qx doctor --gpu`"):
        ops.linear(torch.randn(2, 64, device=device), weight.data, weight.layout)


def test_experts_are_checked_on_one_token_though_many_come_first(device, monkeypatch):
    combine = mixture.run
    monkeypatch.setattr(mixture, "run", lambda plan, x, *rest: combine(plan, x, *rest) * (2 if len(x) == 1 else 1))
    gate_up, down = ([checks.moved(each, device) for each in weights] for weights in expert_weights("fused"))
    x, ids = torch.randn(4, 64, device=device), torch.zeros(4, 1, dtype=torch.int64, device=device)
    with pytest.warns(selfcheck.KernelWarning, match="`experts` for .* is off by"):
        ops.experts(x, ids, x[:, :1], gate_up, down, "silu")


def test_an_expert_of_the_wrong_size_is_refused(device):
    gate_up, down = ([checks.moved(each, device) for each in weights] for weights in expert_weights("fused"))
    down[2] = PackedWeight(down[2].layout, down[2].data[:-64])
    x, ids = torch.randn(1, 64, device=device), torch.tensor([[0]], device=device)
    with pytest.raises(ValueError, match="expert weight 2 is not a packed 64 x 32"):
        ops.experts(x, ids, x[:, :1], gate_up, down, "silu")


def whole_layer(device):
    """A function of x and ids that uses tables, transforms, both products and experts."""
    nf4, exl3 = (checks.moved(random_weight(kinds(128, 128)[name]), device) for name in ("nf4", "mul1-4"))
    gate_up, down = ([checks.moved(each, device) for each in weights] for weights in expert_weights("mixed"))

    def layer(x, ids):
        x = x + ops.lookup(ids[:, 0], nf4.data, nf4.layout, x.dtype)
        x = ops.linear_transposed(ops.linear(x, exl3.data, exl3.layout), nf4.data, nf4.layout)
        return ops.experts(x[:, :64] / 8, ids, x[:, 64:66], gate_up, down, "silu")

    return layer


def layer_inputs(device, count):
    return torch.randn(count, 128, device=device).bfloat16(), torch.randint(3, (count, 2), device=device)


@needs_gpu
@pytest.mark.parametrize("count", [1, 200])
def test_a_cuda_graph_replays_on_new_inputs(device, count):
    layer, (x, ids), graph = whole_layer(device), layer_inputs(device, count), torch.cuda.CUDAGraph()
    layer(x, ids)
    with torch.cuda.graph(graph):
        out = layer(x, ids)
    for held, new in zip((x, ids), layer_inputs(device, count), strict=True):
        held.copy_(new)
    graph.replay()
    assert torch.equal(out, layer(x, ids))


@needs_gpu
def test_torch_compile_with_cuda_graphs(device):
    layer = whole_layer(device)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        inputs = layer_inputs(device, 4)
        assert relative_error(compiled(*inputs), layer(*inputs)) < 1e-2


@needs_gpu
def test_each_device_and_a_side_stream():
    for device in (torch.device("cuda", index) for index in range(min(torch.cuda.device_count(), 2))):
        weight, stream = checks.moved(random_weight(kinds()["nf4"]), device), torch.cuda.Stream(device)
        x = torch.randn(4, 512, device=device)
        checks.assert_close(
            ops.linear(x, weight.data, weight.layout), x.cpu() @ checks.dense(weight).float().T, x.dtype
        )
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            y = ops.linear(x * 2, weight.data, weight.layout)
        stream.synchronize()
        checks.assert_close(y, 2 * x.cpu().double() @ checks.dense(weight).T, x.dtype)


@needs_gpu
def test_a_matrix_of_more_than_two_to_the_31_weights(device):
    strips = weight_of(Grouped(32, 8192, 8, 8192, zero=128), "cpu")
    rows = 2**18 + 32
    weight = PackedWeight.empty(Layout.of(Grouped(rows, 8192, 8, 8192, zero=128)), device)
    weight.write({name: values.to(device) for name, values in strips.read().items()}, rows - 32)
    x, matrix = torch.randn(1, 8192).bfloat16(), checks.dense(strips)
    y = multiplying.linear(x.to(device), weight.data, weight.layout)
    checks.assert_close(y[:, -32:], x.double() @ matrix.T, x.dtype)
    checks.assert_close(ops.dequantize(weight.data, weight.layout, x.dtype)[-32:], matrix, x.dtype)
