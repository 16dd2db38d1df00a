"""Checkpoints that do not fit their model, and untidy ones that do."""

import re

import pytest
import torch

from quant_methods.errors import CheckpointError
from qx import QxConfig
from tests.corpus import relative_error
from tests.transformers.helpers import (
    GPTQ,
    MOE,
    ROUND,
    assert_same_bits,
    dense_twin,
    edited,
    load,
    logits,
    packed_names,
    saved_tensors,
    without,
)

UP = "model.layers.1.mlp.up_proj"
EXPERT = "model.layers.1.mlp.experts.2.down_proj"


def copied(source, target):
    return lambda tensors: tensors.update(
        {key.replace(source, target): value for key, value in tensors.items() if key.startswith(source)}
    )


def having(key, value):
    return lambda tensors: tensors.update({key: value})


FAULTS = {
    "missing packed tensor": (GPTQ, without(f"{UP}.scales"), f"{UP}.scales"),
    "missing module": (GPTQ, without(UP), UP),
    "missing expert": (MOE, without(EXPERT), EXPERT),
    "missing norm": (GPTQ, without("model.norm"), "model.norm.weight"),
    "missing head": (GPTQ, without("lm_head"), "lm_head.weight"),
    "unused module": (GPTQ, copied(UP, "model.layers.7.mlp.up_proj"), "model.layers.7.mlp.up_proj.qweight"),
    "unused expert": (MOE, copied(EXPERT, EXPERT.replace(".2.", ".99.")), "experts.99.down_proj.qweight"),
    "misshapen module": (GPTQ, copied("model.layers.1.self_attn.k_proj", UP), f"{UP}.qweight"),
    "misshapen norm": (GPTQ, having("model.norm.weight", torch.ones(3)), "model.norm.weight"),
    "bias that the model lacks": (GPTQ, having(f"{UP}.bias", torch.ones(512)), f"{UP}.bias"),
    "two names for a tensor": (GPTQ, copied("model.norm", "norm"), "norm.weight"),
}


@pytest.mark.parametrize(("source", "edit", "name"), FAULTS.values(), ids=FAULTS)
def test_a_tensor_that_does_not_fit_is_named(source, edit, name, tmp_path):
    with pytest.raises(CheckpointError, match=re.escape(name)):
        load(edited(source, tmp_path, edit))


def test_pickled_weights_are_refused(tmp_path):
    torch.save(saved_tensors(edited(GPTQ, tmp_path)), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"(?s)pytorch_model\.bin.*safetensors"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "awq"}, "awq"),
        ({"bits": 4}, "format"),
        ({"format": "gptq", "bits": 9}, "bits"),
        ({"format": "gptq", "group_size": 0}, "group_size"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        QxConfig(**options)


def test_a_quantized_checkpoint_is_not_rounded_again():
    with pytest.raises(CheckpointError, match="quantized already"):
        load(GPTQ, settings=QxConfig(**ROUND))


@pytest.mark.parametrize(("key", "name"), [("fsdp_size", "FSDP"), ("pp_size", "pipeline")])
def test_other_kinds_of_parallelism_are_refused_by_name(key, name):
    with pytest.raises(NotImplementedError, match=name):
        load(GPTQ, distributed_config={key: 2})


def test_harmless_extras_load_and_save(tmp_path):
    def add_extras(tensors):
        tensors[f"{UP}.bias"] = torch.zeros(512, dtype=torch.float16)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)

    model = load(edited(GPTQ, tmp_path / "source", add_extras))
    assert torch.equal(logits(model), logits(load(GPTQ)))
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(saved_tensors(tmp_path / "saved"), saved_tensors(tmp_path / "source"))


def made_dense(model, *prefixes):
    def edit(tensors):
        for name in packed_names(model):
            if name.startswith(prefixes):
                without(f"{name}.")(tensors)
                tensors[f"{name}.weight"] = model.get_submodule(name).dequantize()

    return edit


@pytest.mark.parametrize(
    "prefixes",
    [
        ["model.layers.0.mlp.experts"],
        ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"],
        [EXPERT, "model.layers.0.self_attn.k_proj"],
    ],
    ids=["one layer's experts", "all experts", "single modules"],
)
def test_the_tensors_decide_which_modules_are_packed(prefixes, tmp_path):
    whole = load(MOE)
    model = load(edited(MOE, tmp_path / "source", made_dense(whole, *prefixes)))
    assert relative_error(logits(model), logits(whole)) < 1e-5
    assert relative_error(logits(dense_twin(model)), logits(whole)) < 1e-5
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(saved_tensors(tmp_path / "saved"), saved_tensors(tmp_path / "source"))


def test_a_stored_head_wins_over_the_tie_flag(tmp_path):
    model = load("gguf-lora")
    model.save_pretrained(tmp_path / "untied")
    flagged = load(edited(tmp_path / "untied", tmp_path / "flagged", tie_word_embeddings=True))
    flagged.tie_weights()
    assert torch.equal(logits(flagged), logits(model))
