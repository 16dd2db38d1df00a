"""Each family and feature in the engines' own model code. `make test-servers` takes a sample; the sweep, the rest."""

import re

import pytest
import torch

from benchmarks.engines import ROOT
from qx.serving.models import SERVED, SGLANG, VLLM
from tests.corpus import corpus_folder
from tests.servers import families, features
from tests.servers.checkpoints import GPTQ, MOE
from tests.servers.in_process import score_all
from tests.servers.reference import IDS, TOLERANCE, load, logprobs, write_adapter

ENGINES = {"vllm": VLLM, "sglang": SGLANG}
DENSE = corpus_folder("dense-llama")
CHAIN = {"num_steps": 3, "eagle_topk": 1, "num_draft_tokens": 4}
TREE = {"num_steps": 3, "eagle_topk": 2, "num_draft_tokens": 6}
WITH_OTHER_CACHES = ("qwen35moe", "nemotron_h_moe-latent", "lfm2", "deepseek2-v3", "gemma4-experts")


def family(name):
    return lambda engine, folder: (families.case(name), families.dense_logprobs(name))


def in_pieces(name):
    def make(engine, folder):
        case = families.case(name)
        steps = {"max_num_scheduled_tokens": 5} if engine == "vllm" else {"chunked_prefill_size": 5, "page_size": 1}
        case |= {"task": "score" if engine == "vllm" else "score_served", "options": case.get("options", {}) | steps}
        return case, families.dense_logprobs(name)

    return make


def family_as_gptq(name):
    def make(engine, folder):
        model = families.as_gptq(name, folder)
        return {"model": model}, logprobs(model)

    return make


def pictured(name, **options):
    return lambda engine, folder: features.pictured(name, folder, **options)


def embedded(*arguments, **settings):
    return lambda engine, folder: features.embedded(*arguments, **settings)


def ngrams(engine, folder):
    if engine == "vllm":
        return features.draft_loaded(GPTQ, {"method": "ngram"})
    return features.speculated(GPTQ, {"algorithm": "NGRAM"})


def draft_model(draft, shape):
    def make(engine, folder):
        if engine == "vllm":
            return features.draft_loaded(GPTQ, {"method": "draft_model", "model": draft}, draft)
        return features.speculated(GPTQ, {"algorithm": "STANDALONE", "draft_model_path": draft, **shape})

    return make


def own_draft_block(engine, folder):
    model, whole = features.with_draft_block(folder)
    if engine == "vllm":
        return features.draft_loaded(model, {"method": "mtp"}, whole, layer=2)
    reference = load(whole)
    reference.config.num_hidden_layers = 2
    return features.speculated(model, {"algorithm": "NEXTN", **CHAIN}, reference)


def reloaded(model, adapter=None):
    def make(engine, folder):
        case, (first, second) = features.reloaded(model, folder, adapter)
        return case, [first, second, second] if engine == "vllm" else [first, second]

    return make


def adapted_head(engine, folder):
    model, targets = corpus_folder("gguf-lora") / "tiny-llama-Q8_0.gguf", ["lm_head", "o_proj"]
    case = {"model": model, "ids": IDS, "adapter": write_adapter(model, folder, targets)}
    case |= {"options": {"lora_target_modules": targets}, "task": "score_by_prefix" if engine == "vllm" else "score"}
    return case, logprobs(model, adapter=folder)


CASES = {
    **{name: family(name) for name in families.NAMES},
    **{f"{name} in pieces": in_pieces(name) for name in WITH_OTHER_CACHES},
    **{f"{name} as GPTQ": family_as_gptq(name) for name in families.AS_GPTQ},
    **{f"{name} with a picture": pictured(name) for name in features.PAIRS if name != "gemma4-unified"},
    "qwen3vl with a picture, from safetensors": pictured("qwen3vl", as_safetensors=True),
    "bert's mean": embedded("bert", 1),
    "roberta's first token": embedded("bert-xlm-roberta", 2),
    "modern-bert's first token": embedded("modern-bert", 2, hidden_activation="gelu"),
    "eurobert's mean": embedded("eurobert", 1),
    "gemma-embedding's mean": embedded("gemma-embedding", 1),
    "qwen3's last token": embedded("qwen3", 3),
    "sentence-transformers": lambda engine, folder: features.sentence_transformer(folder),
    "sentence-transformers' dense layer": lambda engine, folder: features.sentence_transformer(folder, projects=True),
    "bert reranker": lambda engine, folder: features.reranker("bert-reranker"),
    "modern-bert reranker": lambda engine, folder: features.reranker("modern-bert-reranker"),
    "classifier": lambda engine, folder: features.classifier(folder),
    "n-grams": ngrams,
    "packed draft": draft_model(GPTQ, CHAIN),
    "dense draft": draft_model(DENSE, TREE),
    "own draft block": own_draft_block,
    "reloaded": reloaded(MOE),
    "reloaded under an adapter": reloaded(GPTQ, corpus_folder("lora-r8-all-linear")),
    "adapted head": adapted_head,
}
SAMPLE = (
    *("qwen35moe", "deepseek2-v3", "nemotron_h_moe-latent", "gemma4-experts", "qwen3vl with a picture"),
    *("bert's mean", "classifier", "own draft block", "packed draft", "reloaded"),
)
NOT_IN_SGLANG = (
    "ministral with a picture",
    *("gemma-embedding's mean", "sentence-transformers' dense layer", "reloaded under an adapter"),
    *("modern-bert reranker", "modern-bert's first token", "eurobert's mean"),
)


def is_served(engine, name):
    if name in NOT_IN_SGLANG:
        return engine == "vllm"
    if name == "deepseek2-v3 in pieces":  # on a CPU, vLLM splits no prompt for latent attention
        return engine == "sglang"
    pair = features.PAIRS.get(name.partition(" with a picture")[0]) if "picture" in name else None
    if pair:
        return ENGINES[engine] in SERVED[features.model_type(pair)].engines
    if (stem := name.removesuffix(" as GPTQ")) in families.NAMES:
        return ENGINES[engine] in SERVED[families.model_type(stem)].engines
    return True


def marked(engine, name):
    marks = [pytest.mark.servers if name in SAMPLE else pytest.mark.sweep, pytest.mark.xdist_group(engine)]
    return pytest.param(engine, name, marks=marks)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Gives an engine's answers to all of its selected cases, which share one process, each with the wanted one."""
    selected = [item.callspec.params for item in request.session.items if "outcomes" in item.fixturenames]
    found = {}

    def of(engine):
        if engine not in found:
            torch.manual_seed(0)
            names = [each["name"] for each in selected if each["engine"] == engine]
            made = {name: CASES[name](engine, tmp_path_factory.mktemp("case")) for name in names}
            results = score_all(
                engine, {name: case for name, (case, _) in made.items()}, tmp_path_factory.mktemp(engine)
            )
            found[engine] = {name: (results[name], made[name]) for name in names}
        return found[engine]

    return of


@pytest.mark.parametrize(
    ("engine", "name"), [marked(engine, name) for engine in ENGINES for name in CASES if is_served(engine, name)]
)
def test_the_engine_agrees_with_transformers(engine, name, outcomes):
    result, (case, wanted) = outcomes(engine)[name]
    assert not isinstance(result, str), result
    if case.get("task") == "speculate":
        *result, steps = result
        assert steps <= features.DRAFTED_TOKENS / 2 or name == "own draft block"  # which is random, and guesses badly
    torch.testing.assert_close(result, wanted, atol=TOLERANCE, rtol=0)


def test_every_model_type_that_is_served_has_a_case():
    tested = {families.model_type(name) for name in families.NAMES} | {"bert", "eurobert", "modernbert"}
    tested |= {features.model_type(pair) for pair in features.PAIRS.values()}
    assert {name for name, entry in SERVED.items() if entry.engines} <= tested


@pytest.mark.parametrize("column", [2, 3])
def test_the_manual_lists_what_each_engine_takes_from_gguf(column):
    rows = [
        line.split("|") for line in (ROOT / "docs/serving.md").read_text().splitlines() if line.startswith("| GGUF")
    ]
    listed = {name for row in rows if row[column].strip() != "refused" for name in re.findall(r"`(\w+)`", row[1])}
    assert listed == {name for name, entry in SERVED.items() if (VLLM, SGLANG)[column - 2] in entry.engines}
