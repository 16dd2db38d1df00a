"""Experts outside transformers' common interface, and what a packed model shows of its dtype."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from qx import QxConfig
from tests.corpus import relative_error
from tests.models.tiny import FAMILIES, Tiny, every_type
from tests.transformers.helpers import GGUF, MOE, ROUND, dense_twin, edited, load, logits, packed_names



def opened(tiny, folder, dtype=torch.float32, **settings):
    return tiny.auto_class.from_pretrained(folder, quantization_config=QxConfig(**settings), dtype=dtype)


@pytest.mark.parametrize("tiny", [Tiny("llama4_text"), every_type()["dbrx"]], ids=["llama4", "dbrx"])
def test_experts_with_an_interface_of_their_own_run_packed(tiny, tmp_path):
    dense = tiny.build(tmp_path)
    model = opened(tiny, tmp_path, **ROUND)
    assert sum(".experts." in name for name in packed_names(model)) == 2 * 4 * 3
    twin = dense_twin(model)
    assert relative_error(tiny.run(model), tiny.run(twin)) < 1e-5
    for name, parameter in dense.named_parameters():
        assert relative_error(twin.get_parameter(name), parameter) < 0.01, name


def test_gate_and_up_stored_apart_alternate_as_the_model_expects(tmp_path):
    tiny = FAMILIES["gpt_oss"]
    dense = tiny.build(tmp_path / "dense")

    def store_apart(tensors):
        for key in [key for key in tensors if key.endswith("experts.gate_up_proj")]:
            parent = key.removesuffix(".gate_up_proj")
            for index, (first, down) in enumerate(
                zip(tensors.pop(key), tensors.pop(f"{parent}.down_proj"), strict=True)
            ):
                matrices = {"gate_proj": first.T[::2], "up_proj": first.T[1::2], "down_proj": down.T}
                tensors |= {f"{parent}.{index}.{leaf}.weight": matrix for leaf, matrix in matrices.items()}

    folder = edited(tmp_path / "dense", tmp_path / "apart", store_apart)
    assert relative_error(tiny.run(opened(tiny, folder)), tiny.run(dense)) < 1e-5
    model = opened(tiny, folder, **ROUND)
    assert "model.layers.0.mlp.experts.3.up_proj" in packed_names(model)
    assert relative_error(tiny.run(model), tiny.run(dense_twin(model))) < 1e-5


def silence(experts):
    experts.act_fn.register_forward_hook(lambda module, inputs, output: output * 0)


CHANGES = {
    "hook": silence,
    "pre-hook": lambda experts: experts.act_fn.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    "replaced": lambda experts: setattr(experts, "act_fn", nn.Identity()),
    "replaced by a known one": lambda experts: setattr(experts, "act_fn", nn.SiLU()),
    "patched": lambda experts: setattr(experts.act_fn, "forward", torch.tanh),
    "gate patched": lambda experts: setattr(experts, "_apply_gate", lambda x: x.chunk(2, -1)[1]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_experts_activation_takes_effect(change):
    model = load(MOE)
    twin = dense_twin(model)
    twin.set_experts_implementation("batched_mm")
    assert model.model.layers[0].mlp.experts.activation == "silu"
    for each in model, twin:
        change(each.model.layers[0].mlp.experts)
    assert relative_error(logits(model), logits(twin)) < 1e-4


def test_a_patch_of_the_activations_class_takes_effect(monkeypatch):
    model = load(MOE)
    monkeypatch.setattr(type(model.model.layers[0].mlp.experts.act_fn), "forward", lambda self, x: x.tanh())
    assert relative_error(logits(model), logits(dense_twin(model))) < 1e-4


def test_the_first_parameter_tells_the_dtype():
    model = load(GGUF, torch.bfloat16)
    assert "model.embed_tokens" in packed_names(model)
    assert next(model.parameters()).dtype == next(model.model.parameters()).dtype == torch.bfloat16
    stock = AutoModelForCausalLM.from_config(model.dequantize().config)
    assert list(model.state_dict()) == list(stock.state_dict())


def test_a_module_kept_in_float32_stays_packed_and_is_fed_float32(tmp_path):
    tiny = FAMILIES["t5"]
    tiny.build(tmp_path)
    model = opened(tiny, tmp_path, torch.float16, **ROUND)
    layer = model.encoder.block[0].layer[1].DenseReluDense
    assert (layer.wo.packed.dtype, layer.wo.weight.dtype) == (torch.uint8, torch.float32)
    assert layer.wi.weight.dtype == torch.float16
    assert relative_error(tiny.run(model), tiny.run(opened(tiny, tmp_path, **ROUND))) < 0.05
    assert model.dequantize().encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32


def tied_gguf():
    model = load(GGUF, settings=QxConfig(exact=True))
    model.lm_head.weight = model.model.embed_tokens.weight
    return model


@pytest.mark.parametrize("make", [tied_gguf, lambda: load(MOE, settings=QxConfig(exact=True))], ids=["tied", "experts"])
def test_del_frees_the_weights_without_the_cycle_collector(make):
    gc.disable()
    try:
        model = make()
        logits(model)
        weights = [weakref.ref(weight) for weight in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_tied_to_itself(clone):
    original = tied_gguf()
    model = clone(original)
    model.lm_head.weight.data.mul_(2)
    assert model.model.embed_tokens.weight is model.lm_head.weight
    assert {"lm_head", "model.embed_tokens"} <= packed_names(original)
