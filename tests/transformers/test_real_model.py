"""SmolLM2-135M-Instruct, from the Hub."""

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


def test_the_example_lowers_held_out_loss_and_its_model_then_loads_offline(tmp_path):
    command = [sys.executable, ROOT / "examples" / "fine_tune.py", "--steps", "12", "--out", tmp_path]
    output = subprocess.check_output(command, text=True)
    before, after = map(float, re.search(r"Held-out loss: (\S+) before, (\S+) after", output).groups())
    assert after < before / 4
    assert list(json.loads(output.splitlines()[-1])) == ["name", "item", "count", "city"]

    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert "Paris" in subprocess.check_output([sys.executable, "-c", OFFLINE], text=True, env=offline)
