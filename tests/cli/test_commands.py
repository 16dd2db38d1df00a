import argparse
import logging
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quant_methods.kernels import cpu
from qx.cli.arguments import byte_count
from qx.cli.terminal import plain
from tests.cli.support import QX, edited_copy, error_line, model_path, qx
from tests.corpus import corpus_folder

GPTQ = corpus_folder("gptq-4bit-g32-asym-descact")
GGUF = corpus_folder("gguf-lora")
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
