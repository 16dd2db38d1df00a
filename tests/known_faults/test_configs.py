"""Configs with a key too few or too many, which other loaders have refused."""

from dataclasses import replace

import pytest
import torch

from quant_methods.checkpoint import open_checkpoint
from quant_methods.formats import find_weights
from tests.corpus import corpus_folders
from tests.formats.helpers import sample


def first_weight(checkpoint):
    weights = find_weights(checkpoint)
    return list(weights), next(iter(weights.values())).load()


@pytest.mark.corpus
@pytest.mark.parametrize("folder", corpus_folders("gptq-[2348]bit*", "awq-gemm*", "exl3*"), ids=lambda f: f.name)
def test_any_one_key_but_the_method_may_be_absent_or_unknown(folder):
    whole = open_checkpoint(folder)
    names, wanted = first_weight(whole)
    for key in whole.quantization.keys() - {"quant_method", "rotation"}:  # no tensor tells of a rotation
        settings = {f"old_{name}" if name == key else name: value for name, value in whole.quantization.items()}
        found, weight = first_weight(replace(whole, quantization=settings))
        assert (found, weight.layout) == (names, wanted.layout) and torch.equal(weight.data, wanted.data), key


@pytest.mark.parametrize("actorder", ["static", "weight", False])
def test_an_act_order_that_moves_no_column_is_harmless_on_fp8(actorder):
    layer = sample("ct-fp8-block-partial")
    for group in layer.quantization["config_groups"].values():
        group["weights"]["actorder"] = actorder
    assert layer.error() < 1e-6
