"""Every family is calibrated, from the random models that llama.cpp's converter wrote."""

import json

import gguf
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from quant_methods.checkpoint.gguf import read_header
from quant_methods.errors import CheckpointError
from qx import load_tokenizer
from qx.quantizing import Recipe, convert, quantize
from qx.quantizing.gguf import pipeline
from tests.corpus import relative_error
from tests.families.cases import CASES, NOT_IN_LLAMA_CPP
from tests.families.checks import Sample, qx
from tests.families.converting import TOKENS, dense_config, randomize, sample_folder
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


def saved_dense(name, folder, **settings):
    """The case's own class, as transformers saves it, with the sample's tokenizer."""
    case = CASES[name].but(settings)
    torch.manual_seed(0)
    model = randomize(getattr(transformers, case.model_class)(dense_config(case)), damped=case.damped)
    model.save_pretrained(folder / "dense")
    sample = Sample(sample_folder(name, CASES[name]))
    load_tokenizer(sample.file).save_pretrained(folder / "dense")
    return model, sample


WITH_IMPLIED_SETTINGS = ("gpt2", "t5encoder")
TIED_GPT_OSS = "gpt-oss-bf16"  # llama.cpp has no such model
# llama.cpp computes these otherwise than transformers, also from its own converter's file, which is in Q8_0.
OTHER_IN_LLAMA_CPP = (
    *("llama-mistral", "smollm3", "phimoe", "granitehybrid-bamba", "exaone4-sliding"),
    *("gemma3n-e2b", "t5-relu-tied", "t5-umt5"),
)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in WITH_IMPLIED_SETTINGS else pytest.mark.models)
        for name in CASES
        if name not in (*NOT_IN_LLAMA_CPP, TIED_GPT_OSS)
    ],
)
@torch.no_grad()
def test_llama_cpp_runs_a_model_as_transformers_saved_it(name, tmp_path):
    """Such a config leaves out settings that a config read from GGUF states."""
    model, sample = saved_dense(name, tmp_path)
    quantize(tmp_path / "dense", out := tmp_path / "out.gguf", Recipe("gguf", type="F32"))
    if name in OTHER_IN_LLAMA_CPP:
        assert median_error(sample.in_llama_cpp(out), sample.in_llama_cpp(sample.file)) < 0.15
    else:
        assert median_error(sample.in_llama_cpp(out), sample.run(model)[0]) < 0.02


UNEVEN = {"attention_in_multiplier": 0.7, "ssm_out_multiplier": 0.3, "embedding_multiplier": 5.6}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert-roberta", {}),
        ("bert-xlm-roberta", {"pad_token_id": 0}),
        ("bert-reranker", {"num_labels": 3}),
        ("falcon-h1", UNEVEN | {"mlp_bias": True, "tie_word_embeddings": False}),
        ("falcon-h1", UNEVEN | {"tie_word_embeddings": True}),
    ],
)
@torch.no_grad()
def test_a_model_that_gguf_holds_in_another_form(name, settings, tmp_path):
    model, sample = saved_dense(name, tmp_path, **settings)
    quantize(tmp_path / "dense", out := tmp_path / "out.gguf", Recipe("gguf", type="F32"))
    wanted = sample.run(model)
    assert sample.error(sample.load(out), wanted) < 1e-4
    if name == "bert-reranker":
        assert len(read_header(out).metadata["bert.classifier.output_labels"]) == 3
    else:
        assert relative_error(sample.in_llama_cpp(out), wanted[0]) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "targets"), [("bert-roberta", ["query", "value"]), ("falcon-h1", ["k_proj", "in_proj", "down_proj"])]
)
@torch.no_grad()
def test_an_adapter_follows_its_base_into_the_other_form(name, targets, tmp_path):
    model, sample = saved_dense(name, tmp_path)
    before = sample.run(model)[0]
    model = get_peft_model(model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    quantize(tmp_path / "dense", out := tmp_path / "out.gguf", Recipe("gguf", type="F32"))
    convert(tmp_path / "adapter", lora := tmp_path / "lora.gguf", "gguf", base=tmp_path / "dense")
    assert relative_error(sample.in_llama_cpp(out, lora) - before, sample.run(model)[0] - before) < 0.02


@pytest.mark.slow
def test_an_embedding_model_keeps_its_pooling(tmp_path, caplog):
    def write(**settings):
        (tmp_path / "dense" / "1_Pooling" / "config.json").write_text(json.dumps(settings))
        quantize(tmp_path / "dense", tmp_path / "out.gguf", Recipe("gguf", type="F16"), force=True)
        return read_header(tmp_path / "out.gguf").metadata["bert.pooling_type"]

    saved_dense("bert", tmp_path)
    folders = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in folders.items()]
    (tmp_path / "dense" / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "dense" / "1_Pooling").mkdir()
    assert write(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False) == gguf.PoolingType.CLS
    assert write(pooling_mode="mean") == gguf.PoolingType.MEAN
    assert "lacks the model's 'Dense' module" in caplog.text
    with pytest.raises(CheckpointError, match="pools by 'max_tokens'"):
        write(pooling_mode_max_tokens=True)


@pytest.mark.slow
def test_a_gguf_source_keeps_its_name(tmp_path):
    source = Sample(sample_folder("llama", CASES["llama"])).file
    quantize(source, tmp_path / "out.gguf", Recipe("gguf", type="F16"))
    before, after = read_header(source).metadata, read_header(tmp_path / "out.gguf").metadata
    assert (after["general.name"], after["general.size_label"]) == (
        before["general.name"],
        before["general.size_label"],
    )
