"""The shorter ways of loading and cutting a weight give the bytes of the general ones."""

import random

import pytest
import torch

from quant_methods.formats import filling, find_weights
from quant_methods.formats.awq import awq_tensors
from quant_methods.formats.gptq import gptq_tensors
from quant_methods.weights import packed
from quant_methods.weights.packed import PackedWeight
from tests.formats.helpers import LAYERS, in_memory, random_layer, sample
from tests.kernels.weights import kinds, random_weight


def stored(tensors, quantization, name="layer", config=None):
    return find_weights(in_memory({f"{name}.{key}": it for key, it in tensors.items()}, quantization, config))[name]


def assert_filled_alike(module, monkeypatch):
    shorter = module.load()
    monkeypatch.setattr(filling, "_fill_strips", lambda *arguments: False)
    assert torch.equal(shorter.data, module.load().data)


@pytest.mark.parametrize("name", sorted(path.stem for path in LAYERS.iterdir()))
def test_peers_modules_are_filled_alike(name, monkeypatch):
    layer = sample(name)
    assert_filled_alike(stored(layer.tensors, layer.quantization, layer.module, layer.config), monkeypatch)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("columns", [96, 4096])  # in one block of rows, and in two
def test_gptq_of_every_width_is_filled_alike(bits, columns, monkeypatch):
    fields, _ = random_layer(bits, 288, columns)
    config = {"quant_method": "gptq", "format": "gptq_v2", "sym": False}
    assert_filled_alike(stored(gptq_tensors(*fields, bits, "gptq_v2"), config), monkeypatch)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 8, "awq"])
@pytest.mark.parametrize("odd_one", [None, (0, 0), (0, 1), (1, 0), (63, 3), (slice(1, None, 2),)])
def test_one_zero_point_that_differs_is_noticed(bits, odd_one):
    (codes, scales, zeros, g_idx), _ = random_layer(4 if bits == "awq" else bits, 64)
    zeros.fill_(2)
    if odd_one:
        zeros[odd_one] = 3
    if bits == "awq":
        module = stored(awq_tensors(codes, scales, zeros), {"quant_method": "awq"})
    else:
        module = stored(gptq_tensors(codes, scales, zeros, g_idx, bits), {"quant_method": "gptq", "sym": False})
    assert module.layout.parts[0].matrix.zero == (None if odd_one else 2)


@pytest.mark.parametrize("kind", kinds())
def test_rows_are_cut_and_pasted_alike(kind, monkeypatch):
    weight, dice = random_weight(kinds(100)[kind]), random.Random(kind)
    rows = weight.layout.out_features
    runs = [(0, 32), (32, rows), (16, 40), (dice.randrange(32), dice.randrange(32, rows))]

    def cut_and_paste():
        for start, stop in runs:
            piece, pasted = weight.cut_rows(start, stop), PackedWeight.empty(weight.layout)
            pasted.paste_rows(piece, start)
            yield from (piece.data, pasted.data)

    shorter = list(cut_and_paste())
    monkeypatch.setattr(packed, "_byte_runs", lambda *arguments: None)
    assert all(map(torch.equal, shorter, cut_and_paste()))
