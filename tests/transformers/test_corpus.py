"""Checkpoints that the formats' own tools wrote, through the front door."""

import json

import pytest
import torch

from quant_methods.checkpoint import open_checkpoint
from tests.corpus import about, corpus_folders, expected, relative_error, tolerance
from tests.transformers.helpers import assert_same_bits, load, logits, packed_names, saved_tensors

pytestmark = [
    pytest.mark.corpus,
    pytest.mark.parametrize("folder", [f for f in corpus_folders() if f.name != "dense-llama"], ids=lambda f: f.name),
]


def test_logits_match_the_peers_weights_and_the_model_stays_packed(folder):
    model, values = load(folder), expected(folder)
    assert relative_error(logits(model, values["input_ids"]), values["logits"]) < tolerance(folder)
    assert packed_names(model)
    model.to(torch.bfloat16)
    on_disk = sum(file.stat().st_size for file in (*folder.glob("*.safetensors"), *folder.glob("*.gguf")))
    assert model.get_memory_footprint() < 1.1 * on_disk


def test_saving_gives_back_the_source_tensors(folder, tmp_path):
    model = load(folder, torch.bfloat16)
    model.save_pretrained(tmp_path)
    source = open_checkpoint(folder, about(folder).get("gguf_file"))
    if any(folder.glob("*.safetensors")):
        assert_same_bits(saved_tensors(tmp_path), saved_tensors(folder))
    else:
        assert_same_bits(saved_tensors(tmp_path), {key: tensor.read() for key, tensor in source.tensors.items()})
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == source.quantization
    values = expected(folder)
    assert relative_error(logits(load(tmp_path), values["input_ids"]), values["logits"]) < tolerance(folder)
