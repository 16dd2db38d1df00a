"""Pairs of files that llama.cpp's converter wrote: the samples that QX_FAMILIES names, and tiny random models."""

import pytest

from tests.families import checks as text_checks
from tests.families.test_samples import FOLDERS
from tests.images import checks
from tests.images.cases import CASES
from tests.images.converting import pair_folder

SAMPLES = [
    pytest.param(path, id=path.name, marks=pytest.mark.families) for path in FOLDERS if any(path.glob("mmproj*"))
]
CONVERTED = [pytest.param(name, marks=pytest.mark.slow) for name in CASES]


@pytest.fixture(params=[*SAMPLES, *CONVERTED])
def pair(request):
    name = request.param
    return checks.Pair(pair_folder(name, CASES[name]) if name in CASES else name)


def test_the_output_is_the_dense_models(pair):
    text_checks.check_output(pair)


def test_it_stays_packed(pair):
    checks.check_stays_packed(pair)


def test_it_runs_in_bfloat16(pair):
    text_checks.check_default_dtype(pair)


def test_it_is_saved_and_loaded_again_with_its_processor(pair, tmp_path):
    checks.check_saving(pair, tmp_path)


def test_stock_transformers_runs_the_dequantized_model(pair, tmp_path):
    checks.check_dequantizing(pair, tmp_path / "dense")


def test_an_adapter_trains_and_merges(pair, tmp_path):
    text_checks.check_training(pair, tmp_path)


def test_both_files_are_written_back(pair, tmp_path):
    checks.check_writing(pair, tmp_path)


def test_it_answers_about_two_pictures(pair, tmp_path, capsys):
    checks.check_generating(pair, tmp_path, capsys)
