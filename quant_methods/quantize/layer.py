"""One matrix, by the recipe's method, as the format's tensors."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quant_methods.errors import CheckpointError
from quant_methods.families.names import HEAD
from quant_methods.formats.exl3 import MULTIPLIERS, exl3_tensors
from quant_methods.quantize.awq import round_clipped
from quant_methods.quantize.exl3 import quantize_exl3
from quant_methods.quantize.gptq import quantize_gptq
from quant_methods.quantize.hessian import DAMPING, Hessian, output_error
from quant_methods.quantize.layouts import module_tensors
from quant_methods.quantize.recipe import LayerReport, Recipe
from quant_methods.quantize.rtn import round_to_nearest
from quant_methods.quantize.schemes import Scheme
from quant_methods.weights.matrices import round_up

MEASURED_ROWS = 1024  # of a weight, to report its error


class QuantizedLayer(NamedTuple):
    tensors: dict[str, Tensor]  # by full name
    weight: Tensor  # what they decode to
    report: LayerReport


def quantize_layer(name: str, weight: Tensor, seen: Hessian | None, scheme: Scheme, recipe: Recipe) -> QuantizedLayer:
    hessian, damping, columns = seen.mean() if seen else None, DAMPING, weight.shape[1]
    if recipe.format == "exl3":
        seed = zlib.crc32(f"{recipe.seed} {name}".encode())
        coded, decoded, damping = quantize_exl3(weight, hessian, scheme.bits, recipe.exl3_codebook, seed)
        tensors = exl3_tensors(coded.trellis.transpose(0, 1), coded.suh, coded.svh, recipe.exl3_codebook)
    else:
        size = columns if scheme.group_size == -1 else scheme.group_size
        groups = torch.arange(columns, device=weight.device) // size
        if hessian is None:
            rounded = round_to_nearest(weight, scheme.bits, size, scheme.sym, name=f"{name}.weight")
        elif recipe.algorithm == "awq":
            rounded = round_clipped(weight, hessian, scheme.bits, size, scheme.sym)
        else:
            rounded, groups, damping = quantize_gptq(weight, hessian, scheme.bits, size, scheme.sym, scheme.act_order)
        decoded = (rounded.codes.float() - rounded.zeros[:, groups]) * rounded.scales[:, groups]
        tensors = module_tensors(recipe.format, rounded, groups, scheme)
    if not decoded.isfinite().all():
        raise CheckpointError(f"{name}.weight is too large for the float16 scales of {recipe.format}")

    note = ""
    if seen is None and recipe.algorithm != "rtn":
        note = "saw no tokens, so it was rounded without calibration"
    elif damping != DAMPING:
        note = f"has a singular Hessian, so its damping was raised to {damping:g}"
    elif seen and seen.tokens < columns:
        note = f"saw only {seen.tokens} tokens for {columns} inputs, so its Hessian rests on the damping"
    step = -(-len(weight) // MEASURED_ROWS)
    report = LayerReport(name, scheme.bits, output_error(weight[::step], decoded[::step], hessian), note)
    return QuantizedLayer({f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}, decoded, report)


def exl3_config(recipe: Recipe, schemes: Mapping[str, Scheme], shapes: Mapping[str, tuple[int, int]]) -> dict[str, Any]:
    """With the `tensor_storage` that gptqmodel needs, in its spelling and in exllamav3's."""
    codebook, storage = recipe.exl3_codebook, {}
    for name, scheme in schemes.items():
        rows, columns = (round_up(width, 128) for width in shapes[name])
        listed = {"trellis": ("int16", [columns // 16, rows // 16, 16 * scheme.bits])}
        listed |= {"suh": ("float16", [columns]), "svh": ("float16", [rows])}
        entry: dict[str, Any] = {"quant_format": "exl3", "bits_per_weight": scheme.bits}
        if codebook in MULTIPLIERS:
            listed[codebook], entry[f"{codebook}_multiplier"] = ("int32", []), MULTIPLIERS[codebook]
        entry["stored_tensors"] = {
            f"{name}.{suffix}": {"shape": shape, "dtype": f"torch.{dtype}", "torch_dtype": dtype}
            for suffix, (dtype, shape) in listed.items()
        }
        storage[name] = entry
    return {
        **{"quant_method": "exl3", "bits": float(recipe.bits), "codebook": codebook, "out_scales": "always"},
        **({"head_bits": schemes[HEAD].bits, "lm_head": True} if HEAD in schemes else {}),
        "tensor_storage": storage,
    }
