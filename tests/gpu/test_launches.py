"""What the host does for a call: its launches, uploads and calls of Python. No kernel runs."""

import sys
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.jit import KernelInterface

from quant_methods.kernels import backends, ops, reference, triton
from quant_methods.kernels.triton import multiplying, planning, resident, tiles
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import Grouped
from quant_methods.weights.merging import merged_parts
from quant_methods.weights.packed import PackedWeight
from tests.corpus import corpus_folder

pytestmark = pytest.mark.triton
REAL_HARDWARE = tiles.hardware.__wrapped__
REAL_PLAN_FOR = planning.plan_for


@pytest.fixture
def launches(monkeypatch):
    names = []
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda self, grid: lambda *_, **__: names.append(self.__name__))
    monkeypatch.setattr(tiles, "hardware", lambda device: tiles.Hardware(132, "hopper"))
    monkeypatch.setattr(ops, "backend", lambda device_type: triton)
    monkeypatch.setattr(triton, "checked", lambda kernel, *_: kernel)
    return names


def blank(rows, columns):
    return PackedWeight.empty(Layout.of(Grouped(rows, columns, 4, 128, zero=8)))


def multiply(weight, count, dtype=torch.bfloat16):
    multiplying.linear(torch.zeros(count, weight.layout.in_features, dtype=dtype), weight.data, weight.layout)


def python_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls.count("call")


def test_a_fused_layer_is_one_product(launches):
    (merged,) = merged_parts(blank(512, 1024), blank(128, 1024), blank(128, 1024))
    multiply(merged, 1)
    assert launches == ["multiply", "step"]  # the second adds the splits


@pytest.mark.parametrize(
    ("generation", "dtype", "count", "kernel"),
    [
        ("hopper", torch.bfloat16, 129, "multiply"),
        ("ampere", torch.float16, 512, "multiply"),
        ("hopper", torch.bfloat16, 513, "decode_block"),
        ("hopper", torch.float32, 16, "multiply"),
        ("hopper", torch.float32, 17, "decode_block"),
        ("turing", torch.float16, 17, "decode_block"),
    ],
)
def test_which_batches_are_decoded_to_memory(launches, monkeypatch, generation, dtype, count, kernel):
    monkeypatch.setattr(tiles, "hardware", lambda device: tiles.Hardware(132, generation))
    multiply(blank(32, 128), count, dtype)
    assert launches == [kernel]


def test_a_t4_is_warned_of_and_amd_gets_the_kernels(monkeypatch):
    properties = SimpleNamespace(name="Tesla T4", major=7, multi_processor_count=40)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.warns(UserWarning, match="no tensor cores on Tesla T4"):
        assert REAL_HARDWARE(0).generation == "turing"
    monkeypatch.setattr(torch.version, "hip", "7.0")
    properties.major = 9
    assert REAL_HARDWARE(0).generation == "amd" and backends._cuda_backend() is triton


def test_a_server_does_not_start_without_triton(monkeypatch):
    monkeypatch.setattr(backends, "backend", lambda device_type: reference)
    with pytest.raises(RuntimeError, match="needs Triton"):
        backends.forbid_reference()


def test_the_hosts_work_does_not_grow_with_the_number_of_experts(launches, monkeypatch):
    monkeypatch.setattr(planning, "plan_for", REAL_PLAN_FOR)  # the interpreter's bounds check visits every expert

    def calls(count):
        gate_up, down = [blank(256, 128) for _ in range(count)], [blank(128, 128) for _ in range(count)]
        arguments = torch.zeros(1, 128), torch.zeros(1, 2, dtype=torch.int64), torch.ones(1, 2), gate_up, down, "silu"
        ops.experts(*arguments)
        return python_calls(lambda: ops.experts(*arguments))

    assert calls(128) == calls(4) < 150


@pytest.fixture
def experts(launches, monkeypatch):
    from qx.transformers import experts
    from tests.transformers.helpers import load

    monkeypatch.setattr(experts, "_takes_all_experts", lambda x: True)
    with torch.no_grad():
        yield load(corpus_folder("gptq-4bit-qwen3moe")).model.layers[0].mlp.experts


def route(experts, *ids):
    return experts(torch.zeros(1, 256), torch.tensor([ids]), torch.ones(1, len(ids)))


def test_transformers_experts_upload_once_and_can_then_be_captured(experts, monkeypatch):
    route(experts, 0, 1)
    monkeypatch.setattr(resident, "is_capturing", lambda device: True)  # an upload now raises
    monkeypatch.setattr(resident, "_captured", {})
    listed = experts._listed
    route(experts, 2, 3)
    assert experts._listed is listed and len(resident._captured) == 1
    planning._plans.clear()
    with pytest.raises(RuntimeError, match="one ordinary call"):
        route(experts, 2, 3)


@pytest.mark.parametrize("change", ["hook", "wrapper", "forward", "bias", "weight", "move"])
def test_transformers_experts_notice_a_change(experts, launches, change):
    route(experts, 0, 1)
    expert, listed = experts._modules["2"], experts._listed
    layer = expert.up_proj
    if change == "hook":
        layer.register_forward_hook(lambda *_: None)
    elif change == "wrapper":
        expert.up_proj = torch.nn.Sequential(layer)
    elif change == "forward":
        layer.forward = layer.forward
    elif change == "bias":
        layer.bias = torch.nn.Parameter(torch.zeros(layer.out_features))
    elif change == "weight":
        layer.packed = torch.nn.Parameter(layer.packed.clone(), requires_grad=False)
    else:
        experts.to("cpu")
    launches.clear()
    route(experts, 2, 3)
    assert vars(experts).get("_listed") is not listed
    assert ("route" in launches) == (change in ("weight", "move"))
