import json
import re

import numpy
import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.gguf import read_gguf_adapter
from quant_methods.errors import CheckpointError
from tests import corpus
from tests.gguf.files import edited, expected, model_file
from tests.gguf.test_architectures import load


@torch.no_grad()
def adapted_logits(base, adapter, ids, folder):
    config, tensors = read_gguf_adapter(adapter, open_checkpoint(base).config)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return PeftModel.from_pretrained(load(base, torch.float32), folder)(ids).logits


def test_the_corpus_adapter_gives_the_expected_logits(tmp_path):
    folder = corpus.corpus_folder("gguf-lora")
    about, values = corpus.about(folder), corpus.expected(folder)
    logits = adapted_logits(folder / about["gguf_file"], folder / about["adapter_file"], values["input_ids"], tmp_path)
    assert corpus.relative_error(logits, values["logits_with_adapter"]) < 1e-4


def test_embedding_head_and_mixed_ranks_match_the_adapter_before_conversion(tmp_path):
    values = expected("adapter")
    logits = adapted_logits(model_file("llama"), model_file("adapter"), values["input_ids"], tmp_path)
    assert corpus.relative_error(logits[:, -values["logits"].shape[1] :], values["logits"]) < 1e-4


def test_an_alpha_of_zero_is_a_scale_of_one_at_every_rank(tmp_path):
    path = edited(tmp_path, "adapter", {"adapter.lora.alpha": 0.0})
    config, _ = read_gguf_adapter(path, open_checkpoint(model_file("llama")).config)
    assert config["lora_alpha"] == config["r"] == 4
    assert (
        config["alpha_pattern"] == config["rank_pattern"] == {f"model.layers.{i}.self_attn.k_proj": 2 for i in (0, 1)}
    )


def test_stacked_experts_get_a_pair_each(tmp_path):
    random = numpy.random.default_rng(0)
    a, b = random.random((3, 4, 64), numpy.float32), random.random((3, 32, 4), numpy.float32)
    tensors = {f"blk.{layer}.ffn_down.weight.lora_{half}": None for layer in (0, 1) for half in "ab"}
    tensors |= {"blk.1.ffn_up_exps.weight.lora_a": a, "blk.1.ffn_up_exps.weight.lora_b": b}
    base = open_checkpoint(model_file("mixtral")).config
    _, found = read_gguf_adapter(edited(tmp_path, "adapter", tensors=tensors), base)
    for expert in range(3):
        module = f"base_model.model.model.layers.1.mlp.experts.{expert}.up_proj"
        assert numpy.array_equal(found[f"{module}.lora_A.weight"], a[expert])
        assert numpy.array_equal(found[f"{module}.lora_B.weight"], b[expert])


@pytest.mark.parametrize(
    ("base", "metadata", "tensors", "cause"),
    [
        ("qwen2", {}, {}, "general.architecture is 'llama', but the base model's is 'qwen2'"),
        ("mistral", {}, {}, "but the base model needs"),
        ("mixtral", {}, {}, "the base model has no matrix blk.0.ffn_down"),
        ("llama", {"general.type": "model"}, {}, "is not a GGUF adapter"),
        ("llama", {"adapter.alora.invocation_tokens": [1]}, {}, "activated LoRA"),
        ("llama", {}, {"blk.0.attn_q.weight.lora_b": None}, "has no tensor blk.0.attn_q.weight.lora_b"),
        ("llama", {}, {"output_norm.weight": numpy.ones(64, numpy.float32)}, "not half of a LoRA pair"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base, metadata, tensors, cause, tmp_path):
    with pytest.raises(CheckpointError, match=re.escape(cause)):
        read_gguf_adapter(edited(tmp_path, "adapter", metadata, tensors), open_checkpoint(model_file(base)).config)
