"""A packed module's `weight`, as code written for dense layers uses it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from qx.transformers.modules import PackedModule
from tests.corpus import relative_error
from tests.transformers.helpers import ARCHITECTURES, load, logits


@pytest.fixture(params=["llama.gguf:model.layers.0.mlp.up_proj", "gpt2.gguf:transformer.h.0.mlp.c_fc"])
def layer(request):
    file, name = request.param.split(":")
    return load(ARCHITECTURES / file).get_submodule(name)


READS = [
    lambda w: w + 1,
    lambda w: w.T[3].clone(),
    lambda w: w.data.detach().double(),
    lambda w: torch.tensor(w.tolist()),
    lambda w: torch.ones(2, w.shape[0]) @ w,
    lambda w: torch.ones(2, w.shape[1]) @ w.T,
    lambda w: functional.linear(torch.ones(2, w.shape[1]), w, torch.ones(w.shape[0])),
    lambda w: functional.embedding(torch.tensor([1, 5]), w),
]


def test_reading_gives_the_dense_weight_and_leaves_the_module_packed(layer):
    for read in READS:
        assert relative_error(read(layer.weight), read(layer.dequantize())) < 1e-5
    assert isinstance(layer, PackedModule)


def add_to_data(module):
    module.weight.data += 0.5


def replace_data(module):
    module.weight.data = module.weight.data * 2


WRITES = {
    "+=": add_to_data,
    "data =": replace_data,
    "parameter =": lambda module: setattr(module, "weight", nn.Parameter(module.weight * 2)),
    "in place": lambda module: module.weight.T.mul_(3),
    "item": lambda module: module.weight.data.__setitem__((0, 2), 7.0),
    "out=": lambda module: torch.neg(module.weight * 2, out=module.weight),
    "state dict": lambda module: module.load_state_dict({"weight": module.weight * 2}, strict=False),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@torch.no_grad()
def test_writing_makes_the_module_dense_and_is_not_lost(layer, write):
    twin = nn.Module()
    twin.weight, dense_class = nn.Parameter(layer.dequantize()), layer.dense_class
    write(layer), write(twin)
    assert type(layer) is dense_class
    assert torch.equal(layer.weight, twin.weight)


@pytest.mark.parametrize("unfreeze", [lambda w: w.requires_grad_(), lambda w: setattr(w, "requires_grad", True)])
def test_an_unfrozen_weight_gets_a_gradient(layer, unfreeze):
    x = torch.ones(1, layer.layout.in_features)
    layer.weight.requires_grad = False
    assert isinstance(layer, PackedModule)
    unfreeze(layer.weight)
    layer(x).sum().backward()
    assert torch.equal(layer.weight.grad, torch.ones_like(layer.weight))


def test_a_parameter_made_from_the_weight_leaves_the_layer_packed(layer):
    for source in layer.weight, layer.weight.T:
        parameter = torch.nn.Parameter(source)
        (2 * parameter).sum().backward()
        assert torch.equal(parameter.grad, torch.full(source.shape, 2.0))
    assert isinstance(layer, PackedModule)


@pytest.mark.parametrize("name", ["lm_head", "model.embed_tokens"])
@pytest.mark.parametrize(("write", "stays_tied"), [("+=", True), ("item", True), ("parameter =", False)])
@torch.no_grad()
def test_a_write_to_a_tied_weight_acts_as_on_the_dense_model_and_is_saved(name, write, stays_tied, tmp_path):
    model, dense = load(ARCHITECTURES / "gemma3.gguf"), load(ARCHITECTURES / "gemma3.gguf").dequantize()
    for each in model, dense:
        WRITES[write](each.get_submodule(name))
    assert relative_error(logits(model), logits(dense)) < 1e-5
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert relative_error(logits(again), logits(dense)) < 1e-5
    assert again.config.tie_word_embeddings == stays_tied
