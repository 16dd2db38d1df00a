"""Single layers as engines cut, fuse and feed them, where other tools have given wrong numbers or refused."""

from itertools import permutations

import gguf
import pytest
import torch
from torch import nn

from quant_methods.checkpoint.contents import QX_FORMAT
from quant_methods.formats import find_weights
from quant_methods.formats.gptq import gptq_tensors
from quant_methods.kernels import ops
from qx.serving.layers import PackedLinearMethod
from qx.serving.tracing import Blank, Source, StandIn
from tests.corpus import relative_error
from tests.formats.helpers import LAYERS, dense, in_memory, random_layer, sample
from tests.kernels.contract import check_contract
from tests.kernels.weights import kinds, random_weight

WIDTH = 256


def packed(tensors, quantization, name="layer", config=None):
    tensors = {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}
    return find_weights(in_memory(tensors, quantization, config))[name].load()


def from_sample(name):
    layer = sample(name)
    return packed(layer.tensors, layer.quantization, layer.module, layer.config)


def gptq(rows, columns=WIDTH, bits=4, g_idx=None):
    """A packed weight, and its values by the format's definition."""
    fields, values = random_layer(bits, rows, columns, 128, g_idx)
    return packed(gptq_tensors(*fields, bits), {"quant_method": "gptq", "sym": False, "bits": bits}), values


def ggml(rows, kind):
    """Random blocks, small enough that each float16 in them is finite, and the `gguf` library's values."""
    blocks = torch.randint(0, 32, (rows, gguf.GGML_QUANT_SIZES[kind][1]), dtype=torch.uint8)
    return packed({kind.name.lower(): blocks}, QX_FORMAT), torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))


def linear(x, weight):
    return ops.linear(x, weight.data, weight.layout)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(("columns", "shuffled"), [(512, True), (384, False)], ids=["act-order", "straddling groups"])
def test_ranks_that_share_the_inputs_sum_to_the_whole(ranks, columns, shuffled):
    weight, values = gptq(32, columns, g_idx=torch.randperm(columns) // 128 if shuffled else None)
    x, step = torch.randn(3, columns), columns // ranks
    shares = [linear(x[:, at : at + step], weight.cut_columns(at, at + step)) for at in range(0, columns, step)]
    assert relative_error(sum(shares), x @ values.T) < 1e-5


def test_eight_ranks_may_each_hold_half_of_a_hadamard_block():
    weight, x, starts = random_weight(kinds(512, 512)["mul1-4"]), torch.randn(3, 512), range(0, 512, 64)
    wanted = x @ dense(weight).T
    assert relative_error(torch.cat([linear(x, weight.cut_rows(at, at + 64)) for at in starts], 1), wanted) < 1e-5
    shares = [linear(x[:, at : at + 64], weight.cut_columns(at, at + 64)) for at in starts]
    assert relative_error(sum(shares), wanted) < 1e-5


@pytest.mark.parametrize("rows", [8, 32, 60, 96])
@pytest.mark.parametrize("columns", [64, 192, 10944])
def test_shapes_off_any_tile_multiply(rows, columns):
    weight, values = gptq(rows, columns)
    for count in 1, 17:
        x = torch.randn(count, columns)
        assert relative_error(linear(x, weight), x @ values.T) < 1e-5
    check_contract(weight, values)


def engine_layer(parts, order):
    """A fused layer, filled as the servers' weight loaders fill one. A part is a weight, or None, and its values."""
    heights, columns = [len(values) for _, values in parts], parts[0][1].shape[1]
    layer, method = nn.Module(), PackedLinearMethod()
    method.create_weights(layer, columns, heights, columns, sum(heights), torch.float32)
    layer.weight = Blank.replacing(layer.weight, "layer.weight")
    for index in order:
        weight, values = parts[index]
        source = Source(f"part {index}", tuple(values.shape), lambda weight=weight: weight)
        loaded = values if weight is None else StandIn.of(source, torch.float32)
        layer.weight.data.narrow(0, sum(heights[:index]), heights[index]).copy_(loaded)
    method.build(layer, torch.device("cpu"), {})
    return layer, method


Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
FUSIONS = {
    "Q4_K, Q4_K, Q6_K": lambda: [ggml(96, Q4_K), ggml(32, Q4_K), ggml(16, Q6_K)],
    "int4, int8, bfloat16": lambda: [gptq(96), gptq(32, bits=8), (None, torch.randn(16, WIDTH).bfloat16())],
    "no values": lambda: [gptq(96), ggml(32, Q6_K)],
    "keys as values": lambda: [gptq(96), *[ggml(32, Q6_K)] * 2],
}


@pytest.mark.parametrize("fusion", FUSIONS)
def test_mixed_parts_of_a_fused_layer_may_arrive_in_any_order(fusion):
    parts, x = FUSIONS[fusion](), torch.randn(3, WIDTH)
    for order in permutations(range(len(parts))):
        layer, method = engine_layer(parts, order)
        outputs = method.apply(layer, x).split([len(values) for _, values in parts], 1)
        for output, (_, values) in zip(outputs, parts, strict=True):
            assert relative_error(output, x @ values.float().T) < 1e-5, order


def test_an_engine_finds_every_format_under_the_name_that_its_lora_looks_for():
    for path in LAYERS.iterdir():
        weight = from_sample(path.stem)
        layer, _ = engine_layer([(weight, dense(weight))], [0])
        assert [name for name, _ in layer.named_parameters()] == ["qweight"], path.stem


@pytest.mark.parametrize("name", ["awq-gemv-g64", "gptq-3bit-g64-asym", "exl3-halfbits-mul1", "ct-nvfp4", "bnb-int8"])
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("loud", [1e5, 1e8])
def test_one_channel_beyond_float16_passes_forward_and_backward(name, rows, loud):
    weight = from_sample(name)
    values = dense(weight)
    x, grad = (torch.randn(rows, width).bfloat16() for width in values.shape[::-1])
    x[:, 5] = grad[:, 5] = loud
    output = linear(x.requires_grad_(), weight)
    output.backward(grad)
    assert relative_error(output, x.float() @ values.T) < 0.01
    assert relative_error(x.grad, grad.float() @ values) < 0.02
    assert loud < 1e8 or min(output.abs().max(), x.grad.abs().max()) > torch.finfo(torch.float16).max
