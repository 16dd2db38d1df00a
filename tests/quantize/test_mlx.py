"""`qx convert --format mlx`. The slow tests run the real mlx-lm, which `make test-slow` installs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.llama_cpp import cache_root
from quant_methods.errors import CheckpointError
from quant_methods.families.mlx import MLX_MODELS
from qx import QxConfig
from qx.quantizing import convert
from tests.corpus import corpus_folder, relative_error
from tests.quantize.test_convert import ACT_ORDER, AWQ, assert_equal, matrices
from tests.transformers.helpers import load, logits, saved_tensors, tiny_dense

WIDE = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "intermediate_size": 128}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0}}  # no default, so that ignoring it shows
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The bits, the group size and the config of each model type.
CASES = {
    "llama": (4, 32, {"rope_parameters": LLAMA3 | {"rope_theta": 30.0, "original_max_position_embeddings": 16}}),
    "mistral": (3, 64, ROPE),
    "qwen2": (8, -1, ROPE),
    "qwen3": (2, 128, ROPE | {"tie_word_embeddings": True}),
    "phi3": (4, 64, ROPE),
    "granite": (4, 64, ROPE | {"logits_scaling": 2.0}),
    "olmo2": (4, 64, ROPE),
    "smollm3": (4, 64, ROPE | {"no_rope_layer_interval": 2}),
    "gemma": (4, 64, ROPE | {"hidden_act": "gelu_python"}),  # mlx-lm always takes the exact GELU
    "gemma2": (4, 64, ROPE),
    "gemma3_text": (4, 64, {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
    "mixtral": (4, 64, ROPE | {"num_local_experts": 4}),
    "qwen2_moe": (4, 64, ROPE | EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3_moe": (4, 64, ROPE | EXPERTS),
}


def quantized(folder, model_type, bits=4, group_size=64, config=None):
    tiny_dense(folder / "dense", model_type, **WIDE | (config or {}))
    load(folder / "dense", torch.float16, QxConfig("gptq", bits, group_size)).save_pretrained(folder / "gptq")
    return folder / "gptq"


def test_offsets_stay_exact_in_float32_unless_they_may_be_rounded(tmp_path, caplog):
    convert(AWQ, tmp_path / "exact", "mlx")
    assert "float32 scales" in caplog.text
    assert_equal(matrices(tmp_path / "exact"), matrices(AWQ))
    convert(AWQ, tmp_path / "rounded", "mlx", round_offsets=True)
    assert {t.dtype for key, t in saved_tensors(tmp_path / "rounded").items() if "biases" in key} == {torch.float16}
    for name, weight in matrices(tmp_path / "rounded").items():
        assert 0 < relative_error(weight, matrices(AWQ)[name]) < 2e-3


@pytest.mark.parametrize(
    ("source", "cause"), [(ACT_ORDER, "act-order"), ("exl3-qwen2-bias-3bpw-mul1", "evenly spaced")]
)
def test_what_would_change_a_weight_is_refused(source, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        convert(corpus_folder(source) if isinstance(source, str) else source, tmp_path / "out", "mlx")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("llama", {"group_size": 16}, "groups of 16"),
        ("gemma2", {"config": {"tie_word_embeddings": False}}, "lm_head differs"),
        ("starcoder2", {}, "not of starcoder2"),
    ],
)
def test_what_mlx_cannot_hold_is_refused(model_type, options, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        convert(quantized(tmp_path, model_type, **options), tmp_path / "out", "mlx")


@pytest.fixture(scope="module")
def read_by_mlx(tmp_path_factory):
    root = tmp_path_factory.mktemp("mlx")
    sources = {name: quantized(root / f"{name}-source", name, *CASES[name]) for name in MLX_MODELS}
    sources |= {"awq": AWQ, "peer-experts": corpus_folder("gptq-4bit-qwen3moe")}
    for name, source in sources.items():
        convert(source, root / name, "mlx")
    command = [sys.executable, Path(__file__).with_name("mlx_reader.py"), *(root / name for name in sources)]
    environment = os.environ | {"PYTHONPATH": str(cache_root() / "mlx-0.32"), "MLX_DISABLE_COMPILE": "1"}
    subprocess.run(command, env=environment | {"HF_HUB_OFFLINE": "1"}, check=True)
    return {name: (source, load_file(root / f"{name}.safetensors")) for name, source in sources.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MLX_MODELS, "awq", "peer-experts"])
def test_mlx_lm_finds_the_same_weights_and_logits(name, read_by_mlx):
    source, found = read_by_mlx[name]
    plain = {name: weight for name, weight in matrices(source).items() if ".experts." not in name}
    assert plain and all(torch.equal(found[name], weight) for name, weight in plain.items())
    wanted = logits(load(source, attn_implementation="eager"), found["ids"].long())
    assert relative_error(found["logits"], wanted) < 1e-4
    assert relative_error(found["logits as stored"], wanted) < 0.05
