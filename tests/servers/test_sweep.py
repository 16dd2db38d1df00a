"""What takes too long for `make test-servers`: every checkpoint in both engines, and the rarer ways to split one."""

import re

import pytest

from tests.corpus import about, corpus_folder, corpus_folders, expected, tolerance
from tests.gguf.files import MODELS, model_file
from tests.servers.checkpoints import FAMILIES, GPT_OSS, GPTQ, MOE, around_layer, plain_gguf, random_gptq
from tests.servers.client import served_logprobs, start
from tests.servers.in_process import score_all
from tests.servers.reference import EACH_ENGINE, TOLERANCE, distance, logprobs, write_adapter
from tests.transformers.test_architectures import mxfp4_gpt_oss

pytestmark = pytest.mark.sweep
FOLDERS = {folder.name: folder for folder in corpus_folders()}
ADAPTED = {
    "awq": corpus_folder("awq-gemm-g32-qwen2-bias"),
    "exl3": corpus_folder("exl3-qwen2-bias-3bpw-mul1"),
    "gguf": model_file("qwen3"),
}
# What the engine's own model code lacks, whatever the weights.
ENGINE_LIMITS = {
    ("sglang", "llama-dense.gguf"): "Llama has no MLP biases",
    ("sglang", "llama-fused.gguf"): "Llama has no MLP biases",
    ("sglang", "phi3-longrope.gguf"): "LongRoPE cannot be partial",
}
LENGTH_FLAG = {"vllm": "--max-model-len", "sglang": "--context-length"}
EXPERT_PARALLEL = {"vllm": ["--enable-expert-parallel"], "sglang": ["--ep-size", 2]}


@pytest.fixture(scope="module", params=EACH_ENGINE)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    found = {f"{name}.gguf": {"model": plain_gguf(tmp_path_factory.mktemp(name), name)} for name in MODELS}
    for name, folder in FOLDERS.items():
        ids = expected(folder)["input_ids"][0].tolist()
        found[name] = {"model": folder / about(folder).get("gguf_file", ""), "ids": ids}
    others = {name: around_layer(tmp_path_factory.mktemp(name), layer) for name, layer in FAMILIES.items()}
    for name, model in (ADAPTED | others).items():
        targets = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"]
        found[f"adapted {name}"] = {
            "model": model,
            "adapter": write_adapter(model, tmp_path_factory.mktemp(name), targets),
        }
    return found


@pytest.fixture(scope="module")
def results(engine, cases, tmp_path_factory):
    if engine == "vllm":  # it picks LongRoPE's factors by the longest sequence allowed, and transformers by the prompt
        cases = cases | {"phi3-longrope.gguf": cases["phi3-longrope.gguf"] | {"options": {"max_model_len": 16}}}
    return score_all(engine, cases, tmp_path_factory.mktemp(engine))


@pytest.mark.parametrize("name", FOLDERS)
def test_corpus_matches_its_writers(name, results):
    values = expected(FOLDERS[name])
    wanted = values["logits"][0, :-1].log_softmax(-1).gather(1, values["input_ids"][0, 1:, None])[:, 0]
    # Where the peers themselves disagree about a weight's rounding, the corpus allows more.
    assert distance(results[name], wanted.tolist()) < 10 * tolerance(FOLDERS[name])


@pytest.mark.parametrize("name", [*(f"{it}.gguf" for it in MODELS), *(f"adapted {it}" for it in ADAPTED | FAMILIES)])
def test_architectures_and_adapters_match_transformers(name, engine, cases, results, request):
    if reason := ENGINE_LIMITS.get((engine, name)):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert distance(results[name], logprobs(cases[name]["model"], adapter=cases[name].get("adapter"))) < TOLERANCE


def test_awq_with_biases_and_a_tied_head_which_vllm_runs_on_its_transformers_backend(engine):
    model = corpus_folder("awq-gemm-g32-qwen2-bias")
    with start(engine, model) as server:
        assert distance(served_logprobs(server), logprobs(model)) < TOLERANCE
        assert engine != "vllm" or "TransformersForCausalLM" in server.log.read_text()


def test_exl3_on_two_ranks_which_cut_its_hadamard_blocks(engine):
    model = corpus_folder("exl3-qwen2-bias-3bpw-mul1")
    with start(engine, model, ranks=2) as server:
        assert distance(served_logprobs(server), logprobs(model)) < TOLERANCE


def test_experts_under_data_parallelism_in_vllm(tmp_path):
    case = {"task": "score_on_two_ranks", "model": MOE}
    cases = {str(by_expert): case | {"options": {"enable_expert_parallel": by_expert}} for by_expert in (False, True)}
    for ranks in score_all("vllm", cases, tmp_path).values():
        assert not isinstance(ranks, str), ranks
        assert all(distance(answer, logprobs(MOE)[: len(answer)]) < TOLERANCE for answer in ranks)


@pytest.mark.parametrize("split", ["tensor", "expert"])
def test_experts_on_two_ranks(engine, split):
    with start(engine, MOE, *(EXPERT_PARALLEL[engine] if split == "expert" else []), ranks=2) as server:
        assert distance(served_logprobs(server), logprobs(MOE)) < TOLERANCE


@pytest.mark.parametrize("by_expert", [False, True])
def test_gpt_oss_stays_packed_on_two_ranks_of_vllm(by_expert, tmp_path, capfd):
    """In process, since vLLM's server downloads a vocabulary for this architecture."""
    model, _ = mxfp4_gpt_oss(tmp_path, **GPT_OSS)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    results = score_all("vllm", {"split": {"model": model, "options": options}}, tmp_path)
    assert distance(results["split"], logprobs(model)) < TOLERANCE
    log = "".join(capfd.readouterr())
    assert "bytes on this rank" in log and "not packed" not in log


def test_pipeline_of_two_stages_with_a_tied_packed_head(engine):
    model = model_file("qwen2")
    with start(engine, model, "--pipeline-parallel-size", 2, LENGTH_FLAG[engine], 64) as server:
        assert distance(served_logprobs(server), logprobs(model)) < TOLERANCE


def test_more_ranks_than_key_heads(engine):
    with start(engine, GPTQ, ranks=4) as server:
        assert distance(served_logprobs(server), logprobs(GPTQ)) < TOLERANCE


def test_each_of_two_ranks_holds_about_half_of_a_wide_act_order_model(engine, tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 8}
    model = random_gptq(tmp_path, group_size=128, vocab_size=512, **sizes)
    with start(engine, model, ranks=2) as server:
        assert distance(served_logprobs(server), logprobs(model)) < TOLERANCE
        held = [int(count) for count in re.findall(r"(\d+) bytes on this rank", server.log.read_text())]
    assert len(held) == 2 and max(held) <= 0.6 * (model / "model.safetensors").stat().st_size


def test_sglang_pads_heads_that_the_ranks_cannot_share(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 161, "num_attention_heads": 3, "num_key_value_heads": 3}
    model = random_gptq(tmp_path, vocab_size=500, dense=["gate_proj", "up_proj", "down_proj"], **sizes)
    with start("sglang", model, ranks=2) as server:
        assert distance(served_logprobs(server), logprobs(model)) < TOLERANCE
