"""Which layers a checkpoint wants run on quantized activations."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.weights.canonical import Form

MODELOPT_ALGORITHMS = {"fp8": ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), "nvfp4": ("NVFP4",)}


def asks_for_quantized(settings: Mapping[str, Any], form: Form) -> bool:
    """Whether a quantization config gives all weights of this form activations of their own type and width."""
    if form.kind == "int" and form != Form("int", 8, None):
        return False
    if settings.get("quant_method") == "fp8":
        return form.kind == "fp8" and settings.get("activation_scheme", "dynamic") in ("dynamic", "static")
    if settings.get("quant_algo") in MODELOPT_ALGORITHMS.get(form.kind, ()):
        return True
    wanted = "int" if form.kind == "int" else "float", form.bits
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, Mapping)]
    inputs = [_number_type(group.get("input_activations")) for group in groups if _weight_type(group) == wanted]
    return set(inputs) == {wanted}


def input_divisor(checkpoint: Checkpoint, modules: Iterable[str | None]) -> Tensor | None:
    """NVFP4's global scale for the input that these modules share, as compressed-tensors stores it."""
    divisors = []
    for module in modules:
        if stored := checkpoint.tensors.get(f"{module}.input_global_scale"):
            divisors.append(stored.read().float().min())
        elif stored := checkpoint.tensors.get(f"{module}.input_scale"):  # ModelOpt's is the reciprocal
            divisors.append(1 / stored.read().float().max())
        else:
            return None
    smallest = torch.stack(divisors).min()
    return smallest if smallest.isfinite() and smallest > 0 else None


def _weight_type(group: Mapping[str, Any]) -> tuple[str, int] | None:
    return _number_type(group.get("weights"))


def _number_type(arguments: Mapping[str, Any] | None) -> tuple[str, int] | None:
    return (arguments.get("type", "int"), arguments.get("num_bits", 8)) if arguments else None
