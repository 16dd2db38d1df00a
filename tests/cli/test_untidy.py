"""One checkpoint that is untidy in every way at once, through each way in. tests/formats holds them one by one."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from quant_methods.errors import CheckpointError
from qx import QxConfig, load_tokenizer
from tests.cli.support import error_line, qx, stock_logits
from tests.corpus import corpus_folder, expected, relative_error
from tests.formats.helpers import copy_of, edit_json, edit_tensors
from tests.transformers.helpers import GPTQ, load, logits

OLD_CONFIG = {"WBits": "4", "GroupSize": " 32 ", "Act_Order": "True", "SYM": "false", "damp": 0.01, "new": {"a": None}}
STRAY_FILES = ("._model.safetensors", "pytorch_model.bin", "old.gguf", "quantize_config.json.bak", ".DS_Store")


@pytest.fixture(scope="module")
def untidy(tmp_path_factory):
    root = tmp_path_factory.mktemp("untidy")
    blobs, folder = copy_of(GPTQ, root / "blobs"), root / "mon modèle [v2]"
    edit_json(blobs / "config.json", lambda config: config.pop("quantization_config"))
    (blobs / "quantize_config.json").write_text(json.dumps(OLD_CONFIG, indent=1), "utf-8-sig", newline="\r\n")

    def add_zero_biases(tensors):
        for key in [key for key in tensors if key.endswith(".scales")]:
            tensors[key.replace(".scales", ".bias")] = torch.zeros_like(tensors[key][0])

    edit_tensors(blobs, add_zero_biases)
    folder.mkdir()
    for file in blobs.iterdir():
        (folder / file.name).symlink_to(f"../blobs/{file.name}")
    for name in STRAY_FILES:
        (folder / name).write_text("stray")
    (folder / "notes.txt").symlink_to("gone")
    before = sorted(root.rglob("*"))
    folder.chmod(0o555)
    yield folder
    folder.chmod(0o755)
    assert sorted(root.rglob("*")) == before  # root may write to a read-only folder


def error(run):
    values = expected(corpus_folder(GPTQ))
    return relative_error(run(values["input_ids"]), values["logits"])


def test_it_loads(untidy):
    assert error(lambda ids: logits(load(untidy), ids)) < 1e-4


def test_it_dequantizes(untidy, tmp_path):
    assert qx("dequantize", untidy, tmp_path / "dé nse", "--dtype", "float32") == 0
    assert error(lambda ids: stock_logits(tmp_path / "dé nse", ids)) < 1e-4


def test_it_converts(untidy, tmp_path):
    assert qx("convert", untidy, tmp_path / "out", "--format", "compressed-tensors") == 0
    assert error(lambda ids: logits(load(tmp_path / "out"), ids)) < 1e-4


def test_it_generates_and_is_inspected_like_the_clean_one(untidy, capsys):
    results = []
    for folder in untidy, corpus_folder(GPTQ):
        assert qx("generate", folder, "--prompt", "the sea", "--max-new-tokens", 4, "--dtype", "float32") == 0
        answer = capsys.readouterr().out
        assert qx("inspect", folder, "--json", "--verify") == 0
        report = json.loads(capsys.readouterr().out)
        results.append((answer, report["format"], report["quantized_bits_per_weight"]))
    assert results[0] == results[1]


def test_a_hub_repository_with_several_ggufs_gives_the_list(tmp_path, monkeypatch, capsys):
    """From the cache, as without a network."""
    repository, commit = tmp_path / "models--someone--model", "a" * 40
    (repository / "snapshots" / commit / "big").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    for name in "Q4.gguf", "big/Q8-00001-of-00002.gguf", "big/Q8-00002-of-00002.gguf", "mmproj-F16.gguf":
        (repository / "snapshots" / commit / name).touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    choices = "Q4.gguf, big/Q8-00001-of-00002.gguf"
    for door in load_tokenizer, lambda name: AutoModelForCausalLM.from_pretrained(name, quantization_config=QxConfig()):
        with pytest.raises(CheckpointError, match=f"{choices}$"):
            door("someone/model")
    assert qx("inspect", "someone/model") == 1
    assert error_line(capsys).endswith(choices)
