"""Turns a LoRA that addresses transformers' stacked experts into the same LoRA on each expert's own modules."""

from __future__ import annotations

import copy
import re
from typing import Any

from torch import Tensor, nn

from quant_methods.errors import CheckpointError
from qx.transformers.experts import SplitExperts

_STACKED_KEY = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)*\.lora_A\.weight")


def retarget(config: Any, model: nn.Module) -> None:
    """Move stacked parameters from `target_parameters` to `target_modules`, with their ranks and alphas."""
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    wanted, replaced = set(), set()
    for name, experts in model.named_modules():
        if not isinstance(experts, SplitExperts):
            continue
        for stack in experts.stacks:
            key, projections = f"{name}.{stack.name}", stack.leaves
            targets = {target for target in config.target_parameters or () if f".{key}".endswith(f".{target}")}
            if not targets:
                continue
            replaced |= targets
            wanted |= {f"{name}.{index}.{leaf}" for index in range(experts.count) for leaf in projections}
            for patterns in config.rank_pattern, config.alpha_pattern:
                pattern = get_pattern_key(list(patterns), key)
                if pattern in patterns:
                    patterns[rf"{re.escape(name)}\.\d+\.(?:{'|'.join(projections)})"] = patterns[pattern]
    if not wanted:
        return

    def targeted(config: Any) -> set[str]:
        names = (name for name, _ in model.named_modules())
        return {name for name in names if config.target_modules and check_target_module_exists(config, name)}

    wanted |= targeted(config)
    config.target_parameters = set(config.target_parameters) - replaced
    # Bare names, as only those let PEFT load the saved adapter on the dense model.
    config.target_modules = {name.rpartition(".")[2] for name in wanted}
    unlimited = copy.copy(config)
    unlimited.exclude_modules = None
    config.exclude_modules = (targeted(unlimited) - wanted) or None


def unstack(tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """PEFT stacks A as [experts * rank, in] and B as [out, rank * experts]. Gate and up share an A."""
    tensors, modules = dict(tensors), dict(model.named_modules())
    for key in list(tensors):
        match = _STACKED_KEY.fullmatch(key)
        experts = modules.get(match[1]) if match else None
        if match is None or not isinstance(experts, SplitExperts):
            continue
        a, b = tensors.pop(key), tensors.pop(key.replace("lora_A", "lora_B"))
        if experts.is_transposed and "is_transposed" not in vars(experts):
            a, b = _transposed(a, b, experts.count)
        layers: dict[str, Any] = dict(experts.get_submodule("0").named_children())
        fitting = [
            stack
            for stack in experts.stacks
            if a.shape[1] == layers[stack.leaves[0]].in_features
            and len(b) == sum(layers[leaf].out_features for leaf in stack.leaves)
        ]
        if len(fitting) != 1 or len(a) % experts.count or b.shape[1] != len(a):
            raise CheckpointError(f"{key} {list(a.shape)} with B {list(b.shape)} fits no one projection of {match[1]}")
        a, b = a.unflatten(0, (experts.count, -1)), b.unflatten(1, (-1, experts.count))
        for index in range(experts.count):
            for leaf in fitting[0].leaves:
                prefix = f"base_model.model.{match[1]}.{index}.{leaf}"
                tensors[f"{prefix}.lora_A.weight"] = a[index].clone()
                tensors[f"{prefix}.lora_B.weight"] = b[experts.rows_of(fitting[0], leaf), :, index].contiguous()
    return tensors


def _transposed(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Llama 4's stacks are [in, out] and do not say so. PEFT then gives A the outputs, and B the inputs."""
    if len(a) % count or b.shape[1] != len(a):
        return a, b  # for the caller to refuse
    new_a = b.unflatten(1, (-1, count)).permute(2, 1, 0).flatten(0, 1)
    return new_a, a.unflatten(0, (count, -1)).permute(2, 1, 0).flatten(1)
