import json
import subprocess
import sys
from pathlib import Path

import pytest

CASES = 200
SLOW = [pytest.param(target, marks=pytest.mark.slow) for target in ("tokenizer", "adapter")]


@pytest.mark.parametrize("target", ["gguf", "config", *SLOW])
def test_random_damage_opens_or_is_refused(target):
    command = [sys.executable, "-m", "tests.fuzz", target, "--seed", "0", "--cases", str(CASES)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    outcomes = json.loads(result.stdout)
    assert outcomes["opened"] + outcomes["refused"] == CASES
