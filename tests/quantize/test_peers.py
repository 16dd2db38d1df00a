"""gptqmodel and compressed-tensors load what qx writes, and find the same weights. Needs `make gptqmodel`."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from qx.quantizing import Recipe, convert, quantize
from tests.corpus import relative_error
from tests.quantize.test_convert import AWQ, matrices

pytestmark = pytest.mark.slow

PEER = Path(__file__).parents[2] / ".venv-gptqmodel/bin/python"
RECIPES = {
    "exl3-mul1": Recipe("exl3", 3.5),
    "exl3-mcg": Recipe("exl3", 6, codebook="mcg", head_bits=16),
    "exl3-3inst": Recipe("exl3", 4, codebook="3inst", head_bits=8),
    "gptq-act-order": Recipe("gptq", group_size=32, act_order=True),
    "gptq-3-bit-and-head": Recipe("gptq", 3, head_bits=8),
    "gptq-v2-asymmetric": Recipe("gptq-v2", 2, sym=False),
    "awq": Recipe("awq"),
}
CONVERTED = {"converted-gptq-v2": "gptq-v2", "converted-compressed-tensors": "compressed-tensors"}


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    rows = torch.randint(512, (4, 64), generator=torch.Generator().manual_seed(0))
    for name, recipe in RECIPES.items():
        quantize(tiny("qwen2"), root / name, recipe, calibration=rows)
    for name, format in CONVERTED.items():
        convert(AWQ, root / name, format)
    convert(root / "gptq-3-bit-and-head", root / "converted-mixed", "compressed-tensors")
    command = [PEER, Path(__file__).with_name("peer_reader.py"), *sorted(root.iterdir())]
    environment = {**os.environ, "GPTQMODEL_CPU_WORKERS": "2", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
    return root


@pytest.mark.parametrize("name", [*RECIPES, *CONVERTED, "converted-mixed"])
def test_a_peer_reads_the_same_weights(written, name):
    ours, theirs = matrices(written / name), load_file(written / f"{name}.weights")
    assert ours and ours.keys() == theirs.keys()
    for module, weight in ours.items():
        assert relative_error(theirs[module], weight) < 5e-4, module  # the peer's rounding to float16
