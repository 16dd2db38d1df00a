import argparse
import functools
import json
import logging
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

from quant_methods.kernels import cpu
from qx.cli import COMMANDS
from qx.cli.arguments import byte_count
from qx.cli.terminal import plain
from tests.cli.support import QX, edited_copy, error_line, model_path, qx, read_tensors
from tests.corpus import corpus_folder
from tests.transformers.helpers import assert_same_bits

GPTQ = corpus_folder("gptq-4bit-g32-asym-descact")
GGUF = corpus_folder("gguf-lora")
DENSE = corpus_folder("dense-llama")
LORA = corpus_folder("lora-r8-all-linear")
QUICK_GPTQ = ("--format", "gptq", "--method", "rtn", "--bits", 8, "--group-size", 32)
PROMPT = ("--prompt", "the sea", "--max-new-tokens", 8, "--dtype", "float32")


def stock_answer(source, text, tmp_path, *options, add_special_tokens=True):
    assert qx("dequantize", source, tmp_path / "dense", "--dtype", "float32", *options) == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "dense")
    ids = tokenizer(text, return_tensors="pt", add_special_tokens=add_special_tokens).input_ids
    output = AutoModelForCausalLM.from_pretrained(tmp_path / "dense").generate(ids, max_new_tokens=8, do_sample=False)
    return plain(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)) + "\n"


def test_generate_applies_the_chat_template(tmp_path, capsys):
    source = edited_copy(GPTQ, tmp_path / "source")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}. {% endfor %}{{ 'so' if add_generation_prompt }}"
    (source / "chat_template.jinja").write_text(template)
    assert qx("generate", source, *PROMPT, "--system", "be brief") == 0
    answer = capsys.readouterr().out
    assert answer == stock_answer(source, "system: be brief. user: the sea. so", tmp_path, add_special_tokens=False)


@pytest.mark.parametrize(
    ("source", "adapter"),
    [
        (model_path(GGUF), None),
        (model_path(GGUF), GGUF / "tiny-llama-lora-F16.gguf"),
        (GPTQ, corpus_folder("lora-r8-all-linear")),
        (corpus_folder("dense-llama"), None),
    ],
    ids=["gguf", "gguf adapter", "peft adapter", "dense"],
)
def test_generate_matches_the_dense_model(source, adapter, tmp_path, capsys):
    options = ["--adapter", adapter] if adapter else []
    assert qx("generate", source, *PROMPT, "--raw", *options) == 0
    answer = capsys.readouterr().out
    assert answer == stock_answer(source, "the sea", tmp_path, *options)


@pytest.mark.parametrize("command", ["inspect", "dequantize", "generate"])
@pytest.mark.parametrize("fault", ["truncated", "Git LFS pointer", "does not exist"])
def test_a_damaged_file_is_one_line_and_a_failure(command, fault, tmp_path, capsys):
    path = tmp_path / "model.gguf"
    if fault == "truncated":
        path.write_bytes(model_path(GGUF).read_bytes()[:-1000])
    elif fault == "Git LFS pointer":
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert qx(command, path, *{"inspect": [], "dequantize": [tmp_path / "out"], "generate": PROMPT}[command]) == 1
    line = error_line(capsys)
    assert str(path) in line
    assert fault in line


def test_what_transformers_logs_about_a_checkpoint_stays_plain_text(tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    source = edited_copy(GPTQ, tmp_path / "source", lambda tensors: tensors.update({"odd\x1b]0;x\x07": torch.ones(1)}))
    qx("generate", source, *PROMPT)
    said = capsys.readouterr().err + caplog.text
    assert r"odd\x1b]0;x\x07" in said
    assert "\x07" not in said


def test_a_prompt_that_does_not_fit_is_refused(tmp_path, capsys):
    source = edited_copy(GPTQ, tmp_path / "source", max_position_embeddings=4)
    assert qx("generate", source, "--prompt", "the sea " * 9) == 1
    assert "the model holds 4 in all" in capsys.readouterr().err


def test_a_closed_pipe_is_quiet():
    with subprocess.Popen([*QX, "inspect", GPTQ, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_sizes():
    assert [byte_count(text) for text in ("12", "500MB", "1.5 gb", "2GiB")] == [12, 5 * 10**8, 15 * 10**8, 2**31]
    for text in "0", "-1GB", "GB", "5 apples":
        with pytest.raises(argparse.ArgumentTypeError):
            byte_count(text)


def test_doctor_checks_each_instruction_set(capsys):
    assert qx("doctor") == 0
    out = capsys.readouterr().out
    assert out.count("self-check passed") == cpu.isa + 1 + torch.cuda.device_count()
    assert "qx (qx.vllm:register)" in out


def test_doctor_catches_a_wrong_kernel(monkeypatch, capsys):
    right = cpu.linear
    monkeypatch.setattr(cpu, "linear", lambda *arguments: right(*arguments) * (1.03 if cpu.isa == 0 else 1))
    assert qx("doctor") == 1
    assert error_line(capsys).endswith("self-check failed on portable")


def test_help_usage_errors_and_the_version_import_nothing_slow():
    script = """
import sys
from qx.cli import COMMANDS, main

for arguments in ["--version"], ["--help"], *([name, flag] for name in COMMANDS for flag in ("--help", "--unknown")):
    try:
        main(arguments)
    except SystemExit as stop:
        assert stop.code == 2 * (arguments[-1] == "--unknown"), arguments
assert not {"torch", "transformers", "huggingface_hub", "gguf"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"qx {version('qx-quant')}\n")
    assert done.stdout.count("usage: qx") == len(COMMANDS) + 1


def answer(capsys, *arguments):
    capsys.readouterr()
    assert qx("generate", *arguments) == 0
    return capsys.readouterr().out


def test_sampling_flags_reach_the_sampler(capsys):
    greedy = answer(capsys, GPTQ, *PROMPT)
    hot = (GPTQ, *PROMPT, "--temperature", 5, "--seed", 1)
    assert answer(capsys, *hot) == answer(capsys, *hot) != greedy
    for narrowest in ("--top-k", 1), ("--top-p", 0), ("--min-p", 1):
        assert answer(capsys, *hot, *narrowest) == greedy
    assert answer(capsys, GPTQ, *PROMPT, "--top-k", 0, "--seed", 1) != greedy
    assert answer(capsys, GPTQ, *PROMPT, "--repetition-penalty", 0.01) != greedy


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("guesser", [("--prompt-lookup",), ("--draft", DENSE)], ids=["lookup", "draft"])
def test_speculative_decoding_gives_the_greedy_text_in_fewer_steps(guesser, dtype, capsys, monkeypatch):
    steps, forward = [], LlamaForCausalLM.forward

    @functools.wraps(forward)
    def counted(model, *args, **kwargs):
        steps.append(model.name_or_path == str(GPTQ))
        return forward(model, *args, **kwargs)

    monkeypatch.setattr(LlamaForCausalLM, "forward", counted)
    # A penalty below 1 makes a random model repeat its prompt, as an edit does.
    options = (GPTQ, "--prompt", "the sea the sky the sea", "--max-new-tokens", 16, "--repetition-penalty", 0.05)
    wanted = answer(capsys, *options, "--dtype", dtype)
    assert sum(steps) == 16
    steps.clear()
    assert answer(capsys, *options, "--dtype", dtype, *guesser, "--draft-tokens", 3) == wanted
    assert sum(steps) < 16


@pytest.mark.slow
def test_every_command_takes_an_adapters_folder(tmp_path, capsys):
    lora = edited_copy(LORA, tmp_path / "lora", file="adapter_config.json", base_model_name_or_path=str(GPTQ))
    assert answer(capsys, lora, *PROMPT) == answer(capsys, GPTQ, "--adapter", lora, *PROMPT)
    assert answer(capsys, lora, *PROMPT) != answer(capsys, GPTQ, *PROMPT)
    assert qx("generate", lora, "--adapter", lora, *PROMPT) == 1
    assert "is an adapter already" in error_line(capsys)

    assert qx("inspect", lora, "--json") == 0
    assert json.loads(capsys.readouterr().out)["model"] == str(GPTQ)

    assert qx("dequantize", lora, tmp_path / "dense", "--dtype", "float32") == 0
    (tmp_path / "a.txt").write_text("The river rose in the night. " * 4)
    scores = []
    for arguments in (lora, tmp_path / "dense", GPTQ), (GPTQ, "--adapter", lora):
        capsys.readouterr()
        assert qx("eval", *arguments, "--text", tmp_path / "a.txt", "--json") == 0
        scores += json.loads(capsys.readouterr().out)
    named, merged, base, flagged = (score["perplexity"] for score in scores)
    assert named == flagged == pytest.approx(merged, rel=1e-4)
    assert named != pytest.approx(base, rel=1e-3)
    assert {score["kl_divergence"] for score in scores} == {None}
    assert len({scores[index]["bits"] for index in (0, 2, 3)}) == 1

    for name, arguments in ("one", [lora]), ("two", [GPTQ, "--adapter", lora]):
        assert qx("quantize", arguments[0], tmp_path / name, *arguments[1:], *QUICK_GPTQ) == 0
    assert_same_bits(read_tensors(tmp_path / "one"), read_tensors(tmp_path / "two"))
    capsys.readouterr()
    assert qx("convert", lora, tmp_path / "out", "--format", "awq") == 1
    assert "converts only to gguf" in error_line(capsys)


def test_an_adapter_whose_base_is_gone_says_so(tmp_path, capsys):
    lora = edited_copy(LORA, tmp_path / "lora", file="adapter_config.json", base_model_name_or_path="/no/base.gguf")
    assert qx("chat", lora) == 1
    assert f"{lora} is an adapter, and its base cannot be opened: /no/base.gguf does not exist" in error_line(capsys)
