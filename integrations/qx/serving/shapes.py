"""The shape that each weight has in the dense architecture.

An engine takes its slice of a weight without checking the whole, so one that is too large would load silently. And
EXL3 pads its matrices, so that only the architecture knows their true size.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypedDict

import torch

from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.matrices import round_up
from qx.fusions import RowRange, find_pieces

EXPERT = re.compile(
    r"(?P<experts>(?P<layer>.+)\.\w+\.experts)\.\d+\.(?P<projection>(gate|up|gate_up|down)_proj|w[123])"
)


class DenseShapes(TypedDict):
    sizes: dict[str, tuple[int, int]]  # outputs and inputs, of the modules that their writer padded
    transposed: list[str]  # modules whose dense weight is stored as [inputs, outputs]
    regrouped: dict[str, list[RowRange[str]]]  # modules that the checkpoint fuses or splits differently
    absent: list[str]  # tensors of the architecture that the checkpoint does not have under that name


def dense_shapes(
    config: dict[str, Any], weights: Mapping[str, StoredWeight], tensors: Mapping[str, StoredTensor]
) -> DenseShapes:
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
    from transformers.pytorch_utils import Conv1D

    shapes = DenseShapes(sizes={}, transposed=[], regrouped={}, absent=[])
    model_type = config.get("model_type", "")
    if model_type not in CONFIG_MAPPING or CONFIG_MAPPING[model_type] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return shapes  # an architecture that only the engine or remote code defines
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(CONFIG_MAPPING[model_type].from_dict(dict(config)))
    modules = dict(model.named_modules())
    parameters = dict(model.named_parameters())
    expert_downs = {
        name.rsplit(".", 2)[0]: down.mT if getattr(module, "is_transposed", False) else down
        for name, module in modules.items()
        if name.endswith(".experts") and (down := parameters.get(f"{name}.down_proj")) is not None
    }

    present = {*tensors, *(f"{name}.weight" for name in weights)}

    linear = {name: (m.out_features, m.in_features) for name, m in modules.items() if isinstance(m, torch.nn.Linear)}
    for name, (_, inputs) in linear.items():
        runs = find_pieces(name, linear, lambda source: f"{source}.weight" in present)
        if runs and runs[0].source != name:
            shapes["regrouped"][name] = runs
            for source, _, _, outputs in runs:
                _check(source, weights.get(source) or tensors[f"{source}.weight"], (outputs, inputs), shapes)
    present |= {f"{name}.weight" for name in shapes["regrouped"]}

    dense = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items() if name.endswith(".weight")}
    matrices: dict[str, StoredWeight | StoredTensor] = {**dense, **weights}
    for name, stored in matrices.items():
        module = modules.get(name, modules.get(f"{model.base_model_prefix}.{name}"))
        if isinstance(module, Conv1D):
            inputs, outputs = module.weight.shape
            if name not in weights:
                _check(name, stored, (inputs, outputs), shapes)
                continue
            shapes["transposed"].append(name)
        elif isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            outputs, inputs = module.weight.shape
        elif (expert := EXPERT.fullmatch(name)) and expert["layer"] in expert_downs:
            _, hidden, width = expert_downs[expert["layer"]].shape
            outputs, inputs = (hidden, width) if expert["projection"] in ("down_proj", "w2") else (width, hidden)
            outputs *= 2 if expert["projection"] == "gate_up_proj" else 1
        else:
            continue
        _check(name, stored, (outputs, inputs), shapes)
        if (bias := tensors.get(f"{name}.bias")) and bias.shape not in ((outputs,), stored.shape[:1]):
            raise CheckpointError(f"{bias.name} is {list(bias.shape)}, but the config makes it [{outputs}]")

    present |= {f"{model.base_model_prefix}.{name}" for name in present}
    shapes["absent"] = [name for name, p in parameters.items() if name not in present and p.ndim < 3]
    expert_counts = {layer: len(down) for layer, down in expert_downs.items()}
    shapes["absent"] += _absent_experts(present, expert_counts)
    return shapes


def _check(name: str, stored: StoredWeight | StoredTensor, size: tuple[int, int], shapes: DenseShapes) -> None:
    """Refuse a matrix of another size, or note the true size of a padded one."""
    if stored.shape == size:
        return
    if stored.shape != tuple(round_up(length, getattr(stored, "padding", 1)) for length in size):
        raise CheckpointError(f"{name} is {list(stored.shape)}, but the config makes it {list(size)}")
    shapes["sizes"][name] = size


def _absent_experts(present: set[str], counts: Mapping[str, int]) -> list[str]:
    """Projections that some of a layer's experts have and others lack."""
    found = filter(None, (EXPERT.fullmatch(name.removesuffix(".weight")) for name in present))
    kinds = {(match["experts"], match["projection"], counts.get(match["layer"], 0)) for match in found}
    wanted = {
        f"{experts}.{index}.{projection}.weight" for experts, projection, count in kinds for index in range(count)
    }
    return sorted(wanted - present)
