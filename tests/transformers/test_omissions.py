"""A new task head, an absent pooler, and layers that the caller cuts off."""

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from quant_methods.errors import CheckpointError
from qx import QxConfig
from tests.corpus import corpus_folder, relative_error
from tests.models.tiny import FAMILIES
from tests.transformers.helpers import (
    ARCHITECTURES,
    GGUF,
    GPTQ,
    IDS,
    MOE,
    ROUND,
    edited,
    load,
    logits,
    packed_names,
    without,
)


def opened(auto_class, path, **options):
    return auto_class.from_pretrained(path, quantization_config=QxConfig(), dtype=torch.float32, **options)


def rounded(family, folder):
    tiny = FAMILIES[family]
    tiny.build(folder / "dense")
    model = tiny.auto_class.from_pretrained(folder / "dense", quantization_config=QxConfig(**ROUND))
    model.save_pretrained(folder / "gptq")
    return model


@pytest.mark.parametrize(
    ("task", "path"),
    [
        ("SequenceClassification", corpus_folder(GPTQ)),
        ("TokenClassification", corpus_folder(MOE)),
        ("SequenceClassification", ARCHITECTURES / "qwen3.gguf"),
    ],
)
def test_a_new_head_is_initialised_reported_and_saved(task, path, tmp_path):
    auto_class = getattr(transformers, f"AutoModelFor{task}")
    model, report = opened(auto_class, path, num_labels=3, output_loading_info=True)
    assert set(report["missing_keys"]) == {f"score.{name}" for name, _ in model.score.named_parameters()}
    assert 0.5 < model.score.weight.std() / model.config.initializer_range < 1.5
    assert relative_error(model.model(IDS)[0], load(path).model(IDS)[0]) < 1e-6
    model.save_pretrained(tmp_path)
    assert relative_error(logits(opened(auto_class, tmp_path)), logits(model)) < 1e-6


def test_a_question_answerer_finds_its_base_under_another_name(tmp_path):
    auto_class, path = transformers.AutoModelForQuestionAnswering, ARCHITECTURES / "qwen3.gguf"
    model = opened(auto_class, path)
    assert relative_error(model.base_model(IDS)[0], load(path).model(IDS)[0]) < 1e-6
    model.save_pretrained(tmp_path)
    assert relative_error(opened(auto_class, tmp_path)(IDS).start_logits, model(IDS).start_logits) < 1e-6


def test_a_hole_stays_an_error(tmp_path):
    auto_class = AutoModelForSequenceClassification
    with pytest.raises(CheckpointError, match=r"lacks model\.norm\.weight"):
        opened(auto_class, edited(GPTQ, tmp_path / "base", without("model.norm.")))
    opened(auto_class, corpus_folder(GPTQ)).save_pretrained(tmp_path / "classifier")
    with pytest.raises(CheckpointError, match=r"lacks score\.weight"):
        opened(auto_class, edited(tmp_path / "classifier", tmp_path / "headless", without("score.")))
    with pytest.raises(CheckpointError, match=r"lacks lm_head\.weight"):
        load(tmp_path / "classifier")


def test_a_classifier_takes_other_labels_only_when_told_to(tmp_path):
    auto_class = AutoModelForSequenceClassification
    opened(auto_class, corpus_folder(GPTQ), num_labels=2).save_pretrained(tmp_path)
    with pytest.raises((RuntimeError, CheckpointError), match=r"ignore_mismatched_sizes|score\.weight"):
        opened(auto_class, tmp_path, num_labels=5)
    assert logits(opened(auto_class, tmp_path, num_labels=5, ignore_mismatched_sizes=True)).shape == (1, 5)


def test_bert_without_a_pooler_has_none_unless_a_head_needs_one(tmp_path):
    masked = rounded("bert", tmp_path)
    output = opened(AutoModel, tmp_path / "gptq")(IDS)
    assert output.pooler_output is None
    assert relative_error(output.last_hidden_state, masked.bert(IDS).last_hidden_state) < 1e-6
    _, report = opened(AutoModelForSequenceClassification, tmp_path / "gptq", output_loading_info=True)
    assert {"bert.pooler.dense.weight", "classifier.weight"} <= set(report["missing_keys"])


def test_a_tower_needs_no_pooling_head(tmp_path):
    tiny, whole = FAMILIES["gemma3"], rounded("gemma3", tmp_path)

    def drop_head(tensors):
        heads = [tensors.pop(key) for key in list(tensors) if ".head." in key]
        assert heads

    model = opened(tiny.auto_class, edited(tmp_path / "gptq", tmp_path / "headless", drop_head))
    assert model.config.vision_config.vision_use_head is False
    assert relative_error(tiny.run(model), tiny.run(whole)) < 1e-6


@pytest.mark.parametrize("path", [MOE, GGUF, ARCHITECTURES / "gemma2.gguf", ARCHITECTURES / "gpt2.gguf"], ids=str)
def test_the_caller_may_cut_off_layers(path, tmp_path):
    load(path).dequantize().save_pretrained(tmp_path / "dense")
    assert AutoConfig.from_pretrained(tmp_path / "dense").num_hidden_layers > 1
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", num_hidden_layers=1)
    model = load(path, num_hidden_layers=1)
    assert packed_names(model)
    assert relative_error(logits(model), logits(stock)) < 1e-4
    model.save_pretrained(tmp_path / "cut")
    assert relative_error(logits(load(tmp_path / "cut")), logits(stock)) < 1e-4


def test_a_config_may_cut_the_language_part_of_a_vision_model(tmp_path):
    tiny = FAMILIES["qwen3_5"]
    rounded("qwen3_5", tmp_path).dequantize().save_pretrained(tmp_path / "plain")
    config = AutoConfig.from_pretrained(tmp_path / "plain")
    config.text_config.num_hidden_layers = 1
    model = opened(tiny.auto_class, tmp_path / "gptq", config=config)
    assert model.config.text_config.layer_types == ["linear_attention"]
    stock = tiny.auto_class.from_pretrained(tmp_path / "plain", config=config)
    assert relative_error(model(IDS, use_cache=False).logits, stock(IDS, use_cache=False).logits) < 1e-4


def test_a_checkpoint_whose_own_config_is_too_short_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"layers\.1\..* are unused"):
        load(edited(GPTQ, tmp_path, num_hidden_layers=1))
