"""Files that llama.cpp's converter wrote, one or more for each family. QX_FAMILIES names a larger set of them."""

import pytest

from tests.families import checks

pytestmark = pytest.mark.families

# Latent attention expands its whole cache for each token, and Llama 4 finds its experts' rows in Python.
NOT_REPLAYED = {"deepseek_v2", "deepseek_v3", "llama4_text"}


def test_the_output_is_the_dense_models(sample):
    checks.check_output(sample)


def test_it_stays_packed(sample):
    checks.check_stays_packed(sample)


def test_it_runs_and_generates_in_bfloat16(sample):
    checks.check_default_dtype(sample)


def test_it_decodes_alike_with_and_without_replay(sample):
    assert checks.check_replay(sample) in {None, *NOT_REPLAYED}


def test_it_is_saved_and_loaded_again(sample, tmp_path):
    checks.check_saving(sample, tmp_path)


def test_stock_transformers_runs_the_dequantized_model(sample, tmp_path):
    checks.check_dequantizing(sample, tmp_path / "dense")


def test_an_adapter_trains_and_merges(sample, tmp_path):
    checks.check_training(sample, tmp_path)


def test_it_is_written_back_with_the_same_blocks(sample, tmp_path):
    checks.check_writing(sample, tmp_path)


def test_its_dense_model_is_written_as_gguf(sample, tmp_path):
    checks.check_writing_dense(sample, tmp_path)


def test_the_tokenizer_gives_the_ids_of_llama_cpp(sample):
    checks.check_tokenizer(sample)


@pytest.mark.slow
def test_llama_cpp_computes_the_same_from_the_written_file(sample, tmp_path):
    checks.check_in_llama_cpp(sample, tmp_path)
