"""Tags, side files, and the names by which adapters and trainers find a GGUF model again."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM, pipeline
from transformers.models.auto import auto_factory

from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.checkpoint.gguf import header
from quant_methods.errors import CheckpointError
from qx import QxConfig, load_tokenizer
from qx.serving.staging import read_source, stage
from tests.cli.support import qx
from tests.gguf.files import model_file
from tests.hub.files import GPTQ, LORA, files_in, packed, split_gguf, with_values
from tests.transformers.helpers import logits

LLAMA = model_file("llama")
NAMES = [
    *("m-Q4_K_M.gguf", "m.Q4_K_S.gguf", "m-BF16.gguf", "m-F16.gguf", "mmproj-m-F16.gguf", "mtp-m-Q4_K_M.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "m-IQ4_XS.gguf", "m-UD-IQ4_XS.gguf"),
]


def touched(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture
def tagged(hub):
    hub.push({"m-Q8_0.gguf": LLAMA.read_bytes(), "m-Q4_0.gguf": model_file("mistral").read_bytes()})
    yield "someone/model:q8_0"
    assert not hub.sent("Q4_0.gguf")


@pytest.mark.parametrize(
    ("tag", "index"), [("q4_k_m", 0), ("Q4_K_S", 1), ("BF16", 2), ("F16", 3), ("Q8_0", 6), ("UD-IQ4_XS", 9)]
)
def test_a_tag_is_a_whole_word_of_a_models_path(tmp_path, tag, index):
    assert find_checkpoint(f"{touched(tmp_path, NAMES)}:{tag}")[1] == NAMES[index]


@pytest.mark.parametrize(("tag", "cause"), [("Q4_K", "no GGUF file tagged Q4_K.*m-Q4_K_M"), ("IQ4_XS", "several")])
def test_a_tag_that_picks_no_one_file_is_refused(tmp_path, tag, cause):
    with pytest.raises(CheckpointError, match=cause):
        find_checkpoint(f"{touched(tmp_path, NAMES)}:{tag}")


@pytest.mark.parametrize("model", ["m-Q4_0.gguf", "m-imatrix-Q4_0.gguf"])
def test_side_files_are_passed_over(tmp_path, model):
    sides = ["m.imatrix.gguf", "imatrix_m.gguf", "m-mmproj.gguf", "eagle3-m.gguf", "dflash-m.gguf", "dspark-m.gguf"]
    assert find_checkpoint(touched(tmp_path, [model, *sides]))[1] == model


def test_a_path_with_a_colon_is_no_tag(tmp_path):
    assert find_checkpoint(touched(tmp_path, ["a/m-b.gguf", "a:b/own.gguf"]) / "a:b")[1] == "own.gguf"


@pytest.mark.slow
def test_a_tag_works_at_every_door(tagged, tmp_path, capsys):
    wanted = logits(packed(LLAMA))
    for door in AutoModelForCausalLM, LlamaForCausalLM:
        assert torch.equal(logits(packed(tagged, door)), wanted)
    options = {"quantization_config": QxConfig()}
    assert torch.equal(logits(pipeline("text-generation", tagged, dtype="float32", model_kwargs=options).model), wanted)
    assert read_source(stage(tagged).folder)[0].config == open_checkpoint(LLAMA).config
    assert qx("inspect", tagged) == qx("generate", tagged, "--prompt", "a", "--max-new-tokens", 1) == 0
    assert qx("dequantize", tagged, tmp_path / "dense", "--dtype", "float32") == 0
    torch.testing.assert_close(logits(packed(tmp_path / "dense")), wanted, atol=1e-4, rtol=1e-4)
    assert load_tokenizer(tmp_path / "dense").get_vocab() == load_tokenizer(tagged).get_vocab()


@pytest.mark.slow
def test_a_tag_works_for_quantizing_and_scoring(tagged, tmp_path):
    (tmp_path / "a.txt").write_text("The river rose in the night. " * 4)
    assert qx("quantize", tagged, tmp_path / "out", "--format", "gptq", "--method", "rtn", "--group-size", 32) == 0
    assert qx("eval", tagged, tmp_path / "out", "--reference", tagged, "--text", tmp_path / "a.txt") == 0


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", "hub"])
def test_a_model_is_found_again_by_its_name(hub, tmp_path, place):
    """As PEFT does for an adapter's base, and TRL for the tokenizer and the reference model."""
    files = split_gguf(tmp_path, "big/Q8_0/")
    name = hub.push(files | {"other.gguf": b"", "big/other.gguf": b""}, "someone/model.gguf")
    base = packed(LLAMA) if place == "local" else packed(name, subfolder="big", gguf_file=max(files)[4:])
    assert AutoTokenizer.from_pretrained(base.name_or_path).get_vocab() == load_tokenizer(LLAMA).get_vocab()
    assert AutoConfig.from_pretrained(base.name_or_path).rope_parameters == base.config.rope_parameters
    assert torch.equal(logits(LlamaForCausalLM.from_pretrained(base.name_or_path, dtype="float32")), logits(base))

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    model.save_pretrained(tmp_path / "lora")
    hub.push({}, "someone/lora")
    published = hub.push(files_in(tmp_path / "lora"), "someone/lora", branch="v2")
    for door in AutoModelForCausalLM, LlamaForCausalLM, peft.AutoPeftModelForCausalLM:
        assert torch.equal(logits(packed(tmp_path / "lora", door)), logits(model))
        assert torch.equal(logits(packed(published, door, revision="v2")), logits(model))


def test_an_adapter_names_the_revision_of_its_base(hub):
    hub.push({})
    base = hub.push(files_in(GPTQ), branch="4bit")
    files = with_values(files_in(LORA), "adapter_config.json", base_model_name_or_path=base, revision="4bit")
    wanted = peft.PeftModel.from_pretrained(packed(GPTQ), LORA)
    assert torch.equal(logits(packed(hub.push(files, "someone/lora"))), logits(wanted))


@pytest.mark.slow
def test_an_adapter_on_the_hub_brings_its_chat_template(hub, tmp_path):
    name = hub.push(files_in(LORA) | {"chat_template.jinja": b"{{ 'its own' }}"}, "someone/lora")
    assert qx("dequantize", GPTQ, tmp_path / "out", "--adapter", name) == 0
    assert load_tokenizer(tmp_path / "out").chat_template == "{{ 'its own' }}"


def test_a_tag_picks_a_llama_cpp_lora(hub):
    file = model_file("adapter")
    name = hub.push({"lora-F32.gguf": file.read_bytes(), "lora-Q8_0.gguf": b""}, "someone/lora")
    found, wanted = (peft.PeftModel.from_pretrained(packed(LLAMA), path) for path in (f"{name}:F32", str(file)))
    assert torch.equal(logits(found), logits(wanted))


def test_a_generation_config_beside_a_gguf_is_applied(hub, tmp_path):
    shutil.copy(LLAMA, tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 7, "eos_token_id": None}))
    for model in tmp_path / LLAMA.name, hub.push(files_in(tmp_path)):
        found = packed(model).generation_config
        assert (found.top_k, found.eos_token_id) == (7, packed(LLAMA).generation_config.eos_token_id)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "mixtral", "phi3-longrope"])
def test_a_config_that_transformers_read_from_the_gguf_gives_the_same_model(name):
    file = model_file(name)
    config = AutoConfig.from_pretrained(file.parent, gguf_file=file.name)
    assert torch.equal(logits(packed(file, config=config)), logits(packed(file)))


def test_the_callers_changes_to_such_a_config_are_kept():
    config = AutoConfig.from_pretrained(LLAMA.parent, gguf_file=LLAMA.name, rms_norm_eps=0.5, num_labels=3)
    config.rope_parameters["rope_theta"] = 50.0
    found = packed(LLAMA, LlamaForCausalLM, config=config).config
    assert (found.rms_norm_eps, found.num_labels) == (0.5, 3)
    assert found.rope_parameters == packed(LLAMA).config.rope_parameters | {"rope_theta": 50.0}


def test_a_config_from_qx_is_taken_as_it_is():
    config = packed(LLAMA).config
    config.rope_parameters = {"rope_type": "default", "rope_theta": config.rope_parameters["rope_theta"]}
    assert packed(LLAMA, config=config).config.rope_parameters["rope_type"] == "default"


def test_an_auto_class_that_inherits_its_loader_takes_a_gguf():
    class Inheriting(auto_factory._BaseAutoModelClass):
        _model_mapping = AutoModelForCausalLM._model_mapping

    assert torch.equal(logits(packed(LLAMA, Inheriting)), logits(packed(LLAMA)))


def test_a_header_is_parsed_once(monkeypatch):
    parsed, parse = [], header._Parser.header
    monkeypatch.setattr(header._Parser, "header", lambda parser: parsed.append(parser.path) or parse(parser))
    packed(LLAMA)
    assert parsed == [LLAMA]
    assert qx("generate", LLAMA, "--prompt", "a", "--max-new-tokens", 1) == 0
    assert parsed == [LLAMA, LLAMA]
