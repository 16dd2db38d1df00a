import json
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from quant_methods.checkpoint import open_checkpoint
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from quant_methods.quantize.hessian import Hessian
from qx import load_tokenizer
from qx.cli import main
from qx.quantizing import Recipe, folders, folding, quantize
from qx.quantizing.evaluation import load_model
from tests.corpus import corpus_folder, expected, relative_error
from tests.transformers.helpers import tiny_dense

IDS = torch.randperm(512, generator=torch.Generator().manual_seed(1)).view(8, 64)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@torch.no_grad()
def logits(folder, ids=IDS):
    return load_model(folder, torch.float32, "cpu")(ids).logits


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "model_type", ["gpt2", *map(slow, ["llama", "gemma3_text", "phi3", "bloom", "mixtral", "qwen3_moe", "gpt_oss"])]
)
def test_calibration_beats_rounding_to_nearest(tiny, model_type, rows, tmp_path):
    source = tiny(model_type)
    wanted = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(IDS).logits
    errors = {}
    for name, format, method in ("rtn", "awq", "rtn"), ("awq", "awq", None), ("gptq", "gptq", None):
        calibration = None if method else rows
        reports = quantize(source, tmp_path / name, Recipe(format, method=method, sym=False), calibration=calibration)
        assert {report.name for report in reports} == find_weights(open_checkpoint(tmp_path / name)).keys()
        errors[name] = relative_error(logits(tmp_path / name), wanted)
    assert errors["gptq"] < 0.85 * errors["rtn"] and errors["awq"] < 0.9 * errors["rtn"], errors


@pytest.mark.parametrize(
    ("model_type", "format"), [slow("llama", "exl3"), ("llama", "awq-gemv"), ("gemma3_text", "gptq"), ("bloom", "awq")]
)
def test_a_block_is_calibrated_on_the_outputs_of_the_written_ones(
    tiny, model_type, format, rows, tmp_path, monkeypatch
):
    seen, original = {}, folders.quantize_layer

    def spy(name, weight, hessian, *others):
        seen[name] = hessian.mean()
        return original(name, weight, hessian, *others)

    monkeypatch.setattr(folders, "quantize_layer", spy)
    quantize(tiny(model_type), tmp_path / "out", Recipe(format), calibration=rows)
    name = next(name for name in seen if ".1." in name)
    model, wanted = load_model(tmp_path / "out", torch.float32, "cpu"), Hessian(64)
    model.get_submodule(name).register_forward_pre_hook(lambda module, args: wanted.add(args[0]))
    with torch.no_grad():
        model(rows)
    # AWQ divides this layer's own norm, and its bias is rounded again.
    assert relative_error(seen[name], wanted.mean()) < (1e-3 if model_type == "bloom" else 1e-4)


@pytest.mark.parametrize(
    ("model_type", "count"), [("llama", 4), ("phi3", 4), ("gpt2", 3), ("mixtral", 7), ("gemma3_text", 4)]
)
def test_awq_finds_every_fold_and_none_changes_the_block(tiny, model_type, count, rows, tmp_path, monkeypatch):
    folds, find, fold = [], folding.find_folds, folders.fold_scales

    def checked(skeleton, block, call, *others):
        folds.append(len(list(find(block, call))))
        before = call.probe()[0]
        changed = fold(skeleton, block, call, *others)
        assert (call.probe()[0] - before).norm(dim=-1).median() < 5e-3 * before.norm(dim=-1).median()  # bfloat16 biases
        return changed

    monkeypatch.setattr(folders, "fold_scales", checked)
    quantize(tiny(model_type), tmp_path / "out", Recipe("awq"), calibration=rows[:2])
    assert folds == [count, count]


def test_exl3_pads_spreads_a_fractional_rate_and_unties_a_quantized_head(tiny, rows, tmp_path):
    recipe = Recipe("exl3", 5.5, head_bits=8, codebook="3inst")
    reports = quantize(tiny("llama"), tmp_path / "out", recipe, calibration=rows)
    source = load_file(tiny("llama") / "model.safetensors")
    sizes = {report: source[f"{report.name}.weight"].numel() for report in reports[:-1]}
    assert 5.4 < sum(report.bits * size for report, size in sizes.items()) / sum(sizes.values()) <= 5.5
    assert reports[-1][:2] == ("lm_head", 8)
    assert not json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]
    assert relative_error(logits(tmp_path / "out"), logits(tiny("llama"))) < 0.02


def test_experts_stacked_on_disk_give_the_same_checkpoint(tiny, rows, tmp_path):
    stacked = tiny("qwen3_moe", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in open_checkpoint(stacked).tensors
    for name, source in ("split", tiny("qwen3_moe")), ("stacked", stacked):
        quantize(source, tmp_path / name, Recipe("gptq"), calibration=rows)
    assert weights(tmp_path / "split") == weights(tmp_path / "stacked")


@pytest.mark.parametrize("format", [slow("exl3"), "gptq", "awq"])
def test_an_expert_without_tokens_is_rounded_plainly_and_reported(tiny, format, tmp_path):
    reports = quantize(
        tiny("qwen3_moe"),
        tmp_path / "out",
        Recipe(format, head_bits=None if format == "awq" else 16),
        calibration=torch.tensor([[5]]),
    )
    idle = [report for report in reports if "saw no tokens" in report.note]
    assert len(idle) == 2 * 2 * 3 and all(".experts." in report.name and report.error < 0.2 for report in idle)
    assert logits(tmp_path / "out").isfinite().all()


def test_a_quantized_source_and_an_adapter(tmp_path):
    source, adapter = corpus_folder("gptq-4bit-g32-asym-descact"), corpus_folder("lora-r8-all-linear")
    quantize(source, tmp_path / "again", Recipe("gptq", 8, "rtn"))
    values = expected(source)
    assert relative_error(logits(tmp_path / "again", values["input_ids"]), values["logits"]) < 0.02
    quantize(corpus_folder("dense-llama"), tmp_path / "merged", Recipe("gptq", 8, "rtn"), adapter=adapter)
    values = expected(adapter)
    assert relative_error(logits(tmp_path / "merged", values["input_ids"]), values["logits"]) < 0.02


def test_a_checkpoint_of_the_bare_base_model_gets_the_full_names(tiny, tmp_path):
    source = shutil.copytree(tiny("gpt2"), tmp_path / "source")
    tensors = load_file(tiny("gpt2") / "model.safetensors")
    save_file({key.removeprefix("transformer."): t for key, t in tensors.items()}, source / "model.safetensors")
    for name, folder in ("bare", source), ("full", tiny("gpt2")):
        quantize(folder, tmp_path / name, Recipe("gptq", method="rtn"))
    assert weights(tmp_path / "bare") == weights(tmp_path / "full")


def test_a_gguf_source_brings_its_tokenizer(tmp_path):
    source = Path(__file__).parents[1] / "data/gguf-architectures/llama.gguf"
    quantize(source, tmp_path / "out", Recipe("gptq", 8, rows=2, row_length=16))
    assert load_tokenizer(tmp_path / "out")("A text.").input_ids == load_tokenizer(source)("A text.").input_ids
    assert relative_error(logits(tmp_path / "out", IDS % 100), logits(source, IDS % 100)) < 0.05


def test_a_seed_repeats_a_run_on_text_that_the_model_writes(tiny, tmp_path):
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        quantize(tiny("llama"), tmp_path / name, Recipe("gptq", rows=4, row_length=16, seed=seed))
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")


@pytest.mark.parametrize(("format", "head_bits", "stop"), [("awq", None, 9), ("gptq", 8, 15)])
def test_an_interrupted_run_resumes_and_gives_the_same_bytes(tiny, format, head_bits, stop, rows, tmp_path):
    recipe, done = Recipe(format, head_bits=head_bits), []

    def progress(stage, so_far, total, layer):
        done.extend([layer.name] if layer else [])
        if layer and len(done) == stop:
            raise KeyboardInterrupt

    whole = quantize(tiny("llama"), tmp_path / "whole", recipe, calibration=rows)
    with pytest.raises(KeyboardInterrupt):
        quantize(tiny("llama"), tmp_path / "out", recipe, calibration=rows, progress=progress)
    assert not (tmp_path / "out").exists()
    assert quantize(tiny("llama"), tmp_path / "out", recipe, calibration=rows, progress=progress) == whole
    assert done[stop:] == [report.name for report in whole[stop // 7 * 7 :]]
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")


@pytest.mark.slow
def test_the_command_resumes_after_a_kill(tmp_path):
    def command(out):
        options = ["--format", "exl3", "--rows", "4", "--row-length", "32"]
        return [sys.executable, "-m", "qx.cli", "quantize", corpus_folder("dense-llama"), tmp_path / out, *options]

    with subprocess.Popen(command("out"), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "layers.1." in line)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (tmp_path / "out").exists()
    log = subprocess.run(command("out"), capture_output=True, text=True, check=True).stderr
    assert "resuming at" in log and "layers.0." not in log and "writing calibration" not in log
    subprocess.run(command("whole"), capture_output=True, check=True)
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")


@pytest.mark.slow
def test_ctrl_c_stops_the_search_of_a_large_layer_promptly(tmp_path):
    model = tmp_path / "model"
    tiny_dense(model, "llama", hidden_size=128, intermediate_size=2**16, num_hidden_layers=1)
    command = [sys.executable, "-m", "qx.cli", "quantize", model, tmp_path / "out", "--format", "exl3"]
    with subprocess.Popen([*command, "--method", "rtn"], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "o_proj" in line)
        time.sleep(2)
        process.send_signal(signal.SIGINT)
        assert select.select([process.stderr], [], [], 3)[0]  # unloading torch afterwards can take seconds more
        assert process.stderr.read().strip() == "qx: interrupted"
        assert process.wait() == 130
    assert not (tmp_path / "out").exists()


def test_only_one_block_is_held_at_a_time(tiny, rows, tmp_path, monkeypatch):
    held, original = [], folders.gather_hessians

    def spy(layers, call):
        held.append(set(layers.values()))
        assert [all(layer.weight.is_meta for layer in block) for block in held] == [True] * (len(held) - 1) + [False]
        return original(layers, call)

    monkeypatch.setattr(folders, "gather_hessians", spy)
    quantize(tiny("llama"), tmp_path / "out", Recipe("gptq"), calibration=rows[:1])
    assert len(held) == 2


def test_the_command_shows_each_layer_and_copies_the_tokenizer(tiny, text, tmp_path, capsys):
    options = ["--format", "gptq", "--bits", "3", "--act-order", "--group-size", "32", "--calibration", str(text)]
    assert main(["quantize", str(tiny("llama")), str(tmp_path / "out"), *options]) == 0
    lines = [line for line in capsys.readouterr().err.splitlines() if "3 bits, error" in line]
    assert len(lines) == 14 and lines[-1].startswith("100%, 0:00:00 left")
    settings = open_checkpoint(tmp_path / "out").quantization
    assert (settings["bits"], settings["group_size"], settings["desc_act"]) == (3, 32, True)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (tiny("llama") / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("key", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_weight_that_is_not_finite_is_named(tiny, key, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    tensors = load_file(tiny("llama") / "model.safetensors")
    tensors[key][3] = torch.nan
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"{key} holds NaN"):
        quantize(source, tmp_path / "out", Recipe("exl3"))
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format awq --bits 3", "awq takes 4 bits, not 3"),
        ("--format exl3 --bits nan", "not nan"),
        ("--format exl3 --group-size 64", "group_size does not apply to exl3"),
        ("--format awq --act-order", "act_order applies to the method gptq"),
        ("--format gptq --head-bits 6", "head_bits is one of"),
        ("--format awq --group-size 48", "48 does not divide 64 inputs"),
        ("--format gptq --calibration absent.txt", "absent.txt: No such file"),
        ("--format gptq --method rtn --calibration absent.txt", "rtn takes no calibration"),
        ("--format gptq --device nowhere", "the device nowhere"),
    ],
)
def test_bad_options_get_one_line(tiny, options, message, tmp_path, capsys):
    source = str(tiny("llama"))
    capsys.readouterr()
    assert main(["quantize", source, str(tmp_path / "out"), *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())
