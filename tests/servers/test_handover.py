"""Serving on the engines' own kernels. Their code runs as it is, but for the CUDA operators of `marlin.py`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from benchmarks.engines import make_command
from tests.corpus import CORPUS, about, corpus_folder
from tests.formats.helpers import sample
from tests.gguf.files import model_file
from tests.servers.checkpoints import GPT_OSS, GPTQ, MOE, _random_model, _save, random_gptq
from tests.servers.client import ONE_THREAD
from tests.servers.reference import ATTENTION, EACH_ENGINE, IDS, distance, logprobs, write_adapter
from tests.transformers.test_architectures import mxfp4_gpt_oss

AWQ = corpus_folder("awq-gemm-g32-qwen2-bias")
ON = {"QX_KERNELS": "engine"}
QUANTIZED = ON | {"QX_ACTIVATIONS": "checkpoint"}
# Of a log-probability. A misplaced weight or bias costs these models 0.5 or more.
TOLERANCES = {"float16": 0.03, "bfloat16": 0.2, "quantized": 0.4}
MIXTURES = {"NVFP4 experts": "ct-nvfp4", "MXFP4 experts": "ct-mxfp4a16", "FP8 experts": "modelopt-fp8"}
# The checkpoint, and the log's count of layers in vLLM and in SGLang. None: all stay with qx.
HANDED = {
    "gptq-4bit-g128-sym": ("8 on MarlinLinearKernel", "8 on CompressedTensorsWNA16"),
    "gptq-4bit-g32-asym-descact": ("8 on MarlinLinearKernel", "8 on CompressedTensorsWNA16"),
    "gptq-8bit-g128-sym": ("8 on MarlinLinearKernel", "8 on CompressedTensorsWNA16"),
    "gptq-4bit-lmhead": ("9 on MarlinLinearKernel", "9 on CompressedTensorsWNA16"),
    "awq-gemm-g32-qwen2-bias": ("8 on MarlinLinearKernel", "8 on CompressedTensorsWNA16"),
    "awq-gemv-g64": ("8 on MarlinLinearKernel", "8 on CompressedTensorsWNA16"),
    "autoround-4bit-g64-asym": ("8 on MarlinLinearKernel", "8 on CompressedTensorsWNA16"),
    "ct-w4a16-g128-asym": ("8 on MarlinLinearKernel", "8 on CompressedTensorsWNA16"),
    "ct-w3a16-g64-asym": ("8 on TorchKernel", None),
    "gguf-q4_0": ("8 on MarlinLinearKernel", "8 on CompressedTensorsWNA16"),
    "gguf-q8_0": ("on MarlinLinearKernel", "on CompressedTensorsWNA16"),
    "fp8-block128": ("8 on MarlinFP8ScaledMMLinearKernel", "8 on BlockW8A16Fp8"),
    "modelopt-fp8": ("8 on MarlinFP8ScaledMMLinearKernel", "8 on CompressedTensorsW8A16Fp8"),
    "ct-nvfp4a16": ("8 on MarlinNvFp4LinearKernel", "8 on CompressedTensorsW4A16Fp4"),
    "modelopt-nvfp4": ("8 on MarlinNvFp4LinearKernel", "8 on CompressedTensorsW4A16Fp4"),
    "ct-mxfp4a16": ("8 on MarlinMxFp4LinearKernel", "8 on CompressedTensorsW4A16Mxfp4"),
    "awq-gemm-qwen3moe": ("2 on MarlinExperts", "2 on CompressedTensorsWNA16MoE"),
    "ct-w4a16-g64-qwen3moe": ("2 on MarlinExperts", "2 on CompressedTensorsWNA16MoE"),
    "NVFP4 experts": ("1 on MarlinExperts", "1 on CompressedTensorsW4A16Nvfp4MoE"),
    "MXFP4 experts": ("1 on MarlinExperts", "1 on CompressedTensorsW4A16Mxfp4MoE"),
    "FP8 experts": ("1 on MarlinExperts", "2 on CompressedTensorsW8A16Fp8"),
    "an order for each projection": ("8 on MarlinLinearKernel", "8 on CompressedTensorsWNA16"),
    "gptq-2bit-g32-asym": (None, None),
    "exl3-4bpw-mcg": (None, None),
}
# Those that the engine's own loader also reads, into the same kernel.
STOCK = {
    "vllm": ["gptq-4bit-g128-sym", "gptq-8bit-g128-sym", "ct-w3a16-g64-asym", "awq-gemm-qwen3moe"],
    "sglang": [],
}
STOCK_IN_BOTH = ["ct-w4a16-g128-asym", "ct-nvfp4a16", "ct-mxfp4a16", "ct-w4a16-g64-qwen3moe"]
WITH_ACTIVATIONS = {
    "modelopt-fp8": "8 on ChannelWiseTorchFP8ScaledMMLinearKernel with quantized activations",
    "ct-w8a8-int8": "8 on TorchInt8Kernel with quantized activations",
    "ct-nvfp4": "8 on EmulationNvFp4LinearKernel with quantized activations",
    "modelopt-nvfp4": "8 on EmulationNvFp4LinearKernel with quantized activations",
    "fp8-block128": "8 on MarlinFP8ScaledMMLinearKernel",  # asks, but no such kernel is there
    "gptq-8bit-g128-sym": "8 on MarlinLinearKernel",  # does not ask
}


def case(model, dtype="bfloat16", environment=ON, adapter=None, exact=False, **options):
    settings = {"environment": environment, "exact": exact, "options": {"dtype": dtype, **options}}
    return {"model": model, "ids": IDS, "adapter": adapter, **settings}


def serve_all(engine, cases, folder):
    """For each case its `scores`, qx's `log`, and a digest of each of the `weights` that a kernel was given."""
    requests, results = folder / "cases.json", folder / "results.json"
    requests.write_text(json.dumps(cases, default=str))
    command = make_command("run", engine, Path(__file__).with_name(f"kernels_{engine}.py"), requests, results)
    subprocess.run(command, env=os.environ | ONE_THREAD, check=True)
    return json.loads(results.read_text())


def assert_right(result, given):
    precision = "quantized" if "with quantized activations" in result["log"] else given["options"]["dtype"]
    assert distance(result["scores"], logprobs(given["model"], adapter=given["adapter"])) < TOLERANCES[precision]


def mixture_of(folder, name):
    """A random mixture in which each projection has rows of a peer-written module, in an order of its own."""
    layer = sample(name)
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 2}
    heads = {"head_dim": 32, "num_attention_heads": 8, "num_key_value_heads": 4}
    config, tensors = _random_model("qwen3_moe", num_hidden_layers=1, vocab_size=64, **sizes, **heads)
    tensors = {key: tensor for key, tensor in tensors.items() if "_proj" not in key}
    rows = {f"self_attn.{part}_proj": 128 if part in "kv" else 256 for part in "qkvo"}
    rows |= {f"mlp.experts.{index}.{part}_proj": 256 for index in range(4) for part in ("gate", "up", "down")}
    for module, count in rows.items():
        order = torch.randint(128, (count,))
        for suffix, tensor in layer.tensors.items():
            tensors[f"model.layers.0.{module}.{suffix}"] = tensor[order] if tensor.ndim == 2 else tensor.clone()
    if "weight_global_scale" in layer.tensors:  # the kernels take one for a whole fused layer
        tensors["model.layers.0.self_attn.v_proj.weight_global_scale"] /= 3
    return _save(folder, config, tensors, layer.quantization)


@pytest.mark.servers
@pytest.mark.xdist_group("vllm")
def test_vllms_marlin_gets_what_its_own_loader_would_give_it(tmp_path):
    cases = {"qx": case(MOE, "float16"), "stock": case(MOE, "float16", quantization=None)}
    results = serve_all("vllm", cases, tmp_path)
    assert "4 on MarlinLinearKernel, 2 on MarlinExperts" in results["qx"]["log"]
    assert len(results["qx"]["weights"]) == 20 and results["qx"]["weights"] == results["stock"]["weights"]
    assert_right(results["qx"], cases["qx"])


@pytest.fixture(scope="module", params=EACH_ENGINE)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    torch.manual_seed(0)
    found = {name: mixture_of(tmp_path_factory.mktemp("moe"), layer) for name, layer in MIXTURES.items()}
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 64}
    found["an order for each projection"] = random_gptq(tmp_path_factory.mktemp("orders"), **sizes)
    for name in {*HANDED, *WITH_ACTIVATIONS} - set(found):
        found[name] = CORPUS / name / about(CORPUS / name).get("gguf_file", "")
    return found


@pytest.fixture(scope="module")
def cases(engine, models, tmp_path_factory):
    found = {name: case(models[name], "bfloat16" if "fp4" in name.lower() else "float16") for name in HANDED}
    for name, counts in HANDED.items():  # qx's own kernels for CPUs would round the activations
        found[name]["exact"] = counts[engine == "sglang"] is None or name.startswith("gguf")
    for name in STOCK[engine] + STOCK_IN_BOTH:
        found[f"stock {name}"] = case(models[name], found[name]["options"]["dtype"], quantization=None)
    adapter = write_adapter(AWQ, tmp_path_factory.mktemp("adapter"), [*ATTENTION, "down_proj"])
    found |= {
        "adapted": case(AWQ, "float16", adapter=adapter),
        "faulty": case(MOE, "float16", ON | {"FAULTY_RANK": "0"}, exact=True),
        "forced": case(AWQ, "float16", {"QX_KERNELS": "qx"}, exact=True),
        "exact and rounded": case(AWQ, "bfloat16", exact=True),
        "exact": case(AWQ, "float16", exact=True),
        "misspelt": case(AWQ, environment={"QX_KERNELS": "marlin"}),
        "contradictory": case(AWQ, environment=QUANTIZED, exact=True),
        "offloaded": case(AWQ, cpu_offload_gb=1),
    }
    if engine == "vllm":
        found |= {f"quantized {name}": case(models[name], environment=QUANTIZED) for name in WITH_ACTIVATIONS}
        found |= {f"stock {name}": case(models[name], quantization=None) for name in ("ct-nvfp4", "modelopt-nvfp4")}
        found["stock AWQ"] = case(AWQ, "float16", quantization=None)
        other = mixture_of(tmp_path_factory.mktemp("other"), "ct-nvfp4")
        found["updated"] = case(models["NVFP4 experts"]) | {"task": "reload", "other": other, "unfit": AWQ}
        found["gpt-oss"] = case(mxfp4_gpt_oss(tmp_path_factory.mktemp("gpt-oss"), **GPT_OSS)[0])
        found["tied"] = case(model_file("qwen2"), "float16", exact=True)
        found["traced"] = case(GPTQ, "float16", enforce_eager=False, compilation_config={"backend": "eager"})
    return found


@pytest.fixture(scope="module")
def results(engine, cases, tmp_path_factory):
    return serve_all(engine, cases, tmp_path_factory.mktemp(engine))


@pytest.mark.sweep
@pytest.mark.parametrize("name", HANDED)
def test_each_format_runs_on_the_engines_kernel(name, engine, cases, results):
    count, result = HANDED[name][engine == "sglang"], results[name]
    assert_right(result, cases[name])
    assert "failed its check" not in result["log"]
    assert count in result["log"] if count else not result["weights"]


@pytest.mark.sweep
def test_words_scales_and_zeros_are_those_of_the_engines_own_loader(engine, results):
    for name in STOCK[engine] + STOCK_IN_BOTH:
        stock = results[f"stock {name}"]
        assert stock["weights"] and results[name]["weights"] == stock["weights"], (name, stock["scores"])
    if engine == "vllm":
        assert results[AWQ.name]["weights"] == results["stock AWQ"]["weights"]


@pytest.mark.sweep
def test_a_weight_is_held_once(results):
    handed, kept = (int(results[name]["log"].split(" bytes")[0].split()[-1]) for name in (AWQ.name, "forced"))
    assert handed == pytest.approx(kept, rel=0.01)


@pytest.mark.sweep
def test_an_adapter_applies(cases, results):
    assert "8 on " in results["adapted"]["log"] and results["adapted"]["weights"]
    assert_right(results["adapted"], cases["adapted"])


@pytest.mark.sweep
def test_a_faulty_kernel_is_named_and_replaced(cases, results):
    log = results["faulty"]["log"]
    assert "failed its check" in log and "Marlin" not in log and "CompressedTensors" not in log
    assert_right(results["faulty"], cases["faulty"])


@pytest.mark.sweep
def test_the_settings(cases, results):
    for name in "forced", "exact and rounded", "exact":
        assert_right(results[name], cases[name])
        assert bool(results[name]["weights"]) == (name == "exact")
    assert "would round its scales" in results["exact and rounded"]["log"]
    assert "QX_KERNELS must be one of auto, engine, qx, not 'marlin'" in results["misspelt"]["scores"]
    assert "QX_ACTIVATIONS=checkpoint needs" in results["contradictory"]["scores"]
    assert "does not support offloading weights" in results["offloaded"]["scores"]


@pytest.mark.sweep
@pytest.mark.parametrize("engine", EACH_ENGINE[:1], indirect=True)
class TestInVllm:
    @pytest.mark.parametrize("name", WITH_ACTIVATIONS)
    def test_quantized_activations_where_the_checkpoint_asks(self, name, cases, results):
        assert results[f"quantized {name}"]["log"].endswith(WITH_ACTIVATIONS[name])
        if "nvfp4" in name:  # 4-bit activations move these models too far from float32 to judge by that
            assert distance(results[f"quantized {name}"]["scores"], results[f"stock {name}"]["scores"]) < 1e-3
        else:
            assert_right(results[f"quantized {name}"], cases[f"quantized {name}"])

    @pytest.mark.parametrize("name", ["tied", "traced"])
    def test_a_tied_head_and_torch_compile(self, name, cases, results):
        assert results[name]["weights"]
        assert_right(results[name], cases[name])

    def test_gpt_oss_is_padded_for_marlin(self, cases, results):
        assert "on MarlinExperts" in results["gpt-oss"]["log"]
        assert_right(results["gpt-oss"], cases["gpt-oss"])

    def test_an_update_from_disk_reaches_the_engines_copies(self, cases, results):
        assert results["updated"]["log"].count("1 on MarlinExperts") == 3
        for scores in results["updated"]["scores"][1:]:
            assert distance(scores, logprobs(cases["updated"]["other"])) < TOLERANCES["float16"]

    def test_the_compile_cache_is_keyed_by_the_kernels(self, results):
        assert results[AWQ.name]["cache"] == results["exact"]["cache"] != results["forced"]["cache"]

    def test_two_ranks_split_the_experts_and_agree_to_fall_back(self, engine, tmp_path, capfd):
        two = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
        faulty = ON | {"FAULTY_RANK": "1", "QX_EXACT": "1"}
        cases = {"sound": case(MOE, "float16", **two), "faulty": case(AWQ, "float16", faulty, tensor_parallel_size=2)}
        for name, result in serve_all(engine, cases, tmp_path).items():
            assert_right(result, cases[name])
        counts = [line for line in "".join(capfd.readouterr()).splitlines() if "packed layers" in line]
        assert ["2 on MarlinExperts" in line for line in counts] == [True, True, False, False]
        assert not any("Marlin" in line for line in counts[2:])
