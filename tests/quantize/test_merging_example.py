"""The whole way on SmolLM2, which takes minutes: `make test-fine-tune-gguf`."""

import subprocess
import sys
from pathlib import Path
from runpy import run_path

import pytest
import torch
from peft import PeftModel

from benchmarks.llama_cpp import smollm2_gguf, tool
from qx import load_tokenizer
from tests.transformers.helpers import load, logits

pytestmark = pytest.mark.models
EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tune_gguf.py"


def perplexity(model, tokenizer, facts):
    """Of the answers."""
    losses = []
    for question, answer in facts.items():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        wanted = tokenizer.encode(answer + tokenizer.eos_token)
        found = logits(model, torch.tensor([prompt + wanted[:-1]]))[0, -len(wanted) :]
        losses.append(torch.nn.functional.cross_entropy(found, torch.tensor(wanted), reduction="none"))
    return torch.cat(losses).mean().exp()


def test_llama_cpp_gives_the_learned_answers_from_a_file_of_the_same_size(tmp_path):
    base, facts, merged = smollm2_gguf("Q4_K_M"), run_path(EXAMPLE)["FACTS"], tmp_path / "merged.gguf"
    command = [sys.executable, EXAMPLE, base, "--program", tool("llama-completion"), "--out", tmp_path]
    output = subprocess.check_output(command, text=True)
    print(output)
    for question, answer in facts.items():
        assert f"{question}\n  llama.cpp: {answer}\n" in output
    assert merged.stat().st_size == base.stat().st_size

    models = load(base), PeftModel.from_pretrained(load(base), tmp_path / "adapter"), load(merged)
    before, adapted, after = (perplexity(model, load_tokenizer(base), facts) for model in models)
    print(f"perplexity of the answers: base {before:.3f}, adapted {adapted:.3f}, merged {after:.3f}")
    assert (before / after).log() > 0.9 * (before / adapted).log() > 1
