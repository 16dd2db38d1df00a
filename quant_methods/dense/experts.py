"""A layer's experts as one stacked tensor or as a module each, and the way from either to the other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from quant_methods.checkpoint.tensors import StoredTensor, transposed
from quant_methods.dense import views
from quant_methods.dense.views import Tensors
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EXPERT_KEY, EXPERT_PROJECTIONS, MIXTRAL_NAMES

GATE, UP, DOWN = EXPERT_PROJECTIONS
GATE_UP = "gate_up_proj"


@dataclass(frozen=True)
class Stacking:
    """How a model holds its experts. `families.storage.Storage` explains the fields."""

    inputs_first: bool = False
    lora_inputs_first: bool = False
    interleaved: bool = False


def unstacked(key: str, stack: StoredTensor, stacking: Stacking) -> Tensors:
    """A matrix [out, in] for each expert and projection. Gate and up stay together only if their rows alternate."""
    if len(stack.shape) != 3:
        raise CheckpointError(f"{stack} has the wrong shape for a stack of experts")
    parent, _, projection = key.rpartition(".")
    result: Tensors = {}
    for index in range(stack.shape[0]):
        matrix = views.slab(stack, index)
        result[f"{parent}.{index}.{projection}.weight"] = transposed(matrix) if stacking.inputs_first else matrix
    return result if stacking.interleaved else separated(result, {parent: EXPERT_PROJECTIONS})


def separated(tensors: Tensors, namings: Mapping[str, tuple[str, str, str]]) -> Tensors:
    """The experts of these modules with gate and up apart, under the given names for gate, up and down."""
    result: Tensors = {}
    for key, tensor in tensors.items():
        match = EXPERT_KEY.fullmatch(key)
        if not match or match["experts"] not in namings:
            result[key] = tensor
            continue
        spelled = dict(zip(EXPERT_PROJECTIONS, namings[match["experts"]], strict=True))
        projection = MIXTRAL_NAMES.get(match["projection"], match["projection"])
        parts = (
            dict(zip((GATE, UP), views.halves(tensor), strict=True)) if projection == GATE_UP else {projection: tensor}
        )
        for name, part in parts.items():
            new = f"{match['experts']}.{match['index']}.{spelled.get(name, name)}.{match['kind']}"
            if result.setdefault(new, part) is not part:
                raise CheckpointError(f"the checkpoint has both {result[new].name} and {part.name}")
    return result


def stacked(tensors: Tensors, stackings: Mapping[str, Stacking]) -> Tensors:
    """The experts of these modules in the model's own stacks."""
    result: Tensors = {}
    found: dict[tuple[str, str], dict[int, Tensors]] = {}
    for key, tensor in tensors.items():
        match = EXPERT_KEY.fullmatch(key)
        if not match or match["experts"] not in stackings or match["kind"] not in ("weight", "bias"):
            result[key] = tensor
            continue
        projections = found.setdefault((match["experts"], match["kind"]), {}).setdefault(int(match["index"]), {})
        projection = MIXTRAL_NAMES.get(match["projection"], match["projection"])
        if projections.setdefault(projection, tensor) is not tensor:
            raise CheckpointError(f"the checkpoint has both {projections[projection].name} and {tensor.name}")
    for (parent, kind), by_index in found.items():
        stacking = stackings[parent]
        fused = {index: _fused(parent, projections, stacking) for index, projections in by_index.items()}
        for projection in sorted({projection for projections in fused.values() for projection in projections}):
            name = f"{parent}.{projection}" + ("_bias" if kind == "bias" else "")
            if name in result:
                raise CheckpointError(f"the checkpoint has both {name} and tensors for single experts of it")
            missing = [index for index in range(len(fused)) if projection not in fused.get(index, ())]
            if missing:
                raise CheckpointError(f"the checkpoint has no expert {missing[0]} of {name}")
            stack = views.stacked(name, [fused[index][projection] for index in range(len(fused))])
            result[name] = views.transposed_slabs(stack) if stacking.inputs_first and kind == "weight" else stack
    return result


def _fused(parent: str, projections: Tensors, stacking: Stacking) -> Tensors:
    if GATE not in projections or UP not in projections or GATE_UP in projections:
        return projections
    rest = dict(projections)
    name, gate, up = f"{parent}.{GATE_UP}", rest.pop(GATE), rest.pop(UP)
    rest[GATE_UP] = views.interleaved(name, gate, up) if stacking.interleaved else views.concatenated(name, [gate, up])
    return rest
