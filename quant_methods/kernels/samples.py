"""Random weights of the common formats, for checking and timing kernels without a download."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.matrices import E2M1, Dense, Field, Grouped, RowTrellis, Trellis
from quant_methods.weights.packed import PackedWeight

DISTINCT_ROWS = 128  # of a sample; further rows repeat them
_QUANTILES = tuple((torch.special.ndtri(torch.linspace(0.03, 0.97, 16, device="cpu")) / 1.881).tolist())


def _exl3(rows: int, columns: int) -> Part:
    matrix, dtype = Trellis(rows, columns, 8, "mul1"), "float16"
    return Part(matrix, input_scale_dtype=dtype, input_hadamard=128, output_hadamard=128, output_scale_dtype=dtype)


# One for each way of decoding, by rows and columns. Rows are a multiple of 128, and columns of 256.
SAMPLES: dict[str, Callable[[int, int], Part]] = {
    "4-bit g128": lambda n, k: Part(Grouped(n, k, 4, 128, zero=None)),
    "3-bit act-order": lambda n, k: Part(Grouped(n, k, 3, 32, zero=4), permuted=True),
    "Q4_K": lambda n, k: Part(Grouped(n, k, 4, 32, has_minimum=True, scale_span=8, subscale_bits=8)),
    "TQ1_0": lambda n, k: Part(Grouped(n, k, 2, 256, zero=1, ternary=True)),
    "IQ2_XS": lambda n, k: Part(Grouped(n, k, 8, 16, table="iq2_xs", scale_span=16, subscale_bits=4)),
    "NF4": lambda n, k: Part(Grouped(n, k, 4, 64, "float32", table=_QUANTILES)),
    "MXFP4": lambda n, k: Part(Grouped(n, k, 4, 32, "float8_e8m0fnu", table=E2M1)),
    "NVFP4": lambda n, k: Part(Grouped(n, k, 4, 16, "float8_e4m3fn", table=E2M1), output_scale_dtype="float32"),
    "FP8": lambda n, k: Part(Grouped(n, k, 8, 128, "float32", table="float8_e4m3fn")),
    "EXL3 4 bits": _exl3,
    "EXL3 embedding": lambda n, k: Part(RowTrellis(n, k, 5)),
    "dense": lambda n, k: Part(Dense(n, k, "bfloat16")),
}


def sample_weight(name: str, rows: int, columns: int, device: torch.device | str, seed: int = 0) -> PackedWeight:
    """A weight of one of SAMPLES. The state of torch's own generators is left alone."""
    part, generator = SAMPLES[name](DISTINCT_ROWS, columns), torch.Generator().manual_seed(seed)
    fields = {label: _random_field(part, label, field, generator) for label, field in part.fields().items()}
    block = PackedWeight.from_fields(part, fields)
    weight = PackedWeight.empty(
        Layout.of(replace(part, matrix=replace(part.matrix, rows=rows), out_features=0)), device
    )
    for label, field in part.fields().items():
        repeats = 1 if field.packing == "shared" else rows // DISTINCT_ROWS
        weight.section(label).copy_(block.section(label).to(device).repeat(repeats))
    return weight


def _random_field(part: Part, name: str, field: Field, generator: torch.Generator) -> Tensor:
    dtype = getattr(torch, field.dtype)
    if name == "order":
        return torch.randperm(field.shape[0], generator=generator, dtype=dtype)
    if name == "values":
        return torch.randn(field.shape, generator=generator).to(dtype)
    if name == "codes" and getattr(part.matrix, "table", None) == "float8_e4m3fn":
        return torch.randn(field.shape, generator=generator).to(torch.float8_e4m3fn).view(dtype)
    if dtype.is_floating_point:
        size = 2**-10 if "subscales" in part.sections else 2**-4 if name == "scales" else 1
        return ((torch.rand(field.shape, generator=generator) + 0.5) * size).to(dtype)
    count = 3 if field.packing == "base3" else 1 << (field.bits or 16)
    return torch.randint(count, field.shape, generator=generator).to(dtype)
