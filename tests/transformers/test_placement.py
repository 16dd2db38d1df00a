"""Experts outside transformers' common interface, and what a packed model shows of its dtype."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

from qx import QxConfig
from qx.transformers.experts import SplitExperts
from tests.corpus import relative_error
from tests.models.checks import check_fp8, check_rounding
from tests.models.tiny import FAMILIES, Tiny, every_type
from tests.transformers.helpers import (
    GGUF,
    MOE,
    ROUND,
    assert_same_bits,
    dense_twin,
    edited,
    load,
    logits,
    packed_names,
    saved_tensors,
)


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


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama4_text", "step3p7", "qwen3_omni_moe_thinker", "ergo"])
def test_rarer_experts_are_rounded_and_compile(model_type, tmp_path):
    """In turn: a copy of each token for each expert, two stacks joined on load, a parent's initializer, a norm."""
    tiny = every_type()[model_type]
    tiny.build(tmp_path / "dense")
    model = check_rounding(tiny, tmp_path)
    experts = next(module for module in model.modules() if isinstance(module, SplitExperts))
    calls = []
    handle = experts.register_forward_hook(lambda module, args, output: calls.append((args, output)))
    tiny.run(model)
    handle.remove()
    with torch.no_grad():
        assert relative_error(torch.compile(experts, backend="eager", fullgraph=True)(*calls[0][0]), calls[0][1]) < 1e-5


def store_apart(tensors):
    for key in [key for key in tensors if key.endswith("experts.gate_up_proj")]:
        parent = key.removesuffix(".gate_up_proj")
        stacks = tensors.pop(key), tensors.pop(f"{parent}.down_proj")
        for index, (first, down) in enumerate(zip(*stacks, strict=True)):
            matrices = {"gate_proj": first.T[::2], "up_proj": first.T[1::2], "down_proj": down.T}
            tensors |= {f"{parent}.{index}.{leaf}.weight": matrix for leaf, matrix in matrices.items()}


def test_gate_and_up_stored_apart_alternate_as_the_model_expects(tmp_path):
    tiny = FAMILIES["gpt_oss"]
    dense = tiny.build(tmp_path / "dense")
    folder = edited(tmp_path / "dense", tmp_path / "apart", store_apart)
    assert relative_error(tiny.run(opened(tiny, folder)), tiny.run(dense)) < 1e-5
    model = opened(tiny, folder, **ROUND)
    assert "model.layers.0.mlp.experts.3.up_proj" in packed_names(model)
    assert relative_error(tiny.run(model), tiny.run(dense_twin(model))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tiny", "edit"),
    [
        (FAMILIES["gpt_oss"], None),
        (FAMILIES["gpt_oss"], store_apart),
        (Tiny("llama4_text"), None),
        (Tiny("llama4_text", overrides={"intermediate_size": 128}), None),
        (FAMILIES["nemotron_h"], None),
        (FAMILIES["gemma4_moe"], None),
    ],
    ids=["gpt-oss", "gpt-oss apart", "llama4", "llama4 square", "gateless", "gemma4"],
)
def test_an_adapter_made_on_stacks_gives_the_same_logits(tiny, edit, tmp_path):
    tiny.build(tmp_path / "dense")
    model = opened(tiny, edited(tmp_path / "dense", tmp_path / "edited", edit), **ROUND)
    targets = ["experts.up_proj" if tiny.model_type == "nemotron_h" else "experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    adapted = get_peft_model(dense_twin(model), config)
    adapted.save_pretrained(tmp_path / "adapter")
    wanted = tiny.run(adapted)
    assert relative_error(tiny.run(model), wanted) > 0.01
    assert relative_error(tiny.run(PeftModel.from_pretrained(model, tmp_path / "adapter")), wanted) < 1e-4


def test_a_packed_module_that_transformers_splits_on_load(tmp_path):
    tiny = every_type()["jina_embeddings_v3"]  # stored with one Wqkv
    tiny.build(tmp_path / "dense")
    assert "roberta.layers.0.self_attn.k_proj" in packed_names(check_fp8(tiny, tmp_path))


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


def test_a_write_reaches_every_tied_module(tmp_path):
    tiny = FAMILIES["t5"]
    tiny.build(tmp_path / "dense")

    def pack_embedding(tensors):
        codes = tensors["shared.weight"].to(torch.float8_e4m3fn)
        tensors |= {"shared.weight": codes, "shared.weight_scale_inv": torch.ones(2, 1)}

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model = opened(tiny, edited(tmp_path / "dense", tmp_path / "fp8", pack_embedding, quantization_config=settings))
    assert packed_names(model) == {"shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"}
    model.encoder.embed_tokens.weight.data.mul_(2)
    assert model.decoder.embed_tokens.weight is model.lm_head.weight is model.encoder.embed_tokens.weight


def test_a_model_without_float_parameters_has_a_dtype(tmp_path):
    tiny = Tiny("olmo")  # its norms have no weights
    tiny.build(tmp_path / "dense")

    def pack_all(tensors):
        for key, values in list(tensors.items()):
            tensors |= {key: values.to(torch.float8_e4m3fn), f"{key}_scale": torch.ones(())}

    folder = edited(tmp_path / "dense", tmp_path / "fp8", pack_all, quantization_config={"quant_method": "fp8"})
    model = opened(tiny, folder).to(torch.bfloat16)
    assert model.dtype == next(model.parameters()).dtype == logits(model).dtype == torch.bfloat16
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(saved_tensors(tmp_path / "saved"), saved_tensors(folder))


@pytest.mark.parametrize("device_map", [None, "cpu", "auto"])
def test_experts_load_alike_when_they_are_set_aside(device_map, tmp_path):
    offloaded = {"model.layers.0": "disk", "model.layers.1": "cpu", "model.embed_tokens": "cpu", "model.norm": "cpu"}
    wanted = load(MOE, device_map=offloaded | {"model.rotary_emb": "cpu", "lm_head": "cpu"}, offload_folder=tmp_path)
    model = load(MOE, device_map=device_map)
    assert list(model.state_dict()) == list(wanted.state_dict())
    assert not any(module.training for module in model.modules())
    assert relative_error(logits(model), logits(wanted)) < 1e-5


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
