"""float32 logits prove a reader but not the fast paths, so each distinct layer is also checked in 16 bits."""

import pytest
import torch

from quant_methods.kernels import cpu, ops, reference
from tests.corpus import corpus_folders, relative_error, stored_weights
from tests.kernels.contract import check_contract

FOLDERS = [folder for folder in corpus_folders() if folder.name != "dense-llama"]
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@pytest.mark.corpus
@each_folder
def test_every_distinct_layer_keeps_the_contract_on_each_instruction_set(folder, monkeypatch):
    distinct = {weight.layout: weight for weight in stored_weights(folder).values()}
    assert distinct
    for source in distinct.values():
        weight = source.load()
        dense = reference.dequantize(weight.data, weight.layout, torch.float32)
        for isa in range(len(cpu.ISAS)):
            monkeypatch.setattr(cpu, "isa", isa)
            check_contract(weight, dense)


@pytest.mark.corpus
@each_folder
def test_the_error_stays_in_the_budget_wherever_the_outliers_fall(folder, isa):
    """NF4 comes closest, as rounding its table spends a part of the budget."""
    weight = next(iter(stored_weights(folder).values())).load()
    dense = reference.dequantize(weight.data, weight.layout, torch.float32)
    for _ in range(50):
        x = torch.randn(8, dense.shape[1]).bfloat16()
        x[:, torch.randperm(dense.shape[1])[:3]] *= 60
        assert relative_error(ops.linear(x, weight.data, weight.layout), x.float() @ dense.T) < 0.01
