"""The engine-neutral half: a layer built from traced copies equals the same copies made on dense tensors."""

import random

import pytest
import torch
from torch import nn

from quant_methods.checkpoint import open_checkpoint
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from quant_methods.kernels import ops
from qx.serving.layers import PackedLinearMethod
from qx.serving.tracing import Blank, Source, StandIn
from tests.corpus import corpus_folder, relative_error


def stand_in_and_dense(folder, module="self_attn.q_proj"):
    weight = find_weights(open_checkpoint(corpus_folder(folder)))[f"model.layers.0.{module}"].load()
    dense = ops.dequantize(weight.data, weight.layout, torch.float32)
    return StandIn.of(Source(module, tuple(dense.shape), lambda: weight), torch.float32), dense


@pytest.fixture(scope="module")
def sources():
    folders = ["gptq-4bit-g32-asym-descact", "awq-gemm-g32-qwen2-bias", "exl3-qwen2-bias-3bpw-mul1"]
    dense = torch.randn(256, 256) / 50
    return [*map(stand_in_and_dense, folders), (dense, dense)]


def traced_layer(rows, columns):
    layer, method = nn.Module(), PackedLinearMethod()
    method.create_weights(layer, columns, [rows], columns, rows, torch.float32)
    layer.weight = Blank.replacing(layer.weight, "layer.weight")
    return layer, method


@pytest.mark.parametrize("seed", range(8))
def test_any_slices_in_any_order_with_padding(seed, sources):
    rng = random.Random(seed)
    columns, padding = rng.randint(1, 256), rng.choice([0, 7])
    first_column = rng.randint(0, 256 - columns)
    heights = [rng.randint(1, 200) for _ in sources]
    copies = [(sum(heights[:i]) + i * padding, rng.randint(0, 256 - n), n, sources[i]) for i, n in enumerate(heights)]
    rng.shuffle(copies)
    layer, method = traced_layer(sum(heights) + len(sources) * padding, columns + padding)
    wanted = torch.empty(layer.weight.shape)

    for kind, target in enumerate([layer.weight, wanted]):
        target.data.zero_()
        for row, first_row, height, source in copies:
            piece = source[kind].narrow(0, first_row, height)[:, first_column : first_column + columns]
            piece = piece.contiguous() if seed % 2 else piece
            target.data[row : row + height].narrow(1, 0, columns).copy_(piece)
    method.build(layer, torch.device("cpu"), {})

    x = torch.randn(3, columns + padding)
    assert relative_error(method.apply(layer, x), x @ wanted.T) < 1e-5
    assert not hasattr(layer, "weight") and not any(stand_in.owner.expanded for stand_in, _ in sources[:3])


def test_a_rank_of_a_padded_vocabulary(sources):
    (stand_in, dense), (layer, method) = sources[1], traced_layer(192, 256)
    layer.weight[:150].data.copy_(stand_in[100:250])
    layer.weight[150:].data.fill_(0)
    method.build(layer, torch.device("cpu"), {})
    ids = torch.tensor([0, 149, 31])
    torch.testing.assert_close(method.embedding(layer, ids), dense[ids + 100])


def test_a_weight_that_the_engine_computes_with_has_its_true_values():
    stand_in, dense = stand_in_and_dense("awq-gemm-g32-qwen2-bias")

    def interleave(weight):
        return weight[64:].view(3, 2, 32, 256).transpose(1, 2).reshape(192, 256) * 2

    assert torch.equal(interleave(stand_in), interleave(dense)) and stand_in.owner.expanded
    assert torch.equal(torch.empty(256, 256).copy_(stand_in.t()), dense.T)


def test_what_cannot_be_followed_is_refused(sources):
    stand_in, (layer, _) = sources[0][0], traced_layer(256, 256)
    with pytest.raises(CheckpointError, match=r"changes self_attn\.q_proj in place"):
        stand_in.mul_(2)
    with pytest.raises(CheckpointError, match=r"reads the dense values of layer\.weight"):
        layer.weight.sum()
    with pytest.raises(CheckpointError, match=r"fills layer\.weight in an order"):
        layer.weight.data[::2].copy_(stand_in[:128])
    with pytest.raises(CheckpointError, match=r"takes \[256, 256\], but is given \[1, 256\]"):
        layer.weight.data.copy_(stand_in[:1])
