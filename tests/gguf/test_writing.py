import json
import subprocess
from dataclasses import replace

import gguf
import pytest
import torch

from benchmarks import llama_cpp
from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.checkpoint.gguf import read_header, write_gguf
from quant_methods.errors import CheckpointError
from qx import load_tokenizer
from tests.corpus import corpus_folder
from tests.gguf.files import MODELS, edited, model_file
from tests.gguf.test_architectures import load
from tests.gguf.test_tokenizer import TEMPLATE, assert_same_tokens


def round_trip(source, folder):
    """Through transformers and safetensors, as a user would go."""
    load(source, torch.bfloat16).save_pretrained(folder / "saved")
    load_tokenizer(source).save_pretrained(folder / "saved")
    write_gguf(open_checkpoint(folder / "saved"), folder / "again.gguf", find_checkpoint(folder / "saved")[0])
    return folder / "again.gguf"


def assert_same_tensors(actual, wanted, compared=lambda info: True):
    actual, wanted = read_header(actual).tensors, read_header(wanted).tensors
    assert len([name for name in actual if "rope" not in name]) == len([name for name in wanted if "rope" not in name])
    for name, info in wanted.items():
        if "rope" not in name and compared(info):
            assert actual[name].type == info.type
            assert torch.equal(actual[name].stored().read(), info.stored().read()), name


@pytest.mark.parametrize("name", MODELS)
def test_writing_undoes_opening(name, tmp_path):
    checkpoint = open_checkpoint(model_file(name))
    write_gguf(checkpoint, tmp_path / "again.gguf")
    assert_same_tensors(tmp_path / "again.gguf", model_file(name))
    assert [path.name for path in tmp_path.iterdir()] == ["again.gguf"]


@pytest.mark.parametrize("name", ["llama", "mixtral", "gemma3", "phi3-longrope", "gpt2"])
def test_a_saved_model_gives_back_its_blocks_and_tokenizer(name, tmp_path):
    source = edited(tmp_path, name, {"tokenizer.chat_template": TEMPLATE})
    again = round_trip(source, tmp_path)
    assert_same_tensors(again, source, lambda info: info.is_packed)
    assert_same_tokens(load_tokenizer(again), load_tokenizer(source))
    assert gguf.GGUFReader(again).fields["tokenizer.chat_template"].contents() == TEMPLATE
    assert open_checkpoint(again).generation_config == open_checkpoint(source).generation_config


def test_what_gguf_cannot_hold_is_refused_and_the_old_file_kept(tmp_path):
    out = tmp_path / "model.gguf"
    out.write_text("earlier")
    llama, mixtral = open_checkpoint(model_file("llama")), open_checkpoint(model_file("mixtral"))
    norm = llama.tensors["model.norm.weight"]

    def without(checkpoint, key):
        return replace(checkpoint, tensors={name: t for name, t in checkpoint.tensors.items() if name != key})

    for checkpoint, cause in (
        (replace(llama, config=llama.config | {"hidden_act": "relu"}), "cannot hold hidden_act = 'relu'"),
        (replace(llama, config=llama.config | {"intermediate_size": 64}), "does not fit config.json"),
        (replace(llama, tensors=llama.tensors | {"score.weight": norm}), "has no place in a GGUF file"),
        (without(llama, "model.norm.weight"), "has no tensor output_norm.weight"),
        (without(mixtral, "model.layers.0.mlp.experts.1.up_proj.q8_0"), "all of a layer's experts"),
        (open_checkpoint(corpus_folder("gptq-4bit-qwen3moe")), "this one is gptq"),
    ):
        with pytest.raises(CheckpointError, match=cause):
            write_gguf(checkpoint, out)
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json"):
        write_gguf(llama, out, find_checkpoint(model_file("llama"))[0])
    assert (list(tmp_path.iterdir()), out.read_text()) == ([out], "earlier")


def tokens_run_by_llama_cpp(path):
    command = [llama_cpp.tool("llama-bench"), "-m", path, "-p", "4", "-n", "0", "-r", "1", "-t", "1", "-o", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["n_prompt"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if not name.endswith("dense")])
def test_llama_cpp_runs_what_was_written(name, tmp_path):
    assert tokens_run_by_llama_cpp(round_trip(model_file(name), tmp_path)) == 4


@pytest.mark.slow
def test_smollm2_survives_the_round_trip(tmp_path):
    source = llama_cpp.smollm2_gguf("Q4_K_M")
    again = round_trip(source, tmp_path)
    assert_same_tensors(again, source, lambda info: info.is_packed)
    for key in ("tokens", "merges", "token_type", "pre"):
        assert (
            read_header(again).metadata[f"tokenizer.ggml.{key}"]
            == read_header(source).metadata[f"tokenizer.ggml.{key}"]
        )
    assert tokens_run_by_llama_cpp(again) == 4
