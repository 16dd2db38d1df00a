"""Each kind of damage, through each way in. tests/formats and tests/gguf hold the finer cases."""

import json
import re
import shutil
import struct

import pytest
import torch

from quant_methods.checkpoint.gguf import read_header
from quant_methods.errors import CheckpointError
from tests.cli.support import error_line, model_path, qx
from tests.corpus import corpus_folder
from tests.formats.helpers import INDEX, copy_of, edit_header, edit_json, edit_tensors, shard
from tests.gguf import files
from tests.transformers.helpers import GPTQ, MOE, load

UP = "model.layers.1.mlp.up_proj"
WEIGHTS = "model.safetensors"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def tensors(change):
    return lambda folder: edit_tensors(folder, change)


def replaced(key, change):
    return tensors(lambda found: found.update({key: change(found[key])}))


def config(file="config.json", **values):
    return lambda folder: edit_json(folder / file, lambda document: document.update(values))


def sharded(damage):
    return lambda folder: (shard(folder), damage(folder))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def dangle(path):
    path.unlink()
    path.symlink_to("../blobs/gone")


def overlap(header):
    header[f"{UP}.g_idx"]["data_offsets"] = header["model.layers.1.mlp.gate_proj.g_idx"]["data_offsets"]


def point_outside(index):
    index["weight_map"]["lm_head.weight"] = "../model.safetensors"


def gguf(damage=lambda path: None, **edits):
    """Leaves only a GGUF model in the folder."""

    def make(folder):
        for path in folder.iterdir():
            path.unlink()
        damage(files.edited(folder, "llama", **edits))

    return make


def overwrite(offset, data):
    def damage(path):
        with path.open("r+b") as file:
            file.seek(offset(path) if callable(offset) else offset)
            file.write(data)

    return damage


def second_gguf(path):
    shutil.copy(model_path(corpus_folder("gguf-lora")), path.parent)


def first_block(path):
    return read_header(path).tensors["blk.0.ffn_up.weight"].offset


def absurd_experts(folder):
    config(num_experts=10**9, num_local_experts=10**9)(copy_of(MOE, folder))


ENDLESS = {r"(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)\1\2\3\4\5\6\7\8\9[^\w.]": {}}
DAMAGE = {
    "truncation": (lambda folder: truncate(folder / WEIGHTS), r"model\.safetensors is truncated"),
    "LFS pointer": (lambda folder: (folder / WEIGHTS).write_text(LFS_POINTER), r"model\.safetensors is a Git LFS"),
    "dangling weights": (lambda folder: dangle(folder / WEIGHTS), r"model\.safetensors is a link to \.\./blobs/gone"),
    "dangling side file": (lambda folder: dangle(folder / "quantize_config.json"), r"quantize_config\.json is a link"),
    "missing shard": (sharded(lambda folder: max(folder.glob("model-*")).unlink()), "no file model-00002-of-00002"),
    "index outside": (sharded(lambda folder: edit_json(folder / INDEX, point_outside)), "points outside"),
    "overlap": (lambda folder: edit_header(folder / WEIGHTS, overlap), rf"{UP}\.g_idx.* overlap"),
    "missing tensor": (tensors(lambda found: found.pop(f"{UP}.qzeros")), rf"lacks its tensor {UP}\.qzeros"),
    "missing norm": (tensors(lambda found: found.pop("model.norm.weight")), r"model\.norm"),
    "wrong shape": (replaced(f"{UP}.scales", lambda t: t[:, 1:]), rf"{UP}\.scales .* wrong shape"),
    "wrong dtype": (replaced(f"{UP}.qweight", torch.Tensor.float), rf"{UP}\.qweight .* wrong dtype"),
    "integer norm": (replaced("model.norm.weight", torch.Tensor.short), r"model\.norm\.weight .* wrong dtype"),
    "g_idx": (replaced(f"{UP}.g_idx", lambda t: t + 1), rf"{UP}\.g_idx is out of range"),
    "scales": (replaced(f"{UP}.scales", lambda t: t / 0), rf"{UP}\.scales holds values that are not finite"),
    "control codes": (tensors(lambda found: found.update({"\x1b[2J.qweight": torch.ones(1)})), r"\\x1b\[2J"),
    "two configs": (config("quantize_config.json", bits=8), r"config\.json says .* quantize_config\.json says"),
    "endless pattern": (config("quantize_config.json", dynamic=ENDLESS), "in dynamic takes too long"),
    "absurd layers": (config(num_hidden_layers=10**12), r"config\.json: num_hidden_layers is 1000000000000; the limit"),
    "absurd experts": (absurd_experts, r"config\.json: num_\w*experts is 1000000000; the limit"),
    "GGUF split": (gguf(lambda path: path.unlink(), split_max_tensors=12), r"llama-00001-of-\d+\.gguf"),
    "GGUF count": (gguf(overwrite(8, struct.pack("<Q", 2**60))), r"llama\.gguf: .* tensors; the limit"),
    "GGUF scales": (gguf(overwrite(first_block, b"\xff" * 256)), r"blk\.0\.ffn_up\.weight holds values that are not"),
    "GGUF tensor": (gguf(tensors={"blk.0.attn_k.weight": None}), r"llama\.gguf has no tensor blk\.0\.attn_k"),
    "GGUF projector": (gguf(metadata={"general.architecture": "clip"}), r"llama\.gguf is a multimodal projector"),
    "several GGUFs": (gguf(second_gguf), r"llama\.gguf, tiny-llama-Q8_0\.gguf"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_by_from_pretrained_and_in_one_line_by_each_command(kind, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("quant_methods.formats.overrides.MAX_SECONDS_A_MATCH", 0.01)
    (damage, message), folder, out = DAMAGE[kind], copy_of(GPTQ, tmp_path / "model"), tmp_path / "out"
    damage(folder)
    (folder / "about.json").unlink(missing_ok=True)
    with pytest.raises(CheckpointError, match=message):
        load(folder)
    commands = [
        ["inspect", folder, "--verify"],
        ["generate", folder, "--prompt", "the sea"],
        ["dequantize", folder, out],
        ["quantize", folder, out, "--format", "gptq", "--method", "rtn"],
        *([] if "GGUF" in kind else [["convert", folder, out, "--format", "gptq-v2"]]),
    ]
    for command in commands:
        capsys.readouterr()
        assert qx(*command) == 1, command[0]
        assert re.search(message, error_line(capsys)), command[0]
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("model_type", ["llama", "custom"])
def test_code_in_a_checkpoint_is_never_run(model_type, tmp_path):
    folder, mark = copy_of(GPTQ, tmp_path / "model"), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({json.dumps(str(mark))}, 'w').close()")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config(auto_map=classes, model_type=model_type)(folder)
    config("tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})(folder)
    assert qx("inspect", folder) == qx("dequantize", folder, tmp_path / "dense") == 0
    needs_its_code = model_type == "custom"
    assert qx("generate", folder, "--prompt", "the sea", "--max-new-tokens", 1) == needs_its_code
    assert qx("quantize", folder, tmp_path / "awq", "--format", "awq", "--method", "rtn") == needs_its_code
    assert not mark.exists()
