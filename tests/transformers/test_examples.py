"""The examples, on SmolLM2-135M-Instruct from the Hub. The one that needs a server runs in tests/servers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]

OFFLINE = """
from transformers import AutoModelForCausalLM
from qx import QxConfig, load_tokenizer

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=QxConfig("gptq", 8, 64))
tokenizer = load_tokenizer(name)
inputs = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=3, do_sample=False)[0]))
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """What the demo printed."""
    folder = tmp_path_factory.mktemp("demo")
    options = ["--prompt", "What is the capital of France?", "--max-new-tokens", "12"]
    return subprocess.check_output([sys.executable, ROOT / "examples/demo.py", *options], text=True, cwd=folder)


def test_the_demo_answers_in_less_memory(demo):
    assert "Paris" in demo.partition("[qx, GPTQ 4-bit]")[2]
    dense, packed = map(int, re.findall(r"(\d+) MB", demo))
    assert packed < dense / 2


def test_fine_tuning_lowers_held_out_loss_and_its_model_then_loads_offline(tmp_path):
    command = [sys.executable, ROOT / "examples" / "fine_tune.py", "--steps", "12", "--out", tmp_path]
    output = subprocess.check_output(command, text=True)
    before, after = map(float, re.search(r"Held-out loss: (\S+) before, (\S+) after", output).groups())
    assert after < before / 4
    assert list(json.loads(output.splitlines()[-1])) == ["name", "item", "count", "city"]

    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert "Paris" in subprocess.check_output([sys.executable, "-c", OFFLINE], text=True, env=offline)
