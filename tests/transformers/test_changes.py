"""What a user does to a model takes effect: patching it, adding tokens, and deleting it."""

import copy
import gc
import weakref

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama

from quant_methods.errors import CheckpointError
from tests.corpus import corpus_folder, relative_error
from tests.transformers.helpers import ARCHITECTURES, GGUF, GPTQ, IDS, MOE, load, logits

GEMMA = ARCHITECTURES / "gemma3.gguf"  # tied


def plain_function(mlp, patch):
    del mlp.act_fn
    mlp.act_fn = torch.tanh


PATCHES = {
    "activation replaced": lambda mlp, patch: setattr(mlp, "act_fn", nn.Identity()),
    "activation by a function": plain_function,
    "activation's forward": lambda mlp, patch: setattr(mlp.act_fn, "forward", torch.tanh),
    "activation's class": lambda mlp, patch: patch.setattr(type(mlp.act_fn), "forward", lambda self, x: x),
    "activation's input": lambda mlp, patch: mlp.act_fn.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "projection's forward": lambda mlp, patch: setattr(mlp.down_proj, "forward", lambda x: x[..., :256]),
    "projection's class": lambda mlp, patch: patch.setattr(type(mlp.up_proj), "forward", halved(type(mlp.up_proj))),
    "rotate_half": lambda mlp, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: 3 * x),
    "torch's attention": lambda mlp, patch: patch.setattr(
        functional, "scaled_dot_product_attention", lambda query, *args, **kwargs: query
    ),
}


def halved(layer_class):
    forward = layer_class.forward
    return lambda self, x: forward(self, x) / 2


@pytest.fixture(scope="module")
def llamas():
    return load(GPTQ, torch.float16), load(GPTQ)


@pytest.mark.parametrize("change", PATCHES.values(), ids=PATCHES)
def test_no_shortcut_goes_around_a_patch(llamas, change):
    found = []
    for model in map(copy.deepcopy, llamas):
        with pytest.MonkeyPatch.context() as patch:
            change(model.model.layers[0].mlp, patch)
            found.append(logits(model))
    assert relative_error(*found) < 0.02 < relative_error(logits(llamas[1]), found[1]) / 3


@pytest.mark.slow
@pytest.mark.parametrize("path", [GGUF, GEMMA], ids=["untied", "tied"])
@pytest.mark.parametrize("by_peft", [True, False])
def test_an_adapter_keeps_the_tokens_added_to_a_gguf_base(path, by_peft, tmp_path):
    trained, fresh = load(path), load(path)
    size = trained.config.vocab_size + 8
    for model in trained, fresh:
        model.resize_token_embeddings(size, mean_resizing=False)
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    if by_peft:
        trained = get_peft_model(trained, config)
    else:
        trained.add_adapter(config)
    trained.save_pretrained(tmp_path)
    ids = torch.cat([IDS, torch.tensor([[size - 1, 5]])], 1)
    assert relative_error(logits(PeftModel.from_pretrained(fresh, tmp_path), ids), logits(trained, ids)) < 1e-5


def test_an_adapter_without_added_tokens_holds_no_embedding(tmp_path):
    get_peft_model(load(GEMMA), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    assert all("lora_" in key for key in load_file(tmp_path / "adapter_model.safetensors"))


def with_lora(model):
    return PeftModel.from_pretrained(model, corpus_folder("lora-r8-all-linear"))


def after_saving(model, folder):
    model.save_pretrained(folder), model.save_pretrained(folder)
    return model


def after_a_write(model, folder):
    model.lm_head.weight[3].zero_()
    return model


MODELS = {
    "gptq": (GPTQ, lambda model, folder: model),
    "dense": ("dense-llama", lambda model, folder: model),
    "experts": (MOE, lambda model, folder: model),
    "tied gguf": (GEMMA, lambda model, folder: model),
    "gpt2": (ARCHITECTURES / "gpt2.gguf", lambda model, folder: model),
    "peft": (GPTQ, lambda model, folder: with_lora(model)),
    "merged": (GPTQ, lambda model, folder: with_lora(model).merge_and_unload()),
    "copied": (GEMMA, lambda model, folder: copy.deepcopy(model)),
    "dequantized": (MOE, lambda model, folder: model.dequantize()),
    "saved": (GPTQ, after_saving),
    "written": (GEMMA, after_a_write),
}


@pytest.mark.slow
@pytest.mark.parametrize(("path", "use"), MODELS.values(), ids=MODELS)
def test_del_frees_the_weights_without_the_cycle_collector(path, use, tmp_path):
    use(load(path, torch.bfloat16), tmp_path)  # a first import keeps its callers' frames in a cycle
    gc.disable()
    try:
        model = use(load(path, torch.bfloat16), tmp_path)
        model.generate(IDS, max_new_tokens=2)
        weights = {name: weakref.ref(weight) for name, weight in model.named_parameters()}
        del model
        assert [name for name, alive in weights.items() if alive() is not None] == []
    finally:
        gc.enable()


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "embed_tokens"]])
@pytest.mark.parametrize("name", [GGUF, GEMMA])
def test_load_adapter_takes_the_embedding_that_an_adapter_brings(name, targets, tmp_path):
    model = load(name)
    with torch.no_grad():
        model.get_input_embeddings().weight[IDS[0, 1]].mul_(-2)
    model = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    fresh = load(name)
    fresh.load_adapter(str(tmp_path))
    assert relative_error(logits(fresh), logits(model)) < 1e-4


def test_load_adapter_does_not_drop_added_tokens(tmp_path):
    model = load(GGUF)
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="resize_token_embeddings"):
        load(GGUF).load_adapter(str(tmp_path))


def test_load_adapter_takes_the_magnitudes_of_dora(tmp_path):
    model = get_peft_model(load(GPTQ), LoraConfig(target_modules=["v_proj"], use_dora=True))
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data *= 2
    model.save_pretrained(tmp_path)
    fresh = load(GPTQ)
    fresh.load_adapter(str(tmp_path))
    assert relative_error(logits(fresh), logits(model)) < 1e-4
