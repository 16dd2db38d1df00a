"""Recorded operations, replayed on other inputs, against torch."""

import random

import pytest
import torch
from torch.nn import functional

from quant_methods.kernels import ops
from quant_methods.kernels.cpu.replay.program import Queue
from quant_methods.kernels.cpu.replay.steps import Kind, NotRecordable
from quant_methods.kernels.cpu.replay.tracing import Trace
from quant_methods.kernels.cpu.watch import Watch
from tests.kernels.weights import kinds, random_weight

NATIVE = {
    "arithmetic": lambda a, b: (2 - a) * b / (a.abs() + 1) - (-b) + a.square().pow(3).pow(-0.5).clamp(max=5),
    "broadcast": lambda a, b: a[:, :1] * b[:1, :, -1:] + a.transpose(0, 1)[0, :, None],
    "casts": lambda a, b: (a.float() * b.half()).bfloat16(),
    "logs": lambda a, b: (a.abs() + 0.1).log() + b.abs().log1p() + a.abs().sqrt() + (b * b + 1).rsqrt(),
    "exp": lambda a, b: torch.stack([a.exp(), (b * 1e-3).tanh() * 1e3, b.tanh(), (a * 4).floor()], 1),
    "gates": lambda a, b: torch.cat([functional.silu(a), functional.softplus(b * 9), a.sigmoid(), b.relu()], -1),
    "gelu": lambda a, b: functional.gelu(a) + functional.gelu(b, approximate="tanh"),
    "masks": lambda a, b: torch.where(a > b, a, 0.5).masked_fill(~(b < 0.3), -2) + (a == a).to(a.dtype),
    "sums": lambda a, b: a.sum(1) + b.mean(-1, keepdim=True)[:, 0] + a.amax(0)[0] + torch.maximum(a, b)[:, 0],
    "softmax": lambda a, b: a.softmax(-1) + b.softmax(1, dtype=torch.float32),
    "layer norm": lambda a, b: functional.layer_norm(a, a.shape[-1:], b[0, 0], b[0, 1]),
    "in place": lambda a, b: a.clone().mul_(b).add_(torch.ones_like(a))[..., ::2].fill_(3).add(b[..., ::2]),
    "repeats": lambda a, b: a.repeat_interleave(2, -1) + b.repeat(1, 1, 2),
    "top": lambda a, b: b.gather(-1, a.round().topk(3).indices.clone()) * a.topk(3, sorted=False).values,
    "scatter": lambda a, b: (
        torch.zeros_like(a).scatter_(1, a.topk(1, dim=1).indices, 1).scatter(-1, b.topk(2).indices, a)
    ),
    "index": lambda a, b: a[0].T[b[0].topk(2).indices],
}


def record(function, inputs, parameters=(), states=()):
    trace = Trace(inputs, parameters, states)
    with torch.no_grad(), trace.watching():
        result = function(*inputs)
    program, (out,) = trace.finish([result])

    def replay(*tensors):
        queue = Queue()
        queue.make_room(program)
        bound = [queue.scratch.fill_(0xFF), *tensors]
        assert program.bind(bound)
        queue.add(program, bound)
        queue.run()
        return out

    return program, replay


def kinds_of(program):
    return [step.kind for step in program.steps]


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_native_operations_match_torch(name, dtype, isa):
    rng = random.Random(f"{name}{dtype}{isa}")
    shape = rng.randint(1, 3), rng.randint(2, 5), rng.choice([3, 8, 37, 600])

    def inputs():
        return torch.randn(shape).to(dtype), torch.randn(shape[::-1]).to(dtype).permute(2, 1, 0)

    with torch.inference_mode(dtype is torch.bfloat16):
        program, replay = record(NATIVE[name], inputs())
    assert kinds_of(program).count(Kind.TORCH) == (name == "top")  # it rounds, to have ties
    later = inputs()
    wanted = NATIVE[name](*later)
    tolerance = max(3 * torch.finfo(dtype if name == "softmax" else wanted.dtype).eps, 1e-5)
    torch.testing.assert_close(replay(*later), wanted, rtol=tolerance, atol=tolerance)


def test_other_operations_run_in_torch_between_the_native_ones():
    def function(a):
        return (a.sin() * 2).cumsum(-1).sort(-1).values.double().add(1).float().mul_(3).erf_() + a.argmax(-1, True) * 3

    program, replay = record(function, [torch.randn(4, 9)])
    later = torch.randn(4, 9)
    assert {Kind.TORCH, Kind.MAP} == set(kinds_of(program))
    torch.testing.assert_close(replay(later), function(later))


STRANGER = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a: a * a.sum().item(), "_local_scalar_dense"),
        (lambda a: a * a.tolist()[0], "in Python"),
        (lambda a: a + 1 if a[0] > 0 else a, "_local_scalar_dense"),
        (lambda a: a[a > 0], "index"),
        (lambda a: a + torch.rand(3), "rand"),
        (lambda a: a + STRANGER, "neither its own"),
        (lambda a: a.add_(1), "writes to an argument"),
    ],
)
def test_what_a_later_token_would_do_otherwise_is_refused(function, cause):
    with pytest.raises(NotRecordable, match=cause):
        record(function, [torch.randn(3)])


def test_an_input_of_another_shape_layout_or_dtype_is_not_bound():
    program, _ = record(lambda a: a + 1, [torch.randn(2, 3)])
    scratch = torch.zeros(program.scratch_bytes, dtype=torch.uint8)
    assert program.bind([scratch, torch.randn(2, 3)])
    for other in torch.randn(2, 4), torch.randn(3, 2).T, torch.randn(2, 3).half(), torch.randn(2, 3, device="meta"):
        assert not program.bind([scratch, other])
    assert not program.bind([scratch[1:], torch.randn(2, 3)])


def test_an_index_out_of_range_is_an_error():
    _, replay = record(lambda a, ids: a[ids], [torch.randn(5, 3), torch.tensor([4])])
    with pytest.raises(IndexError, match="out of range"):
        replay(torch.randn(5, 3), torch.tensor([5]))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("rows", [1, 5])
def test_products_of_one_input_are_one_step_and_read_live_weights(rows, threads, isa, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    weights = [random_weight(kinds(96, 256)[name]) for name in ("affine4", "affine4", "zeros4", "act-order")]
    down, up, bias = torch.randn(8, 256), torch.randn(96, 8), torch.randn(96)

    def function(x):
        adapted = functional.linear(functional.linear(x.float(), down), up, bias)
        return torch.cat([*(ops.linear(x, each.data, each.layout).float() for each in weights), adapted], -1)

    program, replay = record(
        function, [torch.randn(rows, 256).bfloat16()], [down, up, bias, *(it.data for it in weights)]
    )
    assert kinds_of(program).count(Kind.PRODUCTS) == 2
    down.mul_(2)
    later = torch.randn(rows, 256).bfloat16()
    torch.testing.assert_close(replay(later), function(later), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 2])
def test_an_adapters_scale_sum_and_cast_are_part_of_its_product(rows, isa):
    weight, down, up = random_weight(kinds(96, 256)["affine4"]), torch.randn(8, 256), torch.randn(96, 8)

    def function(x):
        base = ops.linear(x, weight.data, weight.layout)
        return (base + functional.linear(functional.linear(x.float(), down), up) * 0.3).to(x.dtype).neg()

    program, replay = record(function, [torch.randn(rows, 256).bfloat16()], [down, up, weight.data])
    assert kinds_of(program) == [Kind.PRODUCTS] * 2 + [Kind.MAP] * (2 if rows == 1 else 4)
    later = torch.randn(rows, 256).bfloat16()
    torch.testing.assert_close(replay(later), function(later))


def test_a_state_is_updated_where_it_lies():
    def function(query, key, value, decay, rate):
        copy = state.clone()
        out, updated = torch.ops.qx.recur(copy, query, key, value, decay, rate, True)
        state.copy_(copy.copy_(updated))
        return out

    def inputs():
        return [*torch.randn(3, 1, 1, 2, 16), -torch.rand(1, 1, 2, 1), torch.rand(1, 1, 2, 1)]

    state = torch.randn(1, 2, 16, 16)
    program, replay = record(function, [each.clone() for each in inputs()], states=[state])
    assert kinds_of(program) == [Kind.RECUR, Kind.MAP]
    later, replayed_state = inputs(), state.clone()
    assert torch.equal(replay(*later, replayed_state), function(*later)) and torch.equal(replayed_state, state)


@pytest.mark.parametrize(
    "change",
    [
        lambda items, names, tensor: items.append(2),
        lambda items, names, tensor: items.pop(),
        lambda items, names, tensor: names.update(a=[]),
        lambda items, names, tensor: names.update(b=None),
        lambda items, names, tensor: tensor.set_(torch.zeros(2)),
    ],
)
def test_a_watch_notices_each_change(change):
    objects = [1], {"a": []}, torch.zeros(2)
    watch = Watch(objects)
    objects[2].add_(1)
    assert watch.is_unchanged()
    change(*objects)
    assert not watch.is_unchanged()
