"""`qx quantize` and `qx dequantize` are right for every type of the installed transformers, or refuse it by name."""

import re
from dataclasses import replace

import pytest
from transformers.pytorch_utils import Conv1D

from quant_methods.errors import CheckpointError
from quant_methods.families.names import FUSED, is_multimodal
from quant_methods.families.storage import STORAGE, storage_of
from qx.transformers.experts import is_stacked, split
from qx.transformers.meta import fitting_model
from tests.models.conversions import Conversions
from tests.models.tiny import every_type

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::UserWarning")]

OVERRIDES = {"gemma3n_text": {"intermediate_size": 192}}  # or else its Hessians take a gigabyte
TYPES = {name: replace(tiny, overrides=tiny.overrides | OVERRIDES.get(name, {})) for name, tiny in every_type().items()}
# The limits that the manual states. Any other error is a fault.
REFUSALS = (
    r"cannot yet run \w+'s experts packed",
    r"cannot quantize the stacked experts of \w+",
    r"cannot quantize \S+, which",
    r"cannot merge into \S+, which transformers rearranges",
    r"changes model\.encoder\.language_model\S+experts\S+, but the model has no such tensor",  # they are tied
    r"\w+ does not run on text alone, so only the method rtn applies",
    r"\w+ has no (list of blocks with linear layers|linear layer that qx can quantize)",
)


@pytest.mark.parametrize("model_type", TYPES)
def test_it_is_right_or_refused_by_name(model_type, tmp_path):
    conversions = Conversions(TYPES[model_type], tmp_path)
    conversions.copy()
    for check in "gptq", "round_trip", "adapter_on_packed", "adapter_on_dense", "awq":
        try:
            getattr(conversions, check)()
        except (CheckpointError, ValueError) as error:
            if not re.search("|".join(REFUSALS), str(error)):
                raise
            assert check.startswith("adapter") or not (tmp_path / "gptq").exists()


@pytest.mark.parametrize("model_type", [name for name in TYPES if name in STORAGE or f"{name}_text" in STORAGE])
def test_the_table_of_types_agrees_with_the_model_class(model_type):
    config = TYPES[model_type].config().to_dict()
    storage, meta = storage_of(config), fitting_model(config, ())
    leaves = {name.rpartition(".")[2] for name, _ in meta.model.named_modules() if not is_multimodal(name)}
    assert storage.conv1d == any(isinstance(module, Conv1D) for module in meta.model.modules())
    assert storage.fused is None or set(storage.fused) == leaves & FUSED.keys()
    gate, _, down = meta.names.expert_projections
    for name, module in [item for item in meta.model.named_modules() if is_stacked(item[1])]:
        assert storage.stacked_experts != bool(meta.names.converted(f"{name}.0.{down}.weight"))
        assert storage.numbered_experts == (gate == "w1")
        assert storage.lora_inputs_first == getattr(module, "is_transposed", False)
        split(module, meta.names.expert_projections)
        assert (storage.inputs_first, storage.interleaved_gate) == (module.is_transposed, not module.is_concatenated)
