"""The shape that each weight has in the dense architecture.

An engine takes its slice of a weight without checking the whole, so one that is too large would load silently. And
EXL3 pads its matrices, so that only the architecture knows their true size.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any, TypedDict

import torch

from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.names import common_name
from quant_methods.families.storage import storage_of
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
    nested: dict[str, str]  # where a classifier holds the parts of the bare encoder that is stored
    absent: list[str]  # tensors of the architecture that the checkpoint does not have under that name


def dense_shapes(
    config: dict[str, Any], weights: Mapping[str, StoredWeight], tensors: Mapping[str, StoredTensor]
) -> DenseShapes:
    from transformers.pytorch_utils import Conv1D

    shapes = DenseShapes(sizes={}, transposed=[], regrouped={}, nested={}, absent=[])
    model = _meta_model(config)
    if model is None:
        return shapes
    # A checkpoint and its model may nest the same module differently.
    modules = {common_name(name): module for name, module in model.named_modules()}
    expert_downs = {
        name.rsplit(".", 2)[0]: down.mT if getattr(module, "is_transposed", storage_of(config).inputs_first) else down
        for name, module in modules.items()
        if name.endswith(".experts") and isinstance(down := getattr(module, "down_proj", None), torch.Tensor)
    }
    dense = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items() if name.endswith(".weight")}
    matrices: dict[str, StoredWeight | StoredTensor] = {**dense, **weights}
    _find_regrouped(modules, matrices, shapes)

    for name, stored in matrices.items():
        module = modules.get(common_name(name.removeprefix(f"{model.base_model_prefix}.")))
        module = modules.get(common_name(name), module)
        if isinstance(module, Conv1D):
            inputs, outputs = module.weight.shape
            if name not in weights:
                _check(name, stored, (inputs, outputs), shapes)
                continue
            shapes["transposed"].append(name)
        elif isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            outputs, inputs = module.weight.shape
        elif (expert := EXPERT.fullmatch(name)) and common_name(expert["layer"]) in expert_downs:
            _, hidden, width = expert_downs[common_name(expert["layer"])].shape
            outputs, inputs = (hidden, width) if expert["projection"] in ("down_proj", "w2") else (width, hidden)
            outputs *= 2 if expert["projection"] == "gate_up_proj" else 1
        else:
            continue
        _check(name, stored, (outputs, inputs), shapes)
        if (bias := tensors.get(f"{name}.bias")) and bias.shape not in ((outputs,), stored.shape[:1]):
            raise CheckpointError(f"{bias.name} is {list(bias.shape)}, but the config makes it [{outputs}]")

    if type(model).__name__.endswith("ForSequenceClassification"):
        shapes["nested"] = {name: f"{model.base_model_prefix}.{name}" for name, _ in model.base_model.named_children()}
    present = {*tensors, *(f"{name}.weight" for name in (*weights, *shapes["regrouped"]))}
    known = {common_name(prefix + name) for name in present for prefix in ("", f"{model.base_model_prefix}.")}
    shapes["absent"] = [name for name, p in model.named_parameters() if common_name(name) not in known and p.ndim < 3]
    shapes["absent"] += _absent_experts(present, {layer: len(down) for layer, down in expert_downs.items()})
    return shapes


def _meta_model(config: dict[str, Any]) -> Any:
    """None for an architecture that only the engine or remote code defines."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    # By name, since the engines register configs of their own with the auto classes.
    names = [
        *(config.get("architectures") or ())[:1],
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.get("model_type", "")),
    ]
    for name in names:
        model_class = getattr(transformers, str(name), None)
        config_class: Any = getattr(model_class, "config_class", None)
        if config_class and config_class.model_type == config.get("model_type"):
            with torch.device("meta"):
                return model_class._from_config(config_class.from_dict(copy.deepcopy(config)))  # type: ignore[union-attr]
    return None


def _find_regrouped(
    modules: Mapping[str, torch.nn.Module], matrices: Mapping[str, StoredWeight | StoredTensor], shapes: DenseShapes
) -> None:
    spelled = {common_name(name): name for name in matrices}
    linear = {name: (m.out_features, m.in_features) for name, m in modules.items() if isinstance(m, torch.nn.Linear)}
    for name, (_, inputs) in linear.items():
        runs = find_pieces(name, linear, spelled.__contains__)
        if not runs or runs[0].source == name:
            continue
        runs = [run._replace(source=spelled[run.source]) for run in runs]
        parent = runs[0].source.rpartition(".")[0]
        shapes["regrouped"][f"{parent}.{name.rpartition('.')[2]}"] = runs
        for source, _, _, outputs in runs:
            _check(source, matrices[source], (outputs, inputs), shapes)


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
    kinds = {(match["experts"], match["projection"], counts.get(common_name(match["layer"]), 0)) for match in found}
    wanted = {
        f"{experts}.{index}.{projection}.weight" for experts, projection, count in kinds for index in range(count)
    }
    return sorted(wanted - present)
