"""The native norms, rotary embeddings, attention and MLPs of 16-bit inference."""

import copy
import pickle
from collections import Counter

import pytest
import torch
import transformers
from accelerate import cpu_offload
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from transformers import AttentionInterface, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from quant_methods.kernels import ops
from quant_methods.kernels.cpu import _native
from qx import QxConfig
from tests.corpus import relative_error
from tests.transformers.helpers import GPTQ, IDS, ROUND, load, logits, tiny_dense

KERNELS = ("normalize", "rotate", "attention", "feed_forward", "convolve", "recur")
NARROW_HEADS = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HAS_HANDLES = Version(transformers.__version__) >= Version("5.27")


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls that each kernel accepted."""
    counts = Counter()

    def counted(name, kernel):
        def call(*arguments):
            result = kernel(*arguments)
            counts[name] += result is not None
            return result

        return call

    for name in KERNELS:
        monkeypatch.setattr(_native, name, counted(name, getattr(_native, name)))
    return counts


def test_a_llama_takes_every_shortcut(calls):
    model = load(GPTQ, torch.float16)
    calls.clear()
    assert relative_error(logits(model), logits(load(GPTQ))) < 0.02
    count = model.config.num_hidden_layers
    assert (calls["normalize"], calls["attention"], calls["feed_forward"]) == (2 * count + 1, count, count)
    assert calls["rotate"] == 2 * count or not HAS_HANDLES


# Each differs from Llama in a norm, a rotation, an activation, a bias or its attention.
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen3", {"head_dim": 16}),
        ("gemma2", {"head_dim": 16, "sliding_window": 4}),
        ("cohere", {}),
        ("glm", {"head_dim": 16}),
        ("helium", {"head_dim": 16}),
        ("olmo2", {}),
        ("stablelm", {}),
        ("mistral", {"sliding_window": 3, "hidden_act": "gelu"}),
        ("llama", {"mlp_bias": True, "hidden_act": "relu"}),
    ],
)
def test_other_architectures_keep_their_own_arithmetic(model_type, config, tmp_path, monkeypatch):
    monkeypatch.setattr(ops, "ALWAYS_EXACT", True)  # the shortcuts stay, and no int8 noise hides their faults
    dense = tiny_dense(tmp_path, model_type, **config)
    with torch.no_grad():
        for name, parameter in dense.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
    dense.save_pretrained(tmp_path)
    fast, plain = (load(tmp_path, dtype, QxConfig(**ROUND)) for dtype in (torch.float16, torch.float32))
    assert relative_error(logits(fast), logits(plain)) < 0.005


@pytest.mark.parametrize(
    ("model_type", "config", "kernels"),
    [
        ("gemma2", {"head_dim": 16}, {"normalize", "feed_forward"}),
        ("olmo2", {}, {"normalize", "feed_forward", "attention"}),
        (
            "lfm2",
            {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
            {"feed_forward", "convolve"},
        ),
        (
            "qwen3_5_text",
            {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], **NARROW_HEADS},
            {"normalize", "convolve", "recur"},
        ),
        ("mamba2", {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 16}, {"convolve", "recur"}),
    ],
)
def test_code_that_is_written_otherwise_qualifies_by_trial(model_type, config, kernels, calls, tmp_path, monkeypatch):
    monkeypatch.setattr(ops, "ALWAYS_EXACT", True)
    tiny_dense(tmp_path, model_type, **config)
    fast, plain = (load(tmp_path, dtype, QxConfig(**ROUND)) for dtype in (torch.float16, torch.float32))
    logits(fast)  # which runs the trials
    calls.clear()
    assert relative_error(logits(fast), logits(plain)) < 0.005
    assert {name for name, count in calls.items() if count} >= (
        kernels if HAS_HANDLES else kernels - {"convolve", "recur"}
    )


def test_a_models_config_and_other_models_keep_their_sdpa():
    model = load(GPTQ, torch.float16)
    assert model.config._attn_implementation == "sdpa" and AttentionInterface()["sdpa"] is sdpa_attention_forward
    model.set_attn_implementation("eager")
    with torch.no_grad():
        assert model(IDS, output_attentions=True).attentions[0].shape[-2:] == (8, 8)


@pytest.mark.parametrize("patched", [LlamaMLP, LlamaRMSNorm])
def test_a_patched_class_runs_its_patch(patched, monkeypatch):
    before = load(GPTQ, torch.float16)
    monkeypatch.setattr(patched, "forward", lambda self, x: x / 2)
    for model in before, load(GPTQ, torch.float16):
        assert relative_error(logits(model), logits(load(GPTQ))) < 0.02


def test_offloading_is_not_bypassed():
    resident = logits(load(GPTQ, torch.float16))
    assert relative_error(logits(cpu_offload(load(GPTQ, torch.float16), "cpu")), resident) < 0.02


def test_any_true_value_asks_for_exactness():
    exact = [logits(load(GPTQ, torch.float16, QxConfig(exact=value))) for value in (1, True)]
    assert torch.equal(*exact)


def test_a_padded_batch_decodes_as_its_rows_do_alone():
    model, mask = load(GPTQ, torch.float16), torch.ones(2, 8, dtype=torch.int64)
    mask[1, :3] = 0
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    batch = model.generate(IDS.repeat(2, 1), attention_mask=mask, **options)
    wanted = logits(load(GPTQ), batch.sequences[1:, 3:-1])[0, -3:]
    assert relative_error(torch.stack(batch.logits)[:, 1], wanted) < 0.02


@pytest.mark.parametrize("child", ["up_proj", "act_fn"])
def test_a_hook_inside_an_mlp_is_called(child):
    model = load(GPTQ, torch.bfloat16)
    before = logits(model)
    getattr(model.model.layers[0].mlp, child).register_forward_hook(lambda module, inputs, output: output * 0)
    assert relative_error(logits(model), before) > 0.05


def test_an_adapter_inside_an_mlp_is_applied():
    def adapted(dtype):
        torch.manual_seed(0)
        config = LoraConfig(target_modules=["gate_proj"], init_lora_weights=False, lora_alpha=32)
        return logits(get_peft_model(load(GPTQ, dtype), config))

    wanted = adapted(torch.float32)
    assert relative_error(adapted(torch.float16), wanted) < 0.02 < relative_error(logits(load(GPTQ)), wanted) / 3


def test_training_exact_and_dequantized_models_take_none(calls):
    model, exact = load(GPTQ, torch.bfloat16), load(GPTQ, torch.bfloat16, QxConfig(exact=True))
    calls.clear()
    model(IDS, labels=IDS).loss.backward()
    logits(exact), logits(model.dequantize())
    assert not calls and model.model.norm.weight.grad.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(duplicate):
    model = load(GPTQ, torch.float16)
    twin, wanted = duplicate(model), logits(model)
    model.model.norm.weight.data.zero_()
    assert relative_error(logits(twin), wanted) < 0.02


@pytest.mark.slow
def test_decoding_compiles_whole_with_them(calls):
    model = load(GPTQ, torch.float16)
    torch.compiler.reset()
    step, cache = torch.compile(model, fullgraph=True), StaticCache(model.config, max_cache_len=16)
    with torch.no_grad():
        model(IDS[:, :5], past_key_values=cache)
        calls.clear()
        steps = [step(IDS[:, at : at + 1].clone(), past_key_values=cache).logits for at in range(5, 8)]
    assert calls["attention"] == calls["feed_forward"] == 3 * model.config.num_hidden_layers
    assert relative_error(torch.cat(steps, 1), logits(load(GPTQ))[:, 5:]) < 0.02
