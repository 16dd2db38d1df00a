"""Canaries for what qx uses of transformers and PEFT beyond their public interface.

The functions that qx wraps need none of their own: importing it fails if one is gone.
"""

import importlib
import inspect
import pkgutil

import peft
import pytest
from transformers import PreTrainedModel
from transformers.integrations import moe

import qx.transformers
from qx import QxConfig
from qx.seams import SeamError
from qx.transformers import patches
from qx.transformers.view import WeightView
from tests.transformers.helpers import GPTQ, MOE, ROUND, dense_twin, load, tiny_dense

READ = (
    "transformers.integrations.moe._default_apply_gate",
    "transformers.distributed.tensor_parallel._AllReduceBackward",
    "transformers.distributed.tensor_parallel._AllReduceForward",
    "transformers.PreTrainedModel._keys_to_ignore_on_load_missing",
    "transformers.PreTrainedModel._keys_to_ignore_on_load_unexpected",
    "transformers.PreTrainedModel._hf_peft_config_loaded",
)
# Attributes that qx sets, and the module that must go on reading each.
WRITTEN = {
    "_is_hf_initialized": "transformers.initialization",
    "_weight_conversions": "transformers.core_model_loading",
    "_hf_quantized_needs_local_tp": "transformers.distributed.tensor_parallel",
}


@pytest.mark.parametrize("name", READ)
def test_a_private_name_is_still_there(name):
    owner, _, attribute = name.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner), attribute)


@pytest.mark.parametrize(("attribute", "module"), WRITTEN.items())
def test_a_private_attribute_is_still_read(attribute, module):
    assert attribute in inspect.getsource(importlib.import_module(module))


def test_a_function_that_is_gone_stops_the_import(monkeypatch):
    monkeypatch.delattr(PreTrainedModel, "from_pretrained")
    monkeypatch.setattr(patches, "install", patches.install.__wrapped__)
    with pytest.raises(SeamError, match=r"supports transformers 5\.17.*PreTrainedModel\.from_pretrained"):
        importlib.reload(qx.transformers)


def test_a_private_name_that_is_gone_stops_the_load(monkeypatch):
    load(MOE)  # the model's own module needs the name too, as it is imported
    monkeypatch.delattr(moe, "_default_apply_gate")
    with pytest.raises(SeamError, match=r"supports transformers .*_default_apply_gate"):
        load(MOE)


def test_random_values_over_a_packed_weight_stop_the_load(monkeypatch, tmp_path):
    tiny_dense(tmp_path, "gpt2")
    monkeypatch.setattr(WeightView, "_is_hf_initialized", False)
    with pytest.raises(SeamError, match=r"wrote over transformer\."):
        load(tmp_path, settings=QxConfig(**ROUND))


def test_a_peft_function_that_is_gone_stops_only_packed_models(monkeypatch):
    model = load(GPTQ)
    tuner = peft.tuners.tuners_utils.BaseTuner
    monkeypatch.setattr(tuner, "inject_adapter", tuner.inject_adapter)  # so that it is put back
    monkeypatch.delattr("peft.utils.transformers_weight_conversion.get_model_conversion_mapping")
    monkeypatch.setattr(patches, "PEFT", patches.PEFT[1:])  # one that has not been installed yet
    patches.install_for_models.__wrapped__()
    monkeypatch.setattr(
        "peft.utils.transformers_weight_conversion.get_model_conversion_mapping", lambda *_: [], raising=False
    )
    config = peft.LoraConfig(target_modules=["q_proj"])
    assert peft.get_peft_model(dense_twin(model), config).get_nb_trainable_parameters()[0]
    with pytest.raises(SeamError, match=r"supports peft .*get_model_conversion_mapping"):
        peft.get_peft_model(model, config)
