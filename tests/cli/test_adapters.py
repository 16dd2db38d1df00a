"""`qx dequantize --adapter` against PEFT's own unmerged model."""

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from quant_methods.dense import views
from tests.cli.support import edited_copy, error_line, model_path, qx, stock_logits
from tests.corpus import about, corpus_folder, expected, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
INPUT_IDS = torch.arange(3, 27).view(2, 12)
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "dora": ("llama", {"use_dora": True, "target_modules": "all-linear"}),
    "tied embedding": ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied head": ("llama", {"target_modules": ["lm_head"]}),
    "tied adapters": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "dora embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "saved modules": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "norm"]}),
    "saved tied": (
        "llama",
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "trained tokens": ("llama", {"target_modules": ["v_proj"], "trainable_token_indices": [21, 4]}),
    "trained tokens of both": (
        "llama",
        {"target_modules": ["v_proj"], "trainable_token_indices": {"embed_tokens": [21, 4], "lm_head": [5]}},
    ),
    "biases": ("qwen2", {"target_modules": ["v_proj"], "bias": "all", "lora_bias": True}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte"]}),
    "conv1d dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "fused": ("phi3", {"target_modules": "all-linear"}),
    "experts": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate", "q_proj"], "use_rslora": True}),
    "one stack": ("qwen3_moe", {"target_parameters": STACKS[1:], "alpha_pattern": {"experts.down_proj": 3}}),
    "transposed stacks": ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
}


def tiny(model_type):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 40, "pad_token_id": 0}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
        sizes |= {"num_local_experts": 3, "num_experts_per_tok": 2}
    if model_type == "qwen3_moe":
        sizes["moe_intermediate_size"] = 16
    config = AutoConfig.for_model(model_type, tie_word_embeddings=True, initializer_range=0.2, **sizes)
    return AutoModelForCausalLM.from_config(config)


def trained(model, folder, **options):
    """Saves an adapter with random values, and returns its logits."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.add_(0.2 * torch.randn_like(parameter))
        model.save_pretrained(folder)
        return model(INPUT_IDS).logits


def merged_logits(base, adapter, out, input_ids=INPUT_IDS):
    assert qx("dequantize", base, out, "--adapter", adapter, "--dtype", "float32") == 0
    return stock_logits(out, input_ids)


@pytest.mark.parametrize("case", CASES)
def test_merged_logits_match_peft(case, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "BLOCK_ELEMENTS", 300)
    model_type, options = CASES[case]
    model = tiny(model_type)
    model.save_pretrained(tmp_path / "base")
    wanted = trained(model, tmp_path / "adapter", **options)
    assert relative_error(stock_logits(tmp_path / "base", INPUT_IDS), wanted) > 0.01
    assert relative_error(merged_logits(tmp_path / "base", tmp_path / "adapter", tmp_path / "out"), wanted) < 1e-4


def test_added_tokens_and_the_adapters_tokenizer_carry_over(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(44, mean_resizing=False)
    wanted = trained(model, tmp_path / "adapter", target_modules=["q_proj"])
    (tmp_path / "adapter" / "chat_template.jinja").write_text("tuned")
    assert relative_error(merged_logits(tmp_path / "base", tmp_path / "adapter", tmp_path / "out"), wanted) < 1e-4
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == "tuned"


@pytest.mark.parametrize("name", ["lora-r8-all-linear", "lora-rslora-patterns", "gguf-lora"])
def test_corpus_adapters(name, tmp_path):
    folder = corpus_folder(name)
    facts, wanted = about(folder), expected(folder)
    base = corpus_folder(facts["dense_base"]) if "dense_base" in facts else model_path(folder)
    logits = merged_logits(base, folder / facts.get("adapter_file", ""), tmp_path / "out", wanted["input_ids"])
    assert relative_error(logits, wanted.get("logits_with_adapter", wanted["logits"])) < 1e-4


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("config", "edit", "message"),
    [
        ({"peft_type": "IA3"}, None, "peft_type is IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "pissa_niter_4"),
        ({"alora_invocation_tokens": [1]}, None, "alora_invocation_tokens"),
        ({"use_dora": True}, None, "no lora_magnitude_vector"),
        ({"r": 4}, None, "the config's rank, 4"),
        ({"rank_pattern": {"(": 4}}, None, "rank_pattern is not valid"),
        ({}, lambda tensors: tensors.pop(f"{Q}.lora_B.weight"), "no lora_B for model.layers.0.self_attn.q_proj"),
        ({}, lambda tensors: tensors.update({f"{Q}.lora_A.weight": torch.ones(8, 7)}), "is for another model"),
        ({}, lambda tensors: tensors.update({"score.weight": torch.ones(2, 256)}), "changes score.weight"),
        ({}, lambda tensors: tensors[f"{Q}.lora_A.weight"].fill_(torch.nan), "q_proj.weight has values"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(config, edit, message, tmp_path, capsys):
    adapter = edited_copy(corpus_folder("lora-r8-all-linear"), tmp_path / "lora", edit, "adapter_config.json", **config)
    assert qx("dequantize", corpus_folder("dense-llama"), tmp_path / "out", "--adapter", adapter) == 1
    assert message in error_line(capsys)
    assert list(tmp_path.iterdir()) == [adapter]
