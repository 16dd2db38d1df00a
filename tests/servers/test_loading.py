"""Awkward and damaged checkpoints and adapters, in each engine's own model code."""

import pytest
import torch
from safetensors.torch import save_file

from tests.corpus import corpus_folder
from tests.gguf.files import model_file
from tests.servers.checkpoints import FAMILIES, GPT_OSS, GPTQ, MOE, around_layer, plain_gguf, random_gptq, rounded
from tests.servers.in_process import score_all
from tests.servers.reference import ATTENTION, EACH_ENGINE, TOLERANCE, distance, logprobs, write_adapter
from tests.transformers.helpers import edited, saved_tensors, without
from tests.transformers.test_architectures import mxfp4_gpt_oss
from tests.transformers.test_regrouping import CASES as REGROUPED

pytestmark = pytest.mark.servers
LAYER = "model.layers.1"
REGROUPINGS = ("fused attention with biases", "fused in each expert", "numbered experts", "split, and partly dense")
SOUND = (
    *FAMILIES,
    *REGROUPINGS,
    "rotated GPTQ",
    "partly dense with odd sizes",
    "packed tied embedding",
    "fused on disk",
    "transposed",
    "Mixtral's names",
    "Gemma 3 with a head",
    "Cohere with a copy of its embedding",
    "AWQ with biases and a tied head",
    "gpt-oss",
    "gpt-oss in GPTQ",
    "scaled experts",
)
ADAPTED = (
    "adapter beside experts",
    "adapter on parts of fused layers",
    "adapter on whole fused layers",
    "adapter with a copy of the embedding",
    "adapter on a packed embedding",
    "adapter from llama.cpp",
    "adapter on experts",
)
REFUSALS = {
    "no projection": f"{LAYER}.self_attn.k_proj.weight",
    "no norm": f"{LAYER}.input_layernorm.weight",
    "no expert": f"{LAYER}.mlp.experts.2.up_proj.weight",
    "a layer too many": LAYER,
    "a bias too many": f"{LAYER}.mlp.up_proj.bias is not zero",
    "a bias too many, on a dense layer": f"{LAYER}.self_attn.k_proj.bias is not zero",
    "a dense layer too wide": f"{LAYER}.mlp.down_proj is [96, 192]",
    "Cohere with a head": "lm_head.weight differs from the embedding",
    "adapter with a changed embedding": "changes base_model.model.model.embed_tokens.base_layer.weight",
    "adapter with DoRA": "dora",
    "load balancing": "does not support expert load balancing",
    "adapter where the engine has none": "GPT2LMHeadModel",
    "adapter with a trained norm": "input_layernorm",
    "adapter for a rewritten base": "pissa",
}
# Private names, whose loss must stop the start. Each case takes one away.
SEAMS = {
    "vllm": (
        "vllm.lora.worker_manager.WorkerLoRAManager._load_adapter",
        "vllm.lora.model_manager.LoRAModelManager._get_lora_layer_weights",
        "vllm._cpu_ops.post_update_cpu",
    ),
    "sglang": (
        "sglang.srt.model_loader.loader.get_model_loader",
        "sglang.srt.lora.lora.LoRAAdapter._process_weight",
        "sglang.srt.lora.lora.LoRAAdapter._normalize_weights",
        "sglang.srt.lora.lora_manager.LoRAManager.init_lora_modules",
    ),
}
EMBEDDING_ADAPTERS = {
    "options": {"lora_target_modules": ["embed_tokens", "o_proj"]}
}  # not the head: vLLM then scores no prompt


@pytest.fixture(scope="module", params=EACH_ENGINE)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 96, "head_dim": 32, "intermediate_size": 160, "vocab_size": 500}
    sizes |= {"num_attention_heads": 3, "num_key_value_heads": 1}
    bias = {f"{LAYER}.mlp.up_proj.bias": torch.ones(512, dtype=torch.float16)}
    found = {name: around_layer(folder / name, layer) for name, layer in FAMILIES.items()}
    for name in REGROUPINGS:
        source, edit, config = REGROUPED[name]
        found[name] = edited(source, folder / name, edit, **config)
    odd = random_gptq(folder / "odd", "qwen3", dense=["k_proj", "down_proj"], **sizes)
    gemma = random_gptq(folder / "gemma", "gemma3_text", **sizes)
    cohere = random_gptq(folder / "cohere", "cohere", **sizes)

    def having(source, name, key, values):
        return edited(source, folder / name, lambda tensors: tensors.update({key: values.half()}))

    embedding = saved_tensors(cohere)["model.embed_tokens.weight"]
    return found | {
        "Gemma 3 with a head": having(gemma, "gemma head", "lm_head.weight", torch.randn(500, 96) / 8),
        "Cohere with a copy of its embedding": having(cohere, "cohere copy", "lm_head.weight", embedding),
        "Cohere with a head": having(cohere, "cohere head", "lm_head.weight", -embedding),
        "a bias too many, on a dense layer": having(odd, "k bias", f"{LAYER}.self_attn.k_proj.bias", torch.ones(32)),
        "a dense layer too wide": having(odd, "wide", f"{LAYER}.mlp.down_proj.weight", torch.ones(96, 192)),
        "AWQ with biases and a tied head": corpus_folder("awq-gemm-g32-qwen2-bias"),
        "rotated GPTQ": random_gptq(folder / "rotated", rotation="hadamard", **sizes),
        "partly dense with odd sizes": odd,
        "packed tied embedding": model_file("qwen3"),
        "fused on disk": plain_gguf(folder, "phi3"),
        "transposed": model_file("gpt2"),
        "Mixtral's names": plain_gguf(folder, "mixtral"),
        "gpt-oss": mxfp4_gpt_oss(folder / "gpt-oss", **GPT_OSS)[0],
        "gpt-oss in GPTQ": rounded(folder / "gpt-oss in GPTQ", "gpt_oss", **GPT_OSS),
        "scaled experts": rounded(folder / "scaled", "glm4_moe", routed_scaling_factor=2.5),
        "no projection": edited(GPTQ, folder / "projection", without(f"{LAYER}.self_attn.k_proj")),
        "no norm": edited(GPTQ, folder / "norm", without(f"{LAYER}.input_layernorm")),
        "no expert": edited(MOE, folder / "expert", without(f"{LAYER}.mlp.experts.2.up_proj")),
        "a layer too many": edited(GPTQ, folder / "layers", num_hidden_layers=1),
        "a bias too many": edited(GPTQ, folder / "bias", lambda tensors: tensors.update(bias)),
    }


@pytest.fixture(scope="module")
def cases(engine, models, tmp_path_factory):
    def adapted(model, targets, **options):
        return {"model": model, "adapter": write_adapter(model, tmp_path_factory.mktemp("lora"), targets, **options)}

    gguf, plain = corpus_folder("gguf-lora") / "tiny-llama-Q8_0.gguf", corpus_folder("lora-r8-all-linear")

    def with_embedding(factor):
        case = adapted(GPTQ, ["embed_tokens", "o_proj"])
        copy = factor * saved_tensors(GPTQ)["model.embed_tokens.weight"].float()
        tensors = saved_tensors(case["adapter"]) | {"base_model.model.model.embed_tokens.base_layer.weight": copy}
        save_file(tensors, case["adapter"] / "adapter_model.safetensors")
        return case | EMBEDDING_ADAPTERS

    return {name: {"model": model} for name, model in models.items()} | {
        "load balancing": {"model": MOE, "options": {"enable_eplb": True}},
        "no flag": {"model": corpus_folder("exl3-qwen2-bias-3bpw-mul1"), "options": {"quantization": None}},
        "no flag, dense": {"model": corpus_folder("dense-llama"), "options": {"quantization": None}},
        "adapter beside experts": adapted(MOE, ATTENTION),
        "adapter on parts of fused layers": adapted(GPTQ, ["k_proj", "up_proj"]),
        "adapter on whole fused layers": adapted(models["fused on disk"], "all-linear"),
        "adapter where the engine has none": adapted(models["transposed"], ["c_attn"], fan_in_fan_out=True),
        "adapter with a copy of the embedding": with_embedding(1),
        "adapter with a changed embedding": with_embedding(1.1),
        "adapter with DoRA": adapted(GPTQ, ["o_proj"], use_dora=True),
        "adapter with patterns": {"model": GPTQ, "adapter": corpus_folder("lora-rslora-patterns")},
        "adapter on experts": adapted(MOE, ["down_proj", "q_proj"]),
        "adapter on a packed embedding": adapted(gguf, ["embed_tokens", "o_proj"]) | EMBEDDING_ADAPTERS,
        "adapter from llama.cpp": {"model": gguf, "adapter": gguf.with_name("tiny-llama-lora-F16.gguf")},
        "as on a GPU": {
            "model": models["scaled experts"],
            "task": "score_as_on_a_gpu" if engine == "sglang" else "score",
        },
        "adapter with a trained norm": adapted(GPTQ, ["o_proj"], modules_to_save=["input_layernorm"]),
        "adapter for a rewritten base": adapted(GPTQ, ["o_proj"], init_lora_weights="pissa"),
        **{name: {"model": GPTQ, "adapter": plain, "task": "score_without", "without": name} for name in SEAMS[engine]},
    }


@pytest.fixture(scope="module")
def results(engine, cases, tmp_path_factory):
    return score_all(engine, cases, tmp_path_factory.mktemp(engine))


def assert_adapted(name, cases, results):
    wanted = logprobs(cases[name]["model"], adapter=cases[name]["adapter"])
    assert distance(results[name], wanted) < TOLERANCE < distance(logprobs(cases[name]["model"]), wanted) / 20


@pytest.mark.parametrize("name", SOUND)
def test_logprobs_match_transformers(name, cases, results):
    assert distance(results[name], logprobs(cases[name]["model"])) < TOLERANCE


@pytest.mark.parametrize("name", ADAPTED)
def test_an_adapter_matches_peft(name, cases, results):
    assert_adapted(name, cases, results)


def test_ranks_and_scales_by_module_work_in_vllm_and_are_refused_in_sglang(engine, cases, results):
    if engine == "vllm":
        assert_adapted("adapter with patterns", cases, results)
    else:
        assert "an adapter's rank_pattern" in results["adapter with patterns"]


def test_the_code_that_loads_and_scales_experts_on_a_gpu(cases, results):
    assert distance(results["as on a GPU"], logprobs(cases["as on a GPU"]["model"])) < TOLERANCE


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_cause(name, results):
    assert isinstance(results[name], str) and REFUSALS[name].lower() in results[name].lower()


def test_a_private_name_that_is_gone_is_named(engine, results):
    for name in SEAMS[engine]:
        assert f"qx supports {engine}" in results[name] and name.rpartition(".")[2] in results[name]


def test_without_the_flag_the_engine_is_as_it_was(results):
    assert "Unknown quantization method: exl3" in results["no flag"]
    assert distance(results["no flag, dense"], logprobs(corpus_folder("dense-llama"))) < TOLERANCE
