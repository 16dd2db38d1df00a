"""ModelOpt's float formats. One checkpoint may mix them, so each module's tensors say which it has:

weight  weight_scale            weight_scale_2
float8  one, or one an output                    FP8
float8  [N / b, 1, K / b, 1]                     FP8 in square blocks
float8  uint8 E8M0 [N, K / 32]                   MXFP8
uint8   uint8 E8M0 [N, K / 32]                   MXFP4
uint8   float8 [N, K / g]       one value        NVFP4; g is 16, or 32 beside FP8 activations
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from quant_methods.checkpoint.settings import Settings
from quant_methods.formats.reader import Tensors
from quant_methods.formats.scaled import FP8, MXFP4, MXFP8, NVFP4, ScaledFormat, ScaledWeight

ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
    *("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "nvfp4_awq", "mixed_precision"),
)


def read_modules(names: Iterable[str], tensors: Tensors, settings: Settings) -> Iterator[ScaledWeight]:
    by_layer = settings.sections("quantized_layers")
    for name in names:
        yield ScaledWeight(name, tensors, _scaled_format(name, tensors, _entry_of(name, by_layer) or settings))


def _entry_of(name: str, by_layer: dict[str, Settings]) -> Settings | None:
    """A module's own entry, or that of the experts that it is one of."""
    while name and name not in by_layer:
        name = name.rpartition(".")[0]
    return by_layer.get(name)


def _scaled_format(name: str, tensors: Tensors, settings: Settings) -> ScaledFormat:
    codes, scale = tensors[f"{name}.weight"], tensors.get(f"{name}.weight_scale")
    algorithm, size = settings.get("quant_algo", ""), max(settings.get("group_size", 0), 0)
    has_exponents = scale is not None and scale.dtype in ("uint8", "float8_e8m0fnu")
    scale_shape = scale.shape if scale else ()
    if codes.dtype == "uint8":
        if has_exponents and "nvfp4" not in algorithm and f"{name}.weight_scale_2" not in tensors:
            return MXFP4
        group_size = size or (32 if algorithm == "w4a8_nvfp4_fp8" else 16)
        return replace(NVFP4, block=(1, group_size), global_scale="weight_scale_2")
    if has_exponents:
        return MXFP8
    if len(scale_shape) == 4 or (algorithm == "fp8_pb_wo" and len(scale_shape) == 2):
        return replace(FP8, block=(size or 128, size or 128))
    return FP8
