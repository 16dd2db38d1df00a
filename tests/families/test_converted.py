"""Every family, on files that llama.cpp's converter makes from random dense models."""

import pytest
import torch

from benchmarks import llama_cpp
from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.gguf import read_header
from tests.corpus import relative_error
from tests.families import checks
from tests.families.cases import CASES, NOT_IN_LLAMA_CPP, NOT_WRITTEN_FROM_DENSE, RERANKERS, STAND_INS, family_of
from tests.families.converting import sample_folder

PACKED = [name for name, case in CASES.items() if case.is_packed]


def cases_but(left_out, names=CASES):
    return [name for name in names if name not in left_out]


@pytest.fixture
def sample(request):
    return checks.Sample(sample_folder(request.param, CASES[request.param]))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_output_is_the_dense_models(name):
    sample, family = checks.Sample(sample_folder(name, CASES[name])), family_of(name)
    assert read_header(sample.file).metadata["general.architecture"] == family.gguf
    assert open_checkpoint(sample.file).config["architectures"] == [RERANKERS.get(name, family.model_class)]
    checks.check_output(sample)


@pytest.mark.slow
@pytest.mark.parametrize("sample", cases_but(NOT_IN_LLAMA_CPP, PACKED), indirect=True)
def test_llama_cpp_computes_the_same_from_the_written_file(sample, tmp_path):
    checks.check_in_llama_cpp(sample, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", STAND_INS)
def test_a_class_that_stands_in_for_another_computes_what_llama_cpp_does(name):
    sample = checks.Sample(sample_folder(name, CASES[name].but(type="f32")))
    assert relative_error(sample.in_llama_cpp(sample.file), sample.wanted[0]) < 1e-4


@pytest.mark.models
@pytest.mark.parametrize("sample", PACKED, indirect=True)
def test_it_stays_packed(sample):
    checks.check_stays_packed(sample)


@pytest.mark.models
@pytest.mark.parametrize("sample", cases_but(["deepseek2-v2-lite"]), indirect=True)  # which llama.cpp cannot open
@torch.no_grad()
def test_whatever_llama_quantize_packs_is_read(sample, tmp_path):
    """It packs more tensors than the converter does, and mixes types. It also expands them again, as the reference."""
    mixed = llama_cpp.quantize(sample.file, tmp_path / "mixed.gguf", "Q4_K_M", "--allow-requantize")
    expanded = llama_cpp.quantize(mixed, tmp_path / "expanded.gguf", "F32", "--allow-requantize")
    assert sample.error(sample.load(mixed), sample.run(sample.load(expanded))) < 1e-4


@pytest.mark.models
@pytest.mark.parametrize("sample", cases_but(RERANKERS), indirect=True)
def test_it_runs_and_generates_in_bfloat16(sample):
    """A reranker's one score may lie near 0, where a relative error says nothing."""
    checks.check_default_dtype(sample)


@pytest.mark.models
@pytest.mark.parametrize("sample", cases_but(["deepseek2-v2-lite"]), indirect=True)  # which llama.cpp cannot open
def test_it_decodes_alike_with_and_without_replay(sample):
    checks.check_replay(sample)


@pytest.mark.models
@pytest.mark.parametrize("sample", cases_but(NOT_WRITTEN_FROM_DENSE), indirect=True)
def test_the_dense_model_is_written_as_gguf(sample, tmp_path):
    checks.check_writing_dense(sample, tmp_path)


@pytest.mark.models
@pytest.mark.parametrize("sample", PACKED, indirect=True)
@pytest.mark.parametrize("check", ["saving", "dequantizing", "training", "writing"])
def test_a_round_trip(sample, check, tmp_path):
    getattr(checks, f"check_{check}")(sample, tmp_path / check)
