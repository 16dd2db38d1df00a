"""Stock PEFT on a packed model, against stock PEFT on its dense twin."""

import copy

import pytest
import torch
from peft import (
    AutoPeftModelForCausalLM,
    LoraConfig,
    PeftModel,
    get_peft_model,
    prepare_model_for_kbit_training,
)
from transformers import AutoModelForCausalLM

from qx import QxConfig
from tests.corpus import about, corpus_folder, corpus_folders, expected, relative_error
from tests.transformers.helpers import (
    ARCHITECTURES,
    GGUF,
    GPTQ,
    IDS,
    MOE,
    ROUND,
    dense_twin,
    load,
    logits,
    packed_names,
    saved_tensors,
    tiny_dense,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPERTS = ["gate_proj", "up_proj", "down_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TIED_GGUF = ARCHITECTURES / "gemma3.gguf"


def with_lora(model, targets="all-linear", **options):
    """The same random adapter on every model of one shape, with no zero matrix."""
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=targets, **options))
    randomize(model)
    return model.eval()


def randomize(model, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        if parameter.requires_grad and "lora_" in name:
            noise = 0.03 * torch.randn(parameter.shape, generator=generator)
            parameter.data = parameter.data + noise if "magnitude" in name else noise


def gradients(model, ids):
    output = model(ids).logits
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output.dtype))
    return torch.cat([p.grad.flatten() for _, p in sorted(model.named_parameters()) if p.requires_grad])


def layer_gradients(layer, rows, dtype):
    """Through two adapted layers, so that the first one's gradient has passed through a packed weight."""
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, layer.up_proj.in_features, generator=generator).bfloat16()
    layer.zero_grad()
    output = layer.down_proj(layer.up_proj(x.to(dtype)))
    output.backward(torch.randn(output.shape, generator=generator).bfloat16().to(dtype))
    return [p.grad.clone() for _, p in sorted(layer.named_parameters()) if p.requires_grad]


@pytest.mark.corpus
@pytest.mark.parametrize(
    "folder",
    [f for f in corpus_folders() if not any(word in f.name for word in ("dense", "moe", "gpt2"))],
    ids=lambda f: f.name,
)
def test_adapter_gradients_match_the_dense_models_in_every_format(folder):
    model = load(folder)
    half = copy.deepcopy(model).to(torch.bfloat16)
    dense, model, half = (
        with_lora(m, ["up_proj", "down_proj"]).model.model.layers[0].mlp for m in (dense_twin(model), model, half)
    )
    for rows in 1, 16, 512:
        wanted = layer_gradients(dense, rows, torch.float32)
        for layer, dtype, limit in (model, torch.float32, 1e-4), (half, torch.bfloat16, 0.02):
            assert max(map(relative_error, layer_gradients(layer, rows, dtype), wanted)) < limit, (rows, dtype)


VARIANTS = {
    "all-linear": (GPTQ, "all-linear", {}),
    "rslora": (GPTQ, ["q_proj", "v_proj"], {"use_rslora": True}),
    "dora": (GPTQ, ["q_proj", "down_proj"], {"use_dora": True}),
    "packed embedding and head": (GGUF, ["embed_tokens", "lm_head", "o_proj"], {}),
    "head tied to a packed embedding": (TIED_GGUF, ["lm_head", "q_proj"], {}),
    "packed embedding tied to the head": (TIED_GGUF, ["embed_tokens"], {}),
    "trained head": (GGUF, ["q_proj"], {"modules_to_save": ["lm_head"]}),
    "conv1d": (ARCHITECTURES / "gpt2.gguf", ["c_attn", "c_fc"], {"fan_in_fan_out": True}),
    "dora on conv1d": (ARCHITECTURES / "gpt2.gguf", ["c_fc"], {"fan_in_fan_out": True, "use_dora": True}),
}


@pytest.mark.parametrize(("source", "targets", "options"), VARIANTS.values(), ids=VARIANTS)
def test_an_adapter_trains_reloads_and_merges(source, targets, options, tmp_path):
    base = load(source)
    plain, names, twin = logits(base), packed_names(base), dense_twin(base)
    dense, model = with_lora(copy.deepcopy(twin), targets, **options), with_lora(base, targets, **options)
    assert relative_error(gradients(model, IDS), gradients(dense, IDS)) < 1e-4
    adapted = logits(model)
    assert relative_error(adapted, logits(dense)) < 1e-4 < 10e-4 < relative_error(adapted, plain)
    assert len(packed_names(model)) == len(names)
    with model.disable_adapter():
        assert relative_error(logits(model), plain) < 1e-6

    model.save_pretrained(tmp_path / "adapter")
    assert all(tensor.is_floating_point() for tensor in saved_tensors(tmp_path / "adapter").values())
    for other in load(source), twin:
        assert relative_error(logits(PeftModel.from_pretrained(other, tmp_path / "adapter")), adapted) < 1e-4

    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert relative_error(logits(merged), adapted) < 1e-4
    assert relative_error(logits(load(tmp_path / "merged")), adapted) < 1e-4
    assert packed_names(load(tmp_path / "merged")) <= packed_names(merged) < names
    merged.dequantize().save_pretrained(tmp_path / "dense")
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "dense")), adapted) < 1e-4


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_merging_unties_a_dense_head(target, tmp_path):
    tiny_dense(tmp_path / "base", "llama", tie_word_embeddings=True)
    model = with_lora(load(tmp_path / "base", settings=QxConfig(**ROUND)), [target])
    adapted = logits(model)
    model.merge_and_unload(safe_merge=True).save_pretrained(tmp_path / "merged")
    assert relative_error(logits(load(tmp_path / "merged")), adapted) < 1e-4


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (["q_proj"], {"trainable_token_indices": [3, 17]}),
        (["q_proj"], {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (["embed_tokens"], {"ensure_weight_tying": True}),
    ],
    ids=["tokens", "whole copy", "lora"],
)
def test_training_a_packed_embedding_reaches_its_tied_head(targets, options, tmp_path):
    model, dense = (with_lora(base, targets, **options) for base in (load(TIED_GGUF), dense_twin(load(TIED_GGUF))))
    for parameter in (*model.parameters(), *dense.parameters()):
        if parameter.requires_grad:
            parameter.data *= 1.5
    assert relative_error(logits(model), logits(dense)) < 1e-4
    model.merge_and_unload().save_pretrained(tmp_path)
    assert relative_error(logits(load(tmp_path)), logits(dense)) < 1e-4


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_an_initialisation_may_rewrite_the_base_weight(method):
    model = get_peft_model(load(GPTQ), LoraConfig(target_modules=["k_proj"], init_lora_weights=method))
    assert relative_error(logits(model), logits(load(GPTQ))) < 1e-4


def test_a_delta_below_half_a_quantization_step_survives_merging():
    model = with_lora(load(GPTQ), ["o_proj"])
    layer = model.model.model.layers[0].self_attn.o_proj
    layer.lora_B["default"].weight.data *= 1e-2
    before, delta = layer.base_layer.dequantize(), layer.get_delta_weight("default")
    after = model.merge_and_unload().model.layers[0].self_attn.o_proj.weight
    assert relative_error(after - before, delta) < 1e-3


@pytest.mark.parametrize("name", ["lora-r8-all-linear", "lora-rslora-patterns"])
def test_peer_written_adapters(name):
    values, folder = expected(corpus_folder(name)), corpus_folder(name)
    model = PeftModel.from_pretrained(load("dense-llama"), folder)
    assert relative_error(logits(model, values["input_ids"]), values["logits"]) < 1e-4
    model = load("dense-llama", settings=QxConfig(**ROUND))
    wanted = logits(PeftModel.from_pretrained(dense_twin(model), folder))
    model.load_adapter(str(folder))
    assert relative_error(logits(model), wanted) < 1e-4


def test_a_llama_cpp_adapter_loads_through_each_door():
    folder = corpus_folder(GGUF)
    values, file = expected(folder), folder / about(folder)["adapter_file"]
    first, second = load(GGUF), PeftModel.from_pretrained(load(GGUF), file)
    first.load_adapter(file)
    third = with_lora(load(GGUF), ["o_proj"])
    third.load_adapter(model_id=str(file), adapter_name="other")
    third.set_adapter("other")
    for model in first, second, third:
        assert relative_error(logits(model, values["input_ids"]), values["logits_with_adapter"]) < 1e-4


@pytest.mark.parametrize("source", [GPTQ, TIED_GGUF], ids=["gptq", "gguf"])
def test_an_adapter_folder_finds_its_packed_base(source, tmp_path):
    model = with_lora(load(source), ["q_proj"], task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path)
    automatic = AutoPeftModelForCausalLM.from_pretrained(tmp_path, quantization_config=QxConfig(), dtype=torch.float32)
    for reloaded in automatic, load(tmp_path):
        assert packed_names(reloaded)
        assert relative_error(logits(reloaded), logits(model)) < 1e-6


def test_several_adapters():
    outputs = []
    for base in load(GPTQ), dense_twin(load(GPTQ)):
        model = with_lora(base, ["q_proj"])
        model.add_adapter("second", LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
        model.set_adapter("second")
        randomize(model, seed=5)
        alone = logits(model)
        model.base_model.set_adapter(["default", "second"])
        outputs.append(torch.cat([alone, logits(model)]))
    assert relative_error(*outputs) < 1e-4 < relative_error(*outputs[0])


@pytest.mark.parametrize(
    ("source", "targets"), [(MOE, EXPERTS), (MOE, "all-linear"), (ARCHITECTURES / "mixtral.gguf", "all-linear")]
)
def test_adapters_on_experts_train_reload_and_load_on_the_dense_model(source, targets, tmp_path):
    base = load(source)
    plain, twin = logits(base), dense_twin(base)
    model = with_lora(base, targets)
    adapted = logits(model)
    assert relative_error(adapted, plain) > 1e-3
    gradients(model.train(), IDS[:, :2])  # few tokens, so that some experts get none
    assert any(p.grad.any() for name, p in model.named_parameters() if ".experts." in name and p.requires_grad)

    model.save_pretrained(tmp_path / "adapter")
    injected = load(source)
    injected.load_adapter(str(tmp_path / "adapter"))
    for other in injected, *(PeftModel.from_pretrained(m, tmp_path / "adapter") for m in (load(source), twin)):
        assert relative_error(logits(other), adapted) < 1e-4
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert relative_error(logits(load(tmp_path / "merged")), adapted) < 1e-4


def test_dequantizing_does_not_drop_the_adapters_of_experts(tmp_path):
    model = with_lora(load(MOE), EXPERTS, use_rslora=True)
    adapted = logits(model)
    with pytest.raises(ValueError, match=r"experts\.0 has an adapter"):
        model.dequantize()
    model.save_pretrained(tmp_path)
    merged = PeftModel.from_pretrained(load(MOE), tmp_path).merge_and_unload()
    assert relative_error(logits(merged.dequantize()), adapted) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"targets": "all-linear"},
        {"targets": [], "target_parameters": STACKS},
        {"targets": ["q_proj"], "target_parameters": ["layers.1.mlp.experts.down_proj"]},
    ],
    ids=["all-linear", "both stacks", "one layer"],
)
def test_an_adapter_made_on_stacked_experts_loads_on_packed_ones(options, tmp_path):
    dense = with_lora(dense_twin(load(MOE)), **options)
    dense.save_pretrained(tmp_path)
    injected = load(MOE)
    assert relative_error(logits(injected), logits(dense)) > 1e-3
    injected.load_adapter(str(tmp_path))
    for model in injected, PeftModel.from_pretrained(load(MOE), tmp_path):
        assert relative_error(logits(model), logits(dense)) < 1e-4


@pytest.mark.parametrize("source", [GPTQ, TIED_GGUF], ids=["gptq", "gguf"])
def test_preparing_for_kbit_training_does_no_harm(source):
    model = prepare_model_for_kbit_training(load(source, torch.bfloat16))
    names = packed_names(model)
    assert logits(model).dtype == torch.float32
    assert relative_error(logits(model), logits(load(source))) < 0.02  # dense weights went through bfloat16
    assert gradients(with_lora(model), IDS).isfinite().all() and len(packed_names(model)) == len(names)


def test_a_frozen_dense_head_passes_sixteen_bit_gradients_on():
    head = load(GPTQ, torch.bfloat16).lm_head.requires_grad_(False)
    x = torch.randn(2, 9, head.in_features).bfloat16().requires_grad_()
    grad = torch.randn(2, 9, head.out_features).bfloat16()
    head(x).backward(grad)
    assert relative_error(head(x), x.float() @ head.weight.float().T) < 0.01
    assert relative_error(x.grad, grad.float() @ head.weight.float()) < 0.01


def test_training_works_after_inference_mode():
    model, fresh = load(MOE), load(MOE)
    with torch.inference_mode():
        model.generate(IDS, max_new_tokens=2)
    assert torch.equal(gradients(with_lora(model, ["q_proj"]), IDS), gradients(with_lora(fresh, ["q_proj"]), IDS))


def test_no_dense_weight_is_kept_for_backward():
    model = with_lora(load(GGUF))
    smallest = model.model.model.layers[0].self_attn.k_proj.weight.numel()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        gradients(model, IDS)
    assert 0 < max(sizes) < smallest


@pytest.mark.parametrize("source", [MOE, TIED_GGUF], ids=["experts", "tied"])
def test_parameter_counts_are_those_of_the_dense_model(source):
    model = load(source)
    dense = dense_twin(model)
    assert model.num_parameters() == dense.num_parameters()
    assert model.num_parameters(exclude_embeddings=True) == dense.num_parameters(exclude_embeddings=True)
    counts = [with_lora(m, ["q_proj"]).get_nb_trainable_parameters() for m in (model, dense)]
    assert counts[0] == counts[1]
