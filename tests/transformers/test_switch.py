"""`qx.enable()`. tests/cli/test_tools.py runs the real tools with it."""

import json
import shutil
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, LlamaForCausalLM, pipeline
from transformers.quantizers import AutoQuantizationConfig

from quant_methods.errors import CheckpointError
from qx import QxConfig, load_tokenizer, switch
from tests.cli.support import model_path
from tests.corpus import corpus_folder
from tests.transformers.helpers import GGUF, GPTQ, edited, load, logits, packed_names

DENSE = corpus_folder("dense-llama")
FILE = model_path(corpus_folder(GGUF))


@pytest.fixture(autouse=True)
def _enabled(monkeypatch):
    monkeypatch.setattr(switch, "_enabled", False)  # so that it is put back
    monkeypatch.setattr("sys.meta_path", list(sys.meta_path))
    switch.enable()


def plainly(path, door=AutoModelForCausalLM, **options):
    return door.from_pretrained(path, dtype=torch.float32, **options)


@pytest.mark.parametrize("name", [GPTQ, "awq-gemm-g32-qwen2-bias", "exl3-qwen2-bias-3bpw-mul1"])
def test_a_quantized_folder_loads_packed_whatever_config_a_tool_builds_for_it(name):
    folder, wanted = corpus_folder(name), logits(load(name))
    assert torch.equal(logits(plainly(folder)), wanted)
    own = AutoConfig.from_pretrained(folder).quantization_config
    assert own["quant_method"] == name.partition("-")[0]
    assert torch.equal(logits(plainly(folder, quantization_config=AutoQuantizationConfig.from_dict(own))), wanted)
    assert AutoTokenizer.from_pretrained(folder).get_vocab() == load_tokenizer(folder).get_vocab()


def test_a_gguf_loads_by_its_folder_with_its_tokenizer(tmp_path):
    shutil.copy(FILE, tmp_path)
    wanted = load(GGUF)
    for model in plainly(tmp_path), plainly(tmp_path, LlamaForCausalLM), plainly(FILE.parent, gguf_file=FILE.name):
        assert torch.equal(logits(model), logits(wanted))
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == wanted.generation_config.eos_token_id
    generator = pipeline("text-generation", str(tmp_path))
    assert packed_names(generator.model) == packed_names(wanted)
    assert generator.tokenizer.get_vocab() == load_tokenizer(FILE).get_vocab()


@pytest.mark.parametrize("door", [AutoModelForCausalLM, LlamaForCausalLM])
def test_an_adapter_follows_its_base(door, tmp_path):
    shutil.copytree(corpus_folder("lora-r8-all-linear"), tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    config = tmp_path / "adapter_config.json"
    for base, is_packed in (corpus_folder(GPTQ), True), (DENSE, False):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(base)}))
        model = plainly(tmp_path, door)
        assert bool(packed_names(model)) == is_packed
        torch.testing.assert_close(logits(model), logits(load(tmp_path)), atol=1e-4, rtol=1e-4)


def test_a_dense_model_is_left_to_transformers_even_beside_a_gguf(tmp_path):
    edited(DENSE, tmp_path)
    shutil.copy(FILE, tmp_path)
    assert not hasattr(plainly(tmp_path), "hf_quantizer")
    torch.save(plainly(DENSE).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert not hasattr(plainly(tmp_path), "hf_quantizer")


def test_a_method_that_qx_does_not_read_is_left_to_transformers(tmp_path):
    edited(DENSE, tmp_path, quantization_config={"quant_method": "unheard-of"})
    assert not hasattr(plainly(tmp_path), "hf_quantizer")
    with pytest.raises(ValueError, match="Unknown quantization type"):
        AutoQuantizationConfig.from_dict({"quant_method": "unheard-of"})


def test_a_qx_config_keeps_its_settings():
    assert plainly(corpus_folder(GPTQ), quantization_config=QxConfig(exact=True)).hf_quantizer.quantization_config.exact


def test_an_ambiguous_checkpoint_is_refused_and_not_left_to_another_library(tmp_path):
    edited(GPTQ, tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"quant_method": "gptq", "bits": 8}')
    with pytest.raises(CheckpointError, match="two configs that disagree"):
        plainly(tmp_path)
