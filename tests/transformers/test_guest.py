"""qx changes only what patches.py lists, and only when it says. These need a process that has not imported qx."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from qx.seams import SUPPORTED
from qx.transformers import patches

ROOT = Path(__file__).parents[2]
TABLES = [value for name, value in vars(patches).items() if name.isupper()]


@pytest.mark.slow
def test_a_dense_model_runs_stock_code_and_gives_the_same_bits():
    subprocess.run([sys.executable, "-m", "tests.transformers.guest"], check=True, cwd=ROOT)


def test_the_libraries_whose_private_names_are_used_are_capped():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    targets = [target for table in TABLES for patch in table for target in patch.targets]
    libraries = {target.replace(":", ".").partition(".")[0] for target in targets}
    assert libraries == {"transformers", "peft", "sentence_transformers"}
    for library in libraries:
        name = library.replace("_", "-")
        (requirement,) = [item for item in extras[name] if item.startswith(f"{name}>=")]
        oldest, _, cap = requirement.removeprefix(f"{name}>=").partition(",<")
        assert cap
        assert SUPPORTED[library].startswith(oldest)
