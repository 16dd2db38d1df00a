"""Nothing is lost when a command replaces a checkpoint, is stopped, or fills the disk."""

import errno
import json
import os
import shutil
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quant_methods.checkpoint.writing.writer import CheckpointWriter
from tests.cli.support import edited_copy, qx
from tests.corpus import corpus_folder, relative_error
from tests.interruptions import Killed, contents, full_disk, stopped_at
from tests.transformers.helpers import GGUF, load, logits

DENSE, LORA = corpus_folder("dense-llama"), corpus_folder("lora-r8-all-linear")
GPTQ = corpus_folder("gptq-4bit-g32-asym-descact")
TEXT = "The river rose in the night, and the town woke to water in its streets. " * 60
OWNED = (
    *("config.json", "quantize_config.json", "generation_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("model.safetensors", "model-00001-of-00002.safetensors", "additional_chat_templates/tools.jinja"),
)
USERS = (
    *("tokenizer_training.py", "vocab.txt", "vocab_corpus.txt", "model_backup.safetensors", "classifier.model"),
    *("model.gguf", "quant_sweep_config.json", "chat_template.md", "my_processor_config.json", "runs/config.json"),
    *("adapter_model.safetensors", "README.md"),
)


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"old {name}")


def write(out, computed, **options):
    """Three shards and a side file, as a command writes them."""
    with CheckpointWriter(out, sources=[], job={}, nbytes=0, max_shard_size=16, **options) as writer:
        if not writer.is_finished:
            writer.write_json("tokenizer.json", {})
            for name in "abc":
                if name not in writer:
                    computed.append(name)
                    writer.add({name: torch.full((4,), ord(name))})
            writer.result = ["a report"]
            writer.commit({"new": True})
    return writer.result


@pytest.mark.parametrize("how", [KeyboardInterrupt, Killed])
@pytest.mark.parametrize("before", ["absent", "empty", "checkpoint"])
def test_the_same_command_resumes_after_a_stop_at_any_step(tmp_path, before, how):
    def prepared(name):
        out = tmp_path / name / "out"
        (out.parent if before == "absent" else out).mkdir(parents=True)
        fill(out, (*OWNED, "notes.txt", "adapter_config.json") if before == "checkpoint" else ())
        return out

    def published(out):
        return {name: data for name, data in contents(out).items() if not name.startswith(("qx.", "qx-"))}

    force, unbroken = before == "checkpoint", prepared("unbroken")
    old = contents(unbroken)
    write(unbroken, [], force=force)
    for step in count():
        out, computed = prepared(str(step)), []
        with stopped_at(step, how) as stops:
            write(out, computed, force=force)
        if not stops:
            break
        if how is KeyboardInterrupt or (out / "config.json").exists():
            assert published(out) in (old, contents(unbroken)), step
        assert write(out, computed, force=force) == ["a report"]
        assert computed == ["a", "b", "c"], step
        assert contents(out.parent) == contents(unbroken.parent), step
    assert step > 10


def test_force_deletes_the_files_of_a_checkpoint_and_no_other(tmp_path):
    fill(tmp_path, (*OWNED, *USERS, "mtp.safetensors", "gptq_model-4bit.safetensors"))
    (tmp_path / "quantize_config.json").write_text('{"model_file_base_name": "gptq_model-4bit"}')
    homes = {"a": "mtp.safetensors", "b": "README.md", "c": "runs/../model_backup.safetensors", "d": []}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    write(tmp_path, [], force=True)
    files = {name: data for name, data in contents(tmp_path).items() if data}
    assert {name: files.pop(name).decode() for name in USERS} == {name: f"old {name}" for name in USERS}
    shards = {f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)}
    assert files.keys() == {"config.json", "tokenizer.json", "model.safetensors.index.json", *shards}


def test_a_file_of_the_user_that_is_in_the_way_is_renamed(tmp_path, caplog):
    source, out = edited_copy(GPTQ, tmp_path / "source"), tmp_path / "out"
    (source / "LICENSE").write_text("the model's")
    fill(out, ("LICENSE", "LICENSE.old", "adapter_config.json"))
    for _ in range(2):
        assert qx("dequantize", source, out, "--force") == 0
    found = {path.name: path.read_text() for path in (*out.glob("LICENSE*"), *out.glob("adapter*"))}
    renamed = {"LICENSE.old1": "old LICENSE", "adapter_config.json.old": "old adapter_config.json"}
    assert found == {"LICENSE": "the model's", "LICENSE.old": "old LICENSE.old", **renamed}
    assert all(name in caplog.text for name in renamed)


@pytest.mark.slow
@pytest.mark.parametrize("how", [KeyboardInterrupt, Killed])
def test_quantize_does_no_layer_twice_after_a_stop_while_publishing(tmp_path, how, capsys):
    (tmp_path / "a.txt").write_text(TEXT)
    options = "--format", "gptq", "--calibration", tmp_path / "a.txt", "--rows", 2, "--row-length", 32, "--force"
    wanted = edited_copy(GPTQ, tmp_path / "unbroken")
    assert qx("quantize", DENSE, wanted, *options) == 0
    summary = capsys.readouterr().out.splitlines()[1:]
    for step in count(0, 4):
        out = edited_copy(GPTQ, tmp_path / str(step))
        with stopped_at(step, how, first="model.safetensors") as stops:
            qx("quantize", DENSE, out, *options)
        if not stops:
            break
        capsys.readouterr()
        assert qx("quantize", DENSE, out, *options) == 0
        printed = capsys.readouterr()
        assert "model.layers." not in printed.err and printed.out.splitlines()[1:] == summary, step
        assert contents(out) == contents(wanted), step
    assert step > 10


@pytest.mark.parametrize(
    ("command", "size"),
    [
        (("dequantize", GPTQ), 100_000),
        (("dequantize", corpus_folder(GGUF)), 2000),  # the tokenizers library meets it first
        (("convert", GPTQ, "--format", "gptq-v2"), 100_000),
        (("quantize", DENSE, "--format", "gptq", "--calibration", "a.txt", "--rows", 8), 700_000),  # torch.save does
    ],
)
def test_a_full_disk_is_named_and_leaves_the_old_checkpoint(tmp_path, command, size, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(TEXT * 4)
    out = edited_copy(GPTQ, tmp_path / "out")
    if command[1].name == GGUF:
        command = command[0], command[1] / json.loads((command[1] / "about.json").read_text())["gguf_file"]
    before = contents(out)
    with full_disk(size):
        status = qx(*command[:2], out, *command[2:], "--force")
    assert status == 1
    assert f"error: {os.strerror(errno.EFBIG)} while writing {out}" in capsys.readouterr().err
    assert before.items() <= contents(out).items()


def with_adapter_beside(folder, target):
    edited_copy(folder, target)
    for path in LORA.glob("adapter_*"):
        shutil.copyfile(path, target / path.name)
    return target


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ("dequantize", "--dtype", "float32"),
        ("convert", "--format", "gptq-v2"),
        ("quantize", "--format", "gptq", "--method", "rtn", "--bits", 8, "--group-size", 32),
    ],
    ids=lambda options: options[0],
)
def test_an_export_gives_the_logits_of_a_folder_that_holds_an_adapter(tmp_path, options):
    folder = with_adapter_beside(GPTQ, tmp_path / "model")
    assert qx(options[0], folder, tmp_path / "out", *options[1:]) == 0
    wanted, limit = logits(load(folder)), 0.03 if options[0] == "quantize" else 1e-4
    assert relative_error(logits(load(tmp_path / "out")), wanted) < limit
    assert relative_error(logits(load(GPTQ)), wanted) > 0.1


def test_an_adapter_that_is_left_out_is_named(tmp_path, caplog):
    folder = with_adapter_beside(GPTQ, tmp_path / "model")
    assert qx("dequantize", folder, tmp_path / "same", "--adapter", folder) == 0
    assert "left out" not in caplog.text
    assert qx("dequantize", folder, tmp_path / "other", "--adapter", corpus_folder("lora-rslora-patterns")) == 0
    assert f"the adapter beside the weights in {folder} is left out" in caplog.text


def test_stock_transformers_reads_side_files_that_had_a_byte_order_mark(tmp_path):
    folder = edited_copy(GPTQ, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    assert qx("dequantize", folder, tmp_path / "out") == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.eos_token_id == [2, 7]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi"
