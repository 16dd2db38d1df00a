"""Pairs of files that llama.cpp's converter wrote: the samples that QX_FAMILIES names, and tiny random models."""

from dataclasses import replace

import pytest
import torch

from qx import load_processor, load_tokenizer
from tests.corpus import relative_error
from tests.families import checks as text_checks
from tests.families.conftest import FOLDERS
from tests.images import checks, mtmd
from tests.images.cases import CASES, changed
from tests.images.converting import image_processor, pair_folder

SAMPLES = [
    pytest.param(folder, id=folder.name, marks=pytest.mark.families)
    for folder in FOLDERS
    if any(folder.glob("mmproj*"))
]
WITH_PROCESSOR = [name for name, case in CASES.items() if case.image_processor]
# The other amplifies rounding so much that stock transformers is 38% off in bfloat16 too.
STEADY = [name for name in CASES if name != "gemma4-experts"]
ROUND_TRIPS_IN_CI = ("ministral", "gemma4-with-audio")
MISTRALS = ("mistral-small", "ministral")
# It needs linear keys and values of one size, and a key head for each head of a tower.
FOR_LLAMA_CPP = {
    "qwen35-moe": changed(CASES["qwen35-moe"], text={"linear_key_head_dim": 32}),
    "gemma4-experts": changed(CASES["gemma4-experts"], vision={"num_key_value_heads": 2, "head_dim": 16}),
}


def converted(names, in_ci):
    return [pytest.param(name, marks=pytest.mark.slow if name in in_ci else pytest.mark.models) for name in names]


every_pair = pytest.mark.parametrize("pair", [*SAMPLES, *converted(CASES, CASES)], indirect=True)
round_trip = pytest.mark.parametrize("pair", [*SAMPLES, *converted(WITH_PROCESSOR, ROUND_TRIPS_IN_CI)], indirect=True)


@pytest.fixture
def pair(request):
    name = request.param
    return checks.Pair(pair_folder(name, CASES[name]) if name in CASES else name)


@every_pair
def test_the_output_is_the_dense_models(pair):
    text_checks.check_output(pair)


@every_pair
def test_it_stays_packed(pair):
    checks.check_stays_packed(pair)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_PROCESSOR)
def test_the_processor_gives_the_originals_pixels(name):
    folder, images = pair_folder(name, CASES[name]), [[checks.picture()]]
    inputs = checks.encode(load_processor(folder / "tiny.gguf"))
    assert inputs["pixel_values"].equal(image_processor(CASES[name])(images, return_tensors="pt")["pixel_values"])


@pytest.mark.parametrize("pair", [*SAMPLES, *converted(STEADY, ROUND_TRIPS_IN_CI)], indirect=True)
def test_it_runs_in_bfloat16(pair):
    text_checks.check_default_dtype(pair)


@round_trip
def test_it_is_saved_and_loaded_again_with_its_processor(pair, tmp_path):
    checks.check_saving(pair, tmp_path)


@round_trip
def test_stock_transformers_runs_the_dequantized_model(pair, tmp_path):
    checks.check_dequantizing(pair, tmp_path / "dense")


@round_trip
def test_an_adapter_trains_and_merges(pair, tmp_path):
    text_checks.check_training(pair, tmp_path)


@round_trip
def test_both_files_are_written_back(pair, tmp_path):
    checks.check_writing(pair, tmp_path)


@round_trip
def test_it_answers_about_two_pictures(pair, tmp_path, capsys):
    checks.check_generating(pair, tmp_path, capsys)


@pytest.mark.parametrize("pair", converted(CASES, ROUND_TRIPS_IN_CI), indirect=True)
def test_the_dense_model_is_written_as_both_files(pair, tmp_path):
    checks.check_writing_dense(pair, pair.folder / "dense", tmp_path)


@pytest.mark.models
@pytest.mark.parametrize("name", [name for name in WITH_PROCESSOR if name not in MISTRALS])
def test_llama_cpp_sees_the_same_through_a_written_mmproj(name, tmp_path):
    pair = checks.Pair(pair_folder(name, FOR_LLAMA_CPP.get(name, CASES[name])))
    wanted = mtmd.embeddings(pair.file, pair.mmproj, checks.picture())
    found = mtmd.embeddings(*checks.write_back(pair, tmp_path), checks.picture())
    assert relative_error(found, wanted) < 1e-4


@pytest.mark.models
@pytest.mark.parametrize("name", MISTRALS)
@torch.no_grad()
def test_llama_cpp_sees_what_the_dense_model_does_through_mistrals_mmproj(name, tmp_path):
    """It cannot open the converter's own file, which lacks the embedding that ends a row. Nothing here is rounded."""
    case, picture = replace(CASES[name], type="f32"), checks.picture(32, 24)
    pair = checks.Pair(pair_folder(name, case))
    dense = pair.load_stock(pair.folder / "dense")
    pixels = image_processor(case)([[picture]], return_tensors="pt")
    rows = dense.model.get_image_features(pixels["pixel_values"], pixels["image_sizes"]).pooler_output[0].view(3, 4, -1)
    end = dense.get_input_embeddings().weight[load_tokenizer(pair.file).convert_tokens_to_ids("[IMG_BREAK]")]
    wanted = torch.cat([rows, end.expand(3, 1, -1)], 1).flatten(0, 1)[:-1]
    assert relative_error(mtmd.embeddings(*checks.write_back(pair, tmp_path), picture), wanted.flatten()) < 5e-3


@pytest.mark.slow
def test_mistrals_pictures_become_rows_of_tokens():
    processor = load_processor(pair_folder("ministral", CASES["ministral"]) / "tiny.gguf")
    pictures = [checks.picture(24, 16), checks.picture(8, 16)]
    ids = processor(text="a[IMG]b[IMG]", images=pictures)["input_ids"][0]
    assert processor.decode(ids) == "a[IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]b[IMG][IMG_BREAK][IMG][IMG_END]"
