"""Slices and other views of a packed weight act as those of a dense one, or raise."""

import copy
import io
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from qx.transformers.modules import PackedModule
from tests.corpus import relative_error
from tests.transformers.helpers import ARCHITECTURES, load, logits

LAYERS = [
    ("llama", "model.layers.0.mlp.up_proj"),
    ("gpt2", "transformer.h.0.mlp.c_fc"),
    ("llama", "model.embed_tokens"),
]


@pytest.fixture(scope="module", params=LAYERS, ids=[name for _, name in LAYERS])
def original(request):
    file, name = request.param
    return load(ARCHITECTURES / f"{file}.gguf", torch.bfloat16).get_submodule(name)


def with_twin(original):
    layer, twin = copy.deepcopy(original), nn.Module()
    twin.weight = nn.Parameter(layer.dequantize(), requires_grad=False)
    return layer, twin


VIEWS = {
    "row": lambda w: w[3],
    "element": lambda w: w[3][5],
    "column": lambda w: w[:, 2],
    "steps": lambda w: w.data[1:9:2, ::3],
    "data of a slice": lambda w: w[2:4].data[1],
    "detach": lambda w: w.detach()[4].detach(),
    "T": lambda w: w.T[5],
    "mT": lambda w: w.mT[1:3].T,
    "view": lambda w: w.view(-1)[7:99],
    "bits": lambda w: w.view(torch.int16)[1],
    "reshape": lambda w: w.reshape(2, -1, 4)[1],
    "flatten": lambda w: torch.flatten(input=w),
    "narrow": lambda w: w.narrow(0, 2, 3),
    "chunk": lambda w: w.chunk(2)[1],
    "iteration": lambda w: next(iter(w)),
    "diagonal": lambda w: w.diagonal(),
    "no conversion": lambda w: w[1].to(torch.bfloat16).contiguous().cpu(),
    # These are copies, and a write to one must not reach the module.
    "indexes": lambda w: w[[1, 4]],
    "conversion": lambda w: w[1].float(),
    "T made contiguous": lambda w: w.T.contiguous(),
    "T reshaped": lambda w: w.T.reshape(-1),
    "deep copy": lambda w: copy.deepcopy(w[1]),
}
WRITES = {
    "copy_": lambda view: view.copy_(torch.ones(view.shape)),
    "item": lambda view: view.__setitem__(..., 3),
    "out=": lambda view: torch.add(view, 1, out=view),
    "init": lambda view: nn.init.constant_(view, 2),
    "foreach": lambda view: torch._foreach_add_([view], 1),
}


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, *(pytest.param(it, marks=pytest.mark.slow) for it in (torch.enable_grad, torch.inference_mode))],
)
def test_a_view_reads_packed_and_a_write_through_it_acts_as_on_a_dense_weight(original, mode):
    for name, view_of in VIEWS.items():
        for how, write in WRITES.items():
            layer, twin = with_twin(original)
            with mode():
                view, wanted = view_of(layer.weight), view_of(twin.weight)
                assert torch.equal(view, wanted) and isinstance(layer, PackedModule), name
                write(view), write(wanted)
            assert torch.equal(layer.weight, twin.weight), (name, how)
            assert torch.equal(view, wanted), (name, how)
            assert isinstance(layer, PackedModule) == torch.equal(twin.weight, original.dequantize()), (name, how)


def several_views(module):
    first, second, whole = module.weight[0], module.weight[1], module.weight
    first.fill_(1), second.add_(first), whole[2].copy_(second), first.mul_(3)


def view_outlives_a_write(module):
    row = module.weight[0]
    module.weight.data += 1
    row.mul_(2)


def restored(module):
    before = module.weight.data
    module.weight.data = before * 2
    module.weight.data = before


def kept_across_a_replacement(module):
    rows, whole = module.weight[:2], module.weight.data
    module.weight = nn.Parameter(torch.zeros_like(whole), requires_grad=False)
    module.weight[:2], module.weight[5] = rows, whole[7]


def shared_with_another_parameter(module):
    other = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    other.data = module.weight.data
    other.data.mul_(2)


def put_back_after_a_replacement(module):
    before = module.weight.data
    module.weight = nn.Parameter(torch.zeros_like(before))
    module.weight.data = before


def reshaped_in_place(module):
    module.weight.t_()


def given_other_storage(module):
    module.weight.set_(torch.ones_like(module.weight))


def view_outlives_unfreezing(module):
    row = module.weight[0]
    module.requires_grad_()
    with torch.no_grad():
        row.mul_(2)


def trained_slice(module):
    rows = nn.Parameter(module.weight[:2])
    rows.sum().backward()
    torch.optim.SGD([rows], lr=1).step()


def one_element_at_a_time(module):
    module.weight[1].apply_(lambda value: value + 1)


def through_dlpack(module):
    torch.from_dlpack(module.weight[1]).zero_()


@pytest.mark.parametrize(
    "edit",
    [
        *(several_views, view_outlives_a_write, restored, kept_across_a_replacement, trained_slice),
        *(reshaped_in_place, given_other_storage, view_outlives_unfreezing),
        *(one_element_at_a_time, through_dlpack, shared_with_another_parameter, put_back_after_a_replacement),
    ],
)
def test_edits_end_as_on_a_dense_weight(original, edit):
    layer, twin = with_twin(original)
    edit(layer), edit(twin)
    assert torch.equal(layer.weight, twin.weight)


def test_what_cannot_take_effect_raises():
    layer = load(ARCHITECTURES / "llama.gguf").model.layers[0].mlp.up_proj
    for array in layer.weight.numpy(), layer.weight.detach()[1].numpy(), np.asarray(layer.weight[:, 1]):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    layer.weight[1].numpy().copy()[0] = 1

    row = layer.weight[1]
    layer.weight = nn.Parameter(layer.weight * 2)
    with pytest.raises(RuntimeError, match="since been replaced"):
        row.zero_()


def test_a_slice_is_saved_as_a_plain_tensor_and_leaves_no_dense_copy(original):
    row, file = original.weight[1], io.BytesIO()
    torch.save(row, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), original.dequantize()[1])
    assert (f"{row[2]:.3f}", repr(row)) == (f"{original.dequantize()[1, 2]:.3f}", repr(original.dequantize()[1]))
    whole, dense = original.weight, weakref.ref(row.dense_copy.values)
    del row
    assert dense() is None and whole.is_packed


def test_a_slice_of_one_model_can_start_another_layer(original):
    other = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    other.data = original.weight.data[:4]
    assert torch.equal(other, original.dequantize()[:4])
    other.data.zero_()
    assert torch.equal(original.weight[:4], original.dequantize()[:4])


@torch.no_grad()
def test_rows_of_a_tied_embedding_and_head_are_one_weight():
    model, dense = load(ARCHITECTURES / "gemma3.gguf"), load(ARCHITECTURES / "gemma3.gguf").dequantize()
    for each in model, dense:
        embedded, scored = each.get_input_embeddings().weight[17], each.lm_head.weight[42]
        embedded.copy_(each.lm_head.weight[:9].mean(0)), scored.mul_(-2)
    assert relative_error(logits(model), logits(dense)) < 1e-5
