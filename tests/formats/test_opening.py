"""Untidy checkpoints open like clean ones, and damaged ones are refused by file or tensor."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.checkpoint.shards import read_header
from quant_methods.checkpoint.tensors import keeping_files_open
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from tests.corpus import corpus_folder
from tests.formats.helpers import INDEX, copy_of, edit_header, edit_json, edit_tensors, load_all, shard

GPTQ, AWQ, EXL3 = "gptq-4bit-g32-asym-descact", "awq-gemm-g32-qwen2-bias", "exl3-qwen2-bias-3bpw-mul1"
MODULE = "model.layers.0.self_attn.k_proj"


@pytest.fixture
def folder(tmp_path):
    return copy_of(GPTQ, tmp_path / "mon modèle [v2]")


def assert_same_as(name, folder):
    found, clean = (find_weights(open_checkpoint(path)) for path in (folder, corpus_folder(name)))
    assert found.keys() == clean.keys()
    assert found[MODULE].layout == clean[MODULE].layout
    assert torch.equal(found[MODULE].load().data, clean[MODULE].load().data)


def configure(folder, written, file="config.json"):
    """Make this the only quantization config."""
    for side in folder.glob("quant*.json"):
        side.unlink()
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config", None))
    if file == "config.json":
        edit_json(folder / file, lambda config: config.update(quantization_config=written))
    else:
        (folder / file).write_text(json.dumps(written))


@pytest.mark.parametrize(
    ("name", "file", "written"),
    [
        (GPTQ, "config.json", {"quant_method": "gptq"}),
        (GPTQ, "config.json", {"QUANT_METHOD": " GPTQ", "Bits": "4", "group_size": 32.0, "sym": "False", "new": [1]}),
        (GPTQ, "config.json", {"quant_method": "QuantizationMethod.GPTQ", "format": None, "dynamic": None, "sym": 0}),
        (GPTQ, "quantize_config.json", {"wbits": 4, "groupsize": 32, "desc_act": True}),
        (GPTQ, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "desc_act": True}),
        (GPTQ, "quantization_config.json", {"method": "gptq", "version": "1.2"}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
        (AWQ, "quantize_config.json", {"w_bit": "4", "q_group_size": "32", "version": "GEMM"}),
        (AWQ, "config.json", {"quant_method": "AWQ", "version": "AWQLinearVersion.GEMM"}),
        (EXL3, "config.json", {"quant_method": "exl3"}),
    ],
)
def test_a_config_may_be_anywhere_in_any_spelling(tmp_path, name, file, written):
    configure(copy_of(name, tmp_path), written, file)
    assert_same_as(name, tmp_path)
    assert written.items() <= open_checkpoint(tmp_path).quantization.items()


def test_a_config_may_be_in_text_config(folder):
    (folder / "quantize_config.json").unlink()
    (folder / "config.json").write_text(f'{{"text_config": {(folder / "config.json").read_text()}}}', "utf-8-sig")
    assert_same_as(GPTQ, folder)


def test_a_side_file_supplies_what_config_json_leaves_out(folder):
    configure(folder, {"quant_method": "gptq", "bits": 4})
    (folder / "quantize_config.json").write_text('{"w_bit": "4", "checkpoint_format": "gptq_v2", "damp_percent": 0.1}')
    assert open_checkpoint(folder).quantization == {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"}


def test_configs_may_differ_in_what_does_not_affect_the_weights(folder):
    configure(folder, {"quant_method": "gptq", "model_file_base_name": "model", "damp_percent": 0.1})
    (folder / "quantize_config.json").write_text('{"model_file_base_name": "gptq_model-4bit", "damp_percent": 0.01}')
    assert_same_as(GPTQ, folder)


def test_a_stale_exl3_side_file_does_no_harm(tmp_path):
    edit_json(copy_of(EXL3, tmp_path) / "quantization_config.json", lambda side: side.update(bits=8, tensor_storage={}))
    assert_same_as(EXL3, tmp_path)


@pytest.mark.parametrize("change", [{"bits": 8}, {"sym": True}, {"format": "gptq_v2", "checkpoint_format": "gptq_v2"}])
def test_two_configs_that_disagree_are_both_named(folder, change):
    edit_json(folder / "quantize_config.json", lambda side: side.update(change))
    with pytest.raises(CheckpointError, match=r"disagree: config\.json says .* but quantize_config\.json says"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"quant_method": "gptq", "format": "gptq", "checkpoint_format": "gptq_v2"}, "contradicts itself"),
        ({"quant_method": "gptq", "wbits": "four"}, "wbits is 'four', but should be a whole number"),
        ({"quant_method": "gptq", "format": "gptq_v3"}, "gptq-v3' is not supported"),
        ({"quant_method": "exl3"}, "is unused"),
        ({"bits": 4}, "no quant_method"),
        ("gptq", "not an object"),
        (None, "is quantized, but .* has a quantization config"),
    ],
)
def test_an_unusable_config_is_refused(folder, written, message):
    configure(folder, written)
    with pytest.raises(CheckpointError, match=message):
        load_all(folder)


@pytest.mark.parametrize(
    "text", ["", "[]", "{", "[" * 100_000, '{"a":' * 100 + "1" + "}" * 100, '{"a": 1, "a": 2}'], ids=len
)
def test_damaged_json_is_refused_by_file(folder, text):
    (folder / "quantize_config.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"quantize_config\.json"):
        open_checkpoint(folder)


def test_links_and_stray_files_in_a_read_only_folder(tmp_path):
    for file in corpus_folder(GPTQ).iterdir():
        (tmp_path / file.name).symlink_to(file)
    for stray in "consolidated.safetensors", "._model.safetensors", "pytorch_model.bin", "model.gguf":
        (tmp_path / stray).write_text("stray")
    tmp_path.chmod(0o555)
    assert_same_as(GPTQ, tmp_path)


def test_weights_under_autogptqs_file_name(folder):
    (folder / "model.safetensors").rename(folder / "GPTQ-4bit.safetensors")
    assert_same_as(GPTQ, folder)
    (folder / "other.safetensors").write_text("")
    with pytest.raises(CheckpointError, match=r"choose among GPTQ-4bit\.safetensors, other"):
        open_checkpoint(folder)
    edit_json(folder / "quantize_config.json", lambda side: side.update(model_file_base_name="GPTQ-4bit"))
    assert_same_as(GPTQ, folder)


@pytest.mark.parametrize("indexed", [True, False])
def test_shards_load_and_a_missing_one_is_named(folder, indexed):
    shard(folder)
    if not indexed:
        (folder / INDEX).unlink()
    assert_same_as(GPTQ, folder)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match="no file model-00002" if indexed else "missing a shard"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("../model.safetensors", "points outside"),
        ("model-00001-of-00002.safetensors", "puts ghost in model-00001"),
        (7, "no weight_map"),
    ],
)
def test_a_bad_index_is_refused(folder, entry, message):
    shutil.copy(folder / "model.safetensors", folder.parent)
    shard(folder)
    edit_json(folder / INDEX, lambda index: index["weight_map"].update(ghost=entry))
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated: it ends before the end of model"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "is a Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "is not a safetensors file"),
        (lambda data: data[:8] + b"\xff" + data[9:], "is not valid JSON"),
    ],
)
def test_a_damaged_file_is_named(folder, damage, message):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"model.safetensors {message}"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_offsets": [0, 1024]}, "overlap"),
        ({"data_offsets": [-1024, 0]}, "malformed"),
        ({"shape": [2**40, 2**40]}, "needs"),
        ({"shape": [256.0]}, "malformed"),
        ({"dtype": "C64"}, "unsupported dtype"),
        ({"dtype": "F32"}, "wrong dtype"),
    ],
)
def test_a_damaged_header_entry_is_named(folder, change, message):
    edit_header(folder / "model.safetensors", lambda header: header[f"{MODULE}.g_idx"].update(change))
    with pytest.raises(CheckpointError, match=f"{MODULE}.g_idx.*{message}"):
        load_all(folder)


def test_pickles_are_refused_with_the_way_to_convert_them(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"pickled weights \(pytorch_model.bin\).*save_file"):
        open_checkpoint(folder)


def test_the_tensors_decide_what_is_quantized(folder):
    def make_dense(tensors):
        for suffix in "qweight", "qzeros", "scales", "g_idx":
            del tensors[f"{MODULE}.{suffix}"]
        tensors[f"{MODULE}.weight"] = torch.ones(128, 256)

    edit_tensors(folder, make_dense)
    configure(folder, {"quant_method": "gptq", "modules_to_not_convert": ["mlp"], "dynamic": {"-:.*q_proj": {}}})
    assert find_weights(open_checkpoint(folder)).keys() == load_all(corpus_folder(GPTQ)).keys() - {MODULE}


def test_an_exl3_module_that_lost_its_codebook_marker_is_refused(tmp_path):
    edit_tensors(copy_of(EXL3, tmp_path), lambda tensors: tensors.pop(f"{MODULE}.mul1"))
    with pytest.raises(CheckpointError, match=f"lacks its tensor {MODULE}.mul1"):
        load_all(tmp_path)


def test_a_relative_path_that_does_not_exist_is_not_taken_for_a_hub_id():
    with pytest.raises(CheckpointError, match=r"^\./absent does not exist"):
        open_checkpoint("./absent")


def test_several_gguf_files_are_listed_to_choose_from(tmp_path):
    for name in "a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "mmproj-f16.gguf":
        (tmp_path / name).touch()
    assert find_checkpoint(tmp_path)[1] == "a-00001-of-00002.gguf"
    (tmp_path / "b.gguf").touch()
    with pytest.raises(CheckpointError, match=r"gguf_file: a-00001-of-00002\.gguf, b\.gguf$"):
        find_checkpoint(tmp_path)
    assert find_checkpoint(tmp_path, "b.gguf")[1] == "b.gguf"


@pytest.mark.parametrize("revision", ["main", "4bit"])
def test_a_hub_id_opens_from_the_cache_at_its_revision(tmp_path, revision):
    repository = tmp_path / "models--someone--model"
    (repository / "refs").mkdir(parents=True)
    for branch, name, commit in ("main", AWQ, "a" * 40), ("4bit", GPTQ, "b" * 40):
        (repository / "refs" / branch).write_text(commit)
        copy_of(name, repository / "snapshots" / commit / "sub")
    options = {"revision": revision, "subfolder": "sub", "cache_dir": tmp_path, "local_files_only": True}
    assert open_checkpoint("someone/model", **options).quantization["quant_method"] == (
        "awq" if revision == "main" else "gptq"
    )


def test_a_file_that_is_kept_open_gives_each_tensor_its_own_bytes(tmp_path):
    values = {name: torch.randn(5, 3) for name in "abcd"}
    save_file({name: values[name] for name in "ab"}, tmp_path / "one")
    save_file({name: values[name] for name in "cd"}, tmp_path / "two")
    tensors = read_header(tmp_path / "one") | read_header(tmp_path / "two")
    with keeping_files_open():
        for name in "bacdab":
            assert tensors[name].read().equal(values[name])
            assert tensors[name].read(slice(-2, None)).equal(values[name][3:])
            assert tensors[name].read(slice(2, 2)).shape == (0, 3)
        os.truncate(tmp_path / "one", tensors["b"].offset + 4)
        with pytest.raises(CheckpointError, match="ends inside b"):
            tensors["b"].read()
