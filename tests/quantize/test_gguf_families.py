"""Every family is calibrated, from the random models that llama.cpp's converter wrote."""

import pytest
import torch

from quant_methods.checkpoint.gguf import read_header
from qx.quantizing import Recipe, quantize
from qx.quantizing.gguf import pipeline
from tests.families.cases import CASES, NOT_IN_LLAMA_CPP
from tests.families.checks import Sample, qx
from tests.families.converting import TOKENS, sample_folder
from tests.images import cases as image_cases
from tests.images.checks import Pair
from tests.images.converting import pair_folder

IN_CI = ("llama", "bert", "qwen35", "deepseek2-v3")
ROWS = torch.randint(3, len(TOKENS), (8, 32), generator=torch.Generator().manual_seed(0))

every_family = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in IN_CI else pytest.mark.models) for name in CASES]
)


def median_error(found, wanted):
    """These random models amplify rounding, and a router may change its choice."""
    return ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median()


@every_family
def test_folding_changes_no_output(name, tmp_path, monkeypatch):
    """Scales are folded as for Q4_0, but nothing is rounded."""
    sample, out = Sample(sample_folder(name, CASES[name])), tmp_path / "folded.gguf"

    def as_if_packed(run, block):
        tensors = (tensor for tensor in run._layout.stages[block] if tensor.shape[-1] % 32 == 0)
        return {layer: "q4_0" for tensor in tensors for layer in run._layout.readers(tensor)}

    quantize(sample.file, tmp_path / "plain.gguf", Recipe("gguf", type="F32"))
    monkeypatch.setattr(Recipe, "is_packed", True)
    monkeypatch.setattr(pipeline._Run, "_layer_types", as_if_packed)
    quantize(sample.file, out, Recipe("gguf", type="F32"), calibration=ROWS)
    assert out.read_bytes() != (tmp_path / "plain.gguf").read_bytes()
    assert sample.error(sample.load(out)) < 1e-4


@every_family
def test_llama_cpp_runs_a_file_of_a_given_size(name, tmp_path):
    sample, out = Sample(sample_folder(name, CASES[name])), tmp_path / "sized.gguf"
    quantize(sample.file, widest := tmp_path / "widest.gguf", Recipe("gguf", type="Q8_0", method="rtn"))
    size = widest.stat().st_size - 1
    quantize(sample.file, out, Recipe("gguf", size=size), calibration=ROWS)
    assert out.stat().st_size <= size
    with torch.no_grad():
        assert median_error(sample.run(sample.load(out)), sample.wanted) < 0.15
    if name not in NOT_IN_LLAMA_CPP:
        assert median_error(sample.in_llama_cpp(out), sample.in_llama_cpp(sample.file)) < 0.15


@pytest.mark.slow
def test_an_image_model_gets_its_mmproj(tmp_path):
    pair = Pair(pair_folder("ministral", image_cases.CASES["ministral"]))
    qx("dequantize", pair.file, tmp_path / "dense", "--dtype", "float32")
    out, mmproj = tmp_path / "out.gguf", tmp_path / "mmproj-out.gguf"
    mmproj.write_text("mine")
    with pytest.raises(FileExistsError, match=mmproj.name):
        quantize(tmp_path / "dense", out, Recipe("gguf", type="Q8_0"), calibration=ROWS)
    reports = quantize(tmp_path / "dense", out, Recipe("gguf", type="Q8_0"), calibration=ROWS, force=True)
    assert not any(report.note for report in reports)
    assert read_header(mmproj).tensors.keys() >= read_header(pair.mmproj).tensors.keys()
    with torch.no_grad():
        assert median_error(pair.run(pair.load(out)), pair.wanted) < 0.15
