"""`save_pretrained` into a folder that holds a checkpoint already."""

import copy
import errno
import json
import os
from itertools import count

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

from quant_methods.errors import CheckpointError
from tests.corpus import corpus_folder, relative_error
from tests.interruptions import Killed, contents, full_disk, stopped_at
from tests.transformers.helpers import GPTQ, assert_same_bits, edited, load, logits, saved_tensors

AWQ, LORA = "awq-gemm-g32-qwen2-bias", corpus_folder("lora-r8-all-linear")


@pytest.fixture
def folder(tmp_path):
    """A checkpoint whose float16 tensors a bfloat16 model rounds, with the side file that AutoGPTQ writes."""
    folder = edited(GPTQ, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    (folder / "notes.txt").write_text("mine")
    embedding = saved_tensors(folder)["model.embed_tokens.weight"]
    assert not embedding.bfloat16().to(embedding.dtype).equal(embedding)
    return folder


@torch.no_grad()
def changed(model):
    model.model.norm.weight.mul_(2)
    return model


def test_shards_and_a_single_file_replace_each_other_and_keep_every_bit(folder):
    model, before = load(folder, torch.bfloat16), contents(folder)
    wanted = {key: tensor.clone() for key, tensor in saved_tensors(folder).items()}
    for size in "300kB", "500kB", "1GB", "1GB":
        model.save_pretrained(folder, max_shard_size=size)
        assert (folder / "model.safetensors").exists() == (size == "1GB")
        assert_same_bits(saved_tensors(folder), wanted)
    after = contents(folder)
    assert after.keys() - {"generation_config.json"} == before.keys() - {"generation_config.json"}
    assert all(after[name] == before[name] for name in ("notes.txt", "tokenizer.json", "quantize_config.json"))


@pytest.mark.parametrize("saved", [lambda folder: changed(load(folder)), lambda folder: load(AWQ)])
def test_other_models_from_the_folder_keep_their_bits(folder, saved, tmp_path):
    wanted = {key: tensor.clone() for key, tensor in saved_tensors(folder).items()}
    other = load(folder, torch.bfloat16)
    twin = copy.deepcopy(other)
    saved(folder).save_pretrained(folder, max_shard_size="400kB")
    for index, model in enumerate((other, twin)):
        model.save_pretrained(tmp_path / str(index))
        assert_same_bits(saved_tensors(tmp_path / str(index)), wanted)


def test_another_format_leaves_no_stale_config(folder):
    model = load(AWQ)
    model.save_pretrained(save_directory=str(folder))
    assert torch.equal(logits(load(folder)), logits(model))


def test_a_dequantized_model_leaves_no_stale_config(folder):
    model = load(folder).dequantize()
    model.save_pretrained(folder)
    assert not (folder / "quantize_config.json").exists()
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(model)) < 1e-5


def test_a_merged_adapter_is_not_applied_again(tmp_path):
    model = PeftModel.from_pretrained(load(GPTQ), LORA)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    adapter = (tmp_path / "adapter_model.safetensors").read_bytes()
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert relative_error(logits(load(tmp_path)), logits(merged)) < 1e-5
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == adapter


def test_an_adapter_or_a_variant_is_saved_beside_the_weights(folder):
    model, weights = load(folder), (folder / "model.safetensors").read_bytes()
    model.save_pretrained(folder, variant="fp32")
    model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(folder)
    assert (folder / "model.safetensors").read_bytes() == weights
    assert (folder / "model.fp32.safetensors").exists()
    assert torch.equal(logits(load(folder)), logits(model))


@pytest.mark.parametrize("size", [100, 100_000])
def test_a_full_disk_is_named_and_changes_nothing(folder, size):
    model = load(folder)
    model.save_pretrained(folder, max_shard_size="300kB")
    before = contents(folder)
    with pytest.raises(OSError, match=f"{os.strerror(errno.EFBIG)} while saving to"), full_disk(size):
        changed(model).save_pretrained(folder)
    assert contents(folder) == before


@pytest.mark.slow
@pytest.mark.parametrize("how", [KeyboardInterrupt, Killed])
def test_a_stop_at_any_step_leaves_one_checkpoint_or_says_where_it_is(tmp_path, how):
    old, new = load(GPTQ), changed(load(GPTQ))
    for step in count():
        folder = edited(GPTQ, tmp_path / str(step))
        with stopped_at(step, how) as stops:
            new.save_pretrained(folder, max_shard_size="900kB")
        if not stops:
            break
        if how is KeyboardInterrupt or (folder / "config.json").exists():
            found = logits(load(folder))
            assert found.equal(logits(old)) or found.equal(logits(new)), step
        else:
            with pytest.raises(CheckpointError, match=r"qx\.partial"):
                load(folder)
        new.save_pretrained(folder)
        assert not (folder / "qx.partial").exists()
        assert saved_tensors(folder)["model.norm.weight"].float().equal(new.model.norm.weight)
    assert step > 8


def test_old_weights_under_other_names_are_set_aside(folder):
    wanted = {key: tensor.clone() for key, tensor in saved_tensors(folder).items()}
    (folder / "model.safetensors").rename(folder / "gptq-4bit.safetensors")
    model = load(folder, torch.bfloat16)
    model.save_pretrained(folder)
    for name in "pytorch_model.bin", "backup.safetensors":
        (folder / name).write_text("old")
    model.save_pretrained(folder)
    (folder / "backup.safetensors").unlink()  # the user's, which stays
    assert not (folder / "pytorch_model.bin").exists()
    assert {path.name for path in folder.glob("*.old")} == {"gptq-4bit.safetensors.old", "pytorch_model.bin.old"}
    assert_same_bits(saved_tensors(folder), wanted)
