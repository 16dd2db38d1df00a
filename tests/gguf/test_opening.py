import math
import pickle
import random
import re

import numpy
import pytest
import torch

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.gguf import read_header
from quant_methods.errors import CheckpointError
from tests.gguf.files import edited, model_file


def ones(*shape):
    return numpy.ones(shape, numpy.float32)


@pytest.mark.parametrize("name", ["llama", "llama-fused", "llama-dense", "mixtral", "gemma2", "gpt2-dense"])
def test_any_run_of_rows_reads_like_the_whole(name):
    choose = random.Random(0)
    for tensor in pickle.loads(pickle.dumps(open_checkpoint(model_file(name)).tensors)).values():
        whole = tensor.read()
        assert (whole.shape, whole.dtype) == (tensor.shape, getattr(torch, tensor.dtype))
        for _ in range(4):
            rows = slice(*sorted(choose.sample(range(len(whole) + 3), 2)))
            assert torch.equal(tensor.read(rows), whole[rows])


def test_llama3_scaling_is_recovered_from_its_divisors():
    assert open_checkpoint(model_file("llama")).config["rope_parameters"] == {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def yarn_with(key, value):
    return {f"qwen2.rope.scaling.{key}": value}


@pytest.mark.parametrize(
    ("name", "metadata", "key", "value"),
    [
        ("mistral", {"llama.attention.sliding_window": 8}, "architectures", ["MistralForCausalLM"]),
        ("mixtral", {"llama.attention.sliding_window": 8}, "sliding_window", 8),
        ("mistral", {"llama.rope.scale_linear": 2.0}, "factor", 2.0),
        ("llama-fused", {"llama.rope.scaling.type": "none"}, "rope_type", "default"),
        ("qwen2", yarn_with("attn_factor", 2.0), "attention_factor", 2 + 0.2 * math.log(4)),
        ("qwen2", yarn_with("yarn_truncate", False), "truncate", False),
        ("gemma2", {"gemma2.rope.freq_base": 500.0}, "rope_theta", 500.0),
        ("gemma3", {"gemma3.attention.sliding_window": None}, "layer_types", ["full_attention"] * 7),
        (
            "gemma2",
            {"gemma2.attention.sliding_window_pattern": [False, True]},
            "layer_types",
            ["full_attention", "sliding_attention"],
        ),
        ("mistral", {"tokenizer.ggml.padding_token_id": 2**32 - 1}, "pad_token_id", None),
    ],
)
def test_settings_that_other_writers_use(name, metadata, key, value, tmp_path):
    config = open_checkpoint(edited(tmp_path, name, metadata)).config
    assert (config | config["rope_parameters"])[key] == value


@pytest.mark.parametrize(("name", "layers", "scalar"), [("gemma2", 46, 16), ("gemma2", 42, 24), ("gemma3", 62, 8)])
def test_the_largest_gemmas_scale_queries_by_width_over_heads(name, layers, scalar, tmp_path):
    header = read_header(model_file(name))
    first = {key.removeprefix("blk.0."): info.shape for key, info in header.tensors.items() if key.startswith("blk.0.")}
    tensors = {f"blk.{layer}.{key}": ones(*shape) for layer in range(layers) for key, shape in first.items()}
    path = edited(tmp_path, name, {f"{name}.block_count": layers}, tensors)
    assert open_checkpoint(path).config["query_pre_attn_scalar"] == scalar


def test_harmless_differences_change_nothing(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    metadata = {
        **dict.fromkeys(
            ("general.type", "llama.vocab_size", "llama.attention.key_length", "llama.rope.dimension_count")
        ),
        "llama.expert_count": 0,
        "llama.expert_used_count": 0,
        "llama.attention.causal": True,
        "llama.rope.freq_base": 500_000,
        "split.count": 0,
        "quantize.imatrix.file": "imatrix.dat",
        "someone.note": ["a", "b"],
    }
    untidy, clean = open_checkpoint(edited(folder, "llama", metadata)), open_checkpoint(model_file("llama"))
    assert (untidy.config, list(untidy.tensors)) == (clean.config, list(clean.tensors))


def test_generation_stops_at_the_end_of_a_turn(tmp_path):
    metadata = read_header(model_file("llama")).metadata
    tokens, types = list(metadata["tokenizer.ggml.tokens"]), list(metadata["tokenizer.ggml.token_type"])
    tokens[300], types[300] = "<end_of_turn>", 3
    tokens[301] = "<|end|>"  # typed as ordinary text, as some exports do by mistake
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types, "tokenizer.ggml.eot_token_id": 7}
    generation = open_checkpoint(edited(tmp_path, "llama", changes)).generation_config
    assert generation == {"bos_token_id": 1, "eos_token_id": [2, 7, 300, 301]}


@pytest.mark.parametrize(
    ("name", "metadata", "cause"),
    [
        ("llama", {"general.architecture": "novel"}, "architecture 'novel', which qx has not been tested on"),
        ("llama", {"general.architecture": "clip", "general.type": "mmproj"}, "is a multimodal projector"),
        ("adapter", {}, "is not a GGUF model: its general.type is 'adapter'"),
        ("llama", {"llama.logit_scale": 8.0}, "llama.logit_scale is 8.0, but qx does not apply"),
        ("llama", {"llama.attention.causal": False}, "llama.attention.causal is False"),
        ("llama", {"prism.hadamard.version": 1}, "prism.hadamard.version is 1"),
        ("llama", {"llama.block_count": None}, "llama.block_count is absent"),
        ("llama", {"llama.block_count": 2**30}, "must lie between 1 and 1024"),
        ("llama", {"llama.block_count": 1}, "has the tensor blk.1."),
        ("llama", {"llama.block_count": 3}, "has no tensor blk.2."),
        ("llama", {"llama.attention.head_count": [4, 2]}, "must be an integer"),
        ("llama", {"llama.attention.head_count_kv": 3}, "must divide the 4 heads"),
        ("llama", {"llama.attention.head_count_kv": 4}, "attn_k.weight has the shape [32, 64], but the metadata"),
        ("llama", {"llama.rope.dimension_count": 8}, "must be 16"),
        ("llama", {"llama.attention.layer_norm_rms_epsilon": math.nan}, "must be finite"),
        ("llama", {"llama.rope.scaling.factor": 2.0}, "cannot combine linear scaling with rope_freqs.weight"),
        ("mistral", {"llama.rope.scaling.type": "dynamic"}, "llama.rope.scaling.type is 'dynamic'"),
        ("mistral", {"llama.rope.scaling.type": "longrope"}, "has no tensor rope_factors_long.weight"),
        ("mistral", {"llama.rope.scaling.attn_factor": 2.0}, "only with yarn or longrope"),
        ("mixtral", {"llama.expert_used_count": 4}, "must lie between 1 and 3"),
        ("mixtral", {"llama.expert_gating_func": 2}, "llama.expert_gating_func is 2"),
        ("qwen2", yarn_with("yarn_attn_factor", 0.878), "whether it replaces or scales"),
        ("qwen2", yarn_with("yarn_log_multiplier", 0.1), "yarn_log_multiplier is 0.1"),
    ],
)
def test_metadata_that_cannot_be_followed_is_refused(name, metadata, cause, tmp_path):
    with pytest.raises(CheckpointError, match=rf"{name}\.gguf.*{re.escape(cause)}"):
        open_checkpoint(edited(tmp_path, name, metadata))


@pytest.mark.parametrize(
    ("name", "tensors", "cause"),
    [
        ("llama", {"blk.0.attn_q.scale": ones(1)}, "has the tensor blk.0.attn_q.scale"),
        ("llama", {"blk.1.attn_q.bias": ones(64)}, "has the tensor blk.1.attn_q.bias"),
        ("llama", {"blk.1.ffn_up.weight": None}, "has no tensor blk.1.ffn_up.weight"),
        ("llama", {"token_embd.weight": None}, "has no tensor token_embd.weight"),
        ("llama", {"output.weight": ones(300, 64)}, "output.weight has the shape [300, 64]"),
        ("llama", {"rope_freqs.weight": ones(4)}, "must be float32 [8]"),
        ("llama", {"rope_freqs.weight": 0 * ones(8)}, "not finite and positive"),
        ("llama-fused", {"blk.0.attn_q.weight": ones(64, 64)}, "has the tensor blk.0.attn_q.weight"),
        ("qwen2", {"rope_freqs.weight": ones(8)}, "has the tensor rope_freqs.weight"),
        ("qwen2", {"blk.0.attn_k.bias": None}, "has no tensor blk.0.attn_k.bias"),
    ],
)
def test_missing_stray_and_misshapen_tensors_are_named(name, tensors, cause, tmp_path):
    with pytest.raises(CheckpointError, match=rf"{name}\.gguf.*{re.escape(cause)}"):
        open_checkpoint(edited(tmp_path, name, tensors=tensors))
