"""Awkward and damaged checkpoints, in each engine's own model code."""

import pytest
import torch
from safetensors.torch import save_file

from tests.corpus import corpus_folder
from tests.gguf.files import model_file
from tests.servers.checkpoints import GPTQ, MOE, edited, plain_gguf, random_gptq, without
from tests.servers.in_process import score_all
from tests.servers.reference import ATTENTION, EACH_ENGINE, TOLERANCE, distance, logprobs, write_adapter

pytestmark = pytest.mark.servers
LAYER = "model.layers.1"
SOUND = ("partly dense with odd sizes", "packed tied embedding", "fused on disk", "transposed", "Mixtral's names")
REFUSALS = {
    "no projection": f"{LAYER}.self_attn.k_proj.weight",
    "no norm": f"{LAYER}.input_layernorm.weight",
    "no expert": f"{LAYER}.mlp.experts.2.up_proj.weight",
    "a layer too many": LAYER,
    "a bias too many": f"{LAYER}.mlp.up_proj.bias is not zero",
    "adapter on a packed embedding": "does not support adapters on a packed embed_tokens",
    "speculation": "does not support speculative decoding",
}


@pytest.fixture(scope="module", params=EACH_ENGINE)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def cases(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 96, "head_dim": 32, "intermediate_size": 160, "vocab_size": 500}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    bias = {f"{LAYER}.mlp.up_proj.bias": torch.ones(512, dtype=torch.float16)}
    models = {
        "partly dense with odd sizes": random_gptq(folder / "odd", "qwen3", dense=["k_proj"], **sizes, **heads),
        "packed tied embedding": model_file("qwen3"),
        "fused on disk": plain_gguf(folder, "phi3"),
        "transposed": model_file("gpt2"),
        "Mixtral's names": plain_gguf(folder, "mixtral"),
        "no projection": edited(GPTQ, folder / "projection", without(f"{LAYER}.self_attn.k_proj")),
        "no norm": edited(GPTQ, folder / "norm", without(f"{LAYER}.input_layernorm")),
        "no expert": edited(MOE, folder / "expert", without(f"{LAYER}.mlp.experts.2.up_proj")),
        "a layer too many": edited(GPTQ, folder / "layers", num_hidden_layers=1),
        "a bias too many": edited(GPTQ, folder / "bias", lambda tensors: tensors | bias),
    }
    speculation = {
        "vllm": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        "sglang": {"speculative_algorithm": "NGRAM"},
    }
    embeddings = {
        "vllm": {"enable_lora_embedding_modules": True},
        "sglang": {"lora_target_modules": ["all"]},
    }
    return {name: {"model": model} for name, model in models.items()} | {
        "speculation": {"model": GPTQ, "options": speculation[engine]},
        "adapter on a packed embedding": {
            "model": corpus_folder("gguf-lora") / "tiny-llama-Q8_0.gguf",
            "adapter": corpus_folder("lora-r8-all-linear"),
            "options": embeddings[engine],
        },
        "no flag": {"model": corpus_folder("exl3-qwen2-bias-3bpw-mul1"), "options": {"quantization": None}},
        "no flag, dense": {"model": corpus_folder("dense-llama"), "options": {"quantization": None}},
        "adapter beside experts": {"model": MOE, "adapter": write_adapter(MOE, folder / "near", ATTENTION)},
        "adapter on experts": {"model": MOE, "adapter": expert_adapter(folder / "on")},
    }


def expert_adapter(folder):
    name = f"base_model.model.{LAYER}.mlp.experts.0.down_proj"
    write_adapter(GPTQ, folder, ["down_proj"])
    tensors = {f"{name}.lora_A.weight": torch.ones(8, 128), f"{name}.lora_B.weight": torch.ones(256, 8)}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def results(engine, cases, tmp_path_factory):
    return score_all(engine, cases, tmp_path_factory.mktemp(engine))


@pytest.mark.parametrize("name", SOUND)
def test_logprobs_match_transformers(name, cases, results):
    assert distance(results[name], logprobs(cases[name]["model"])) < TOLERANCE


@pytest.mark.parametrize("name", REFUSALS)
def test_start_fails_and_names_the_cause(name, results):
    assert isinstance(results[name], str) and REFUSALS[name] in results[name]


def test_without_the_flag_the_engine_is_as_it_was(results):
    assert "Unknown quantization method: exl3" in results["no flag"]
    assert distance(results["no flag, dense"], logprobs(corpus_folder("dense-llama"))) < TOLERANCE


def test_adapter_on_the_attention_of_a_mixture_of_experts(cases, results):
    wanted = logprobs(MOE, adapter=cases["adapter beside experts"]["adapter"])
    assert distance(results["adapter beside experts"], wanted) < TOLERANCE < distance(logprobs(MOE), wanted) / 20


def test_adapter_on_experts_is_refused_by_name(results):
    assert "experts.0.down_proj" in results["adapter on experts"]
    assert "does not serve adapters on experts" in results["adapter on experts"]
