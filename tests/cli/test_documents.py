"""JSON files and templates as people save them: read alike at every door, or refused with the file and the key."""

import contextlib
import io
import json
import math
import shutil
from codecs import BOM_UTF8

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from quant_methods.checkpoint.documents import MAX_JSON_BYTES, read_json, write_json
from quant_methods.checkpoint.handover import checked_adapter_folder
from quant_methods.checkpoint.schemas import with_checked_types
from quant_methods.errors import CheckpointError
from qx import QxConfig, load_tokenizer
from qx.serving.staging import stage
from tests.cli.support import error_line, qx
from tests.hub.files import GPTQ, LORA, packed
from tests.transformers.helpers import logits

CHAT = [{"role": "user", "content": "the sea"}]
PROMPT = "--prompt", "the sea", "--max-new-tokens", 2


@pytest.fixture
def model(tmp_path, monkeypatch):
    """With an adapter beside it, in `lora`."""
    monkeypatch.setattr("qx.serving.staging._staging_root", lambda: tmp_path)
    folder = shutil.copytree(GPTQ, tmp_path / "model", copy_function=shutil.copyfile)
    shutil.copytree(LORA, tmp_path / "lora", copy_function=shutil.copyfile)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}\n:")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    change(tmp_path / "lora" / "adapter_config.json", base_model_name_or_path=str(folder))
    return folder


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def trailing_comma(path):
    path.write_text(path.read_text().rstrip()[:-1] + ",}")


def too_large(path):
    with path.open("ab") as file:
        file.truncate(MAX_JSON_BYTES + 1)


def utf_16(path):
    path.write_text(path.read_text(), "utf-16")


def from_notepad(path):
    path.write_bytes(BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))


def from_powershell(path):
    if path.suffix == ".json":
        utf_16(path)


def loosely_typed(path):
    values = {
        "config.json": {"max_position_embeddings": 4096.0, "tie_word_embeddings": "false", "sliding_window": False},
        "generation_config.json": {"eos_token_id": [2.0, "7"]},
        "tokenizer_config.json": {"model_max_length": "2048"},
        "adapter_config.json": {"r": 8.0, "use_rslora": "False"},
    }
    if path.name in values:
        change(path, **values[path.name])


@pytest.mark.parametrize("save", [from_notepad, from_powershell, loosely_typed])
def test_files_as_people_save_them_are_read_like_clean_ones(model, tmp_path, save):
    lora, out = tmp_path / "lora", tmp_path / "out"
    wanted, ids = logits(packed(lora)), load_tokenizer(model).apply_chat_template(CHAT)
    for path in *model.glob("*.json"), *model.glob("*.jinja"), lora / "adapter_config.json":
        save(path)
    assert json.loads((checked_adapter_folder(lora) / "adapter_config.json").read_text())["use_rslora"] is False
    for door in AutoModelForCausalLM, LlamaForCausalLM, peft.AutoPeftModelForCausalLM:
        assert torch.equal(logits(packed(lora, door)), wanted)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(packed(model), lora)), wanted)
    assert qx("inspect", model) == qx("generate", model, "--adapter", lora, *PROMPT) == 0
    assert qx("dequantize", model, out, "--adapter", lora) == 0
    assert load_tokenizer(model).apply_chat_template(CHAT) == ids
    options = {"quantization_config": QxConfig()}
    assert (
        transformers.pipeline("text-generation", str(model), model_kwargs=options).tokenizer.apply_chat_template(CHAT)
        == ids
    )
    for folder in out, stage(str(model)).tokenizer:
        assert transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT) == ids
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [2, 7]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        *((file, trailing_comma, "not valid JSON") for file in ("config.json", "generation_config.json")),
        *((file, trailing_comma, "not valid JSON") for file in ("tokenizer.json", "tokenizer_config.json")),
        *((file, too_large, "limit") for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")),
        ("chat_template.jinja", utf_16, "UTF-8"),
        ("config.json", {"max_position_embeddings": 4096.5}, "max_position_embeddings"),
        ("config.json", {"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("tokenizer_config.json", {"add_bos_token": "no"}, "add_bos_token"),
        ("../lora/adapter_config.json", trailing_comma, "not valid JSON"),
        ("../lora/adapter_config.json", too_large, "limit"),
        ("../lora/adapter_config.json", {"use_rslora": "no"}, "use_rslora"),
    ],
)
def test_a_broken_file_is_named_at_every_door(model, tmp_path, capsys, file, damage, cause):
    path, lora = model / file, tmp_path / "lora"
    damage(path) if callable(damage) else change(path, **damage)
    commands = [
        ["generate", model, *PROMPT, "--adapter", lora],
        ["dequantize", model, tmp_path / "out", "--adapter", lora],
    ]
    commands.append(["quantize", model, tmp_path / "out", "--format", "gptq", "--method", "rtn", "--adapter", lora])
    if "lora" not in file:
        commands += [["inspect", model], ["convert", model, tmp_path / "out", "--format", "compressed-tensors"]]
    for command in commands:
        assert qx(*command) == 1, command[0]
        line = error_line(capsys)
        assert path.name in line, command[0]
        assert cause in line, command[0]
    with pytest.raises(CheckpointError, match=f"{path.name}.*{cause}"):
        load_tokenizer(model) if file.startswith(("tokenizer", "chat")) else packed(lora)


@pytest.mark.parametrize("door", [AutoModelForCausalLM, LlamaForCausalLM])
def test_a_value_that_only_transformers_can_judge_is_blamed_on_the_config(model, door):
    change(model / "config.json", initializer_range="small")
    with pytest.raises(CheckpointError, match=r"config\.json.*initializer_range"):
        packed(model, door)


@pytest.mark.models
def test_the_default_config_of_every_model_type_passes(tmp_path):
    types = transformers.CONFIG_MAPPING.keys()
    for name in types:
        fields = transformers.CONFIG_MAPPING[name].__dataclass_fields__.values()
        defaults = {field.name: field.default for field in fields}
        plain = {key: value for key, value in defaults.items() if isinstance(value, int | float | str | tuple)}
        with_checked_types(tmp_path / name / "config.json", json.loads(json.dumps(plain)))
    assert len(types) > 300


def test_infinity_is_read_and_written_as_transformers_does(tmp_path):
    transformers.Mamba2Config().save_pretrained(tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    config = read_json(tmp_path / "config.json")
    assert config["time_step_limit"] == [0, math.inf]
    write_json(tmp_path / "config.json", config)
    assert json.loads((tmp_path / "config.json").read_text()) == written


def test_a_usage_error_prints_no_terminal_escape(capsys):
    with pytest.raises(SystemExit):
        qx("inspect", GPTQ, "model\x1b]0;title\x07")
    assert r"model\x1b]0;title\x07" in capsys.readouterr().err


def test_a_name_outside_the_output_encoding_is_spelled_out(tmp_path):
    (tmp_path / "\u6a21").symlink_to(GPTQ)
    with contextlib.redirect_stdout(io.TextIOWrapper(printed := io.BytesIO(), "cp1252")):
        assert qx("inspect", tmp_path / "\u6a21") == 0
        assert rb"\u6a21" in printed.getvalue()
