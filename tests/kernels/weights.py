"""Random packed weights of every kind."""

from dataclasses import replace

import torch

from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import GRIDS, Dense, Grouped, RowTrellis, Trellis
from quant_methods.weights.packed import PackedWeight

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
NORMAL_QUANTILES = tuple((torch.special.ndtri(torch.linspace(0.03, 0.97, 16)) / 1.881).tolist())
EXL3 = {"input_scale_dtype": "float16", "input_hadamard": 128, "output_hadamard": 128, "output_scale_dtype": "float16"}


def kinds(rows=72, columns=512):
    """Parts by name. Trellises round `rows` up to 128."""
    padded = -(-rows // 128) * 128
    k_quant = {"scale_span": 8, "subscale_bits": 8}
    found = {f"affine{bits}": Grouped(rows, columns, bits, 32, zero=1 << bits - 1) for bits in range(1, 9)}
    found |= {f"zeros{bits}": Grouped(rows, columns, bits, 64, zero=None) for bits in range(2, 9)}
    found |= {
        "group16": Grouped(rows, columns, 6, 16, zero=32, scale_span=16, subscale_bits=8, subscale_base=-128),
        "group48": Grouped(rows, columns - 32, 4, 48, "bfloat16", zero=None),
        "group20": Grouped(rows, columns - 12, 4, 20, "float32", zero=None),
        "short-last-group": Grouped(rows, columns - 24, 4, 128, zero=8),
        "one-group": Grouped(rows, columns - 3, 8, columns - 3, "float32", zero=128),
        "minimum": Grouped(rows, columns, 5, 32, has_minimum=True),
        "subminimum": Grouped(rows, columns, 4, 32, has_minimum=True, **k_quant),
        "subminimum5": Grouped(rows, columns - 40, 5, 32, has_minimum=True, **k_quant),
        "narrow-subscales": Grouped(rows, columns, 2, 16, has_minimum=True, scale_span=16, subscale_bits=4),
        "ternary": Grouped(rows, columns, 2, 256, zero=1, ternary=True),
        "ragged": Grouped(rows, columns - 7, 3, 0, zero=None, ragged_groups=9),
        "mxfp4": Grouped(rows, columns, 4, 32, "float8_e8m0fnu", table=E2M1),
        "nvfp4": Part(Grouped(rows, columns, 4, 16, "float8_e4m3fn", table=E2M1), output_scale_dtype="float32"),
        "nf4": Grouped(rows, columns, 4, 64, "float32", table=NORMAL_QUANTILES),
        "e4m3": Grouped(rows, columns, 8, 128, "float32", table="float8_e4m3fn"),
        "e5m2": Grouped(rows, columns - 5, 8, columns, "bfloat16", table="float8_e5m2"),
        "act-order": Part(Grouped(rows, columns, 4, 32, zero=None), permuted=True),
        "rotations": Part(
            Grouped(rows, columns, 4, 128, zero=None), input_scale_dtype="float16", rotation_rounds=3, rotation_span=128
        ),
        "mix": Part(Grouped(rows, 384, 4, 32, zero=8), input_hadamard=32, mix_order=12, permuted=True),
        "wide-hadamard": Part(Grouped(rows, columns, 4, 32, zero=8), input_hadamard=columns & -columns),
        "row-trellis": Part(RowTrellis(rows, columns, 5), 0, columns - 9, "float16", input_hadamard=256),
        "padded-trellis": Part(Trellis(padded, columns, 8, "mul1"), 3, columns - 70, out_features=rows - 1, **EXL3),
    }
    found |= {
        name: Grouped(rows, columns, 8, 16 if "2_" in name else 32, table=name, scale_span=8, subscale_bits=4)
        for name in GRIDS
    }
    rates = [(2 * bits, "mul1") for bits in range(1, 9)] + [(3, "mul1"), (5, "mul1"), (7, "mul1")]
    rates += [(4, "3inst"), (10, "3inst"), (6, "mcg"), (8, "mcg"), (16, "mcg")]
    found |= {f"{book}-{half / 2:g}": Part(Trellis(padded, columns, half, book), **EXL3) for half, book in rates}
    found |= {dtype: Dense(rows, columns - 5, dtype) for dtype in ("float32", "bfloat16", "float16")}
    return {name: part if isinstance(part, Part) else Part(part) for name, part in found.items()}


def random_fields(part, seed=0):
    generator = torch.Generator().manual_seed(seed)
    matrix = part.matrix

    def integers(high, shape, low=0):
        return torch.randint(low, high, shape, generator=generator)

    def shuffled(count):
        return torch.randperm(count, generator=generator)

    def make(name, field):
        if name == "order":
            return shuffled(matrix.columns)
        if name == "groups":
            return integers(matrix.ragged_groups, field.shape).sort().values
        if name == "pairs":
            spans = field.shape[0] * matrix.columns // part.rotation_span
            return torch.stack([shuffled(part.rotation_span) for _ in range(spans)]).view(field.shape)
        if name == "mix":
            return integers(2, field.shape) * 2 - 1
        if name == "codes" and str(matrix.table).startswith("float8"):
            values = torch.randn(field.shape, generator=generator) * 10.0 ** integers(2, field.shape, -3)
            return values.to(getattr(torch, matrix.table)).view(torch.uint8)
        if field.dtype == "uint8":
            return integers(3 if field.packing == "base3" else 1 << min(field.bits, matrix.bits), field.shape)
        if field.dtype == "int16":
            return integers(1 << 15, field.shape, -(1 << 15))
        values = torch.rand(field.shape, generator=generator) + 0.5
        values *= 1 if field.dtype == "float8_e8m0fnu" else integers(2, field.shape) * 2 - 1
        small = name in ("scales", "minimums") and field.dtype != "float8_e4m3fn"
        return values * (2**-12 if small and getattr(matrix, "subscale_bits", 0) else 2**-6 if small else 1)

    return {name: make(name, field).to(getattr(torch, field.dtype)) for name, field in part.fields().items()}


def random_weight(part, seed=0):
    return PackedWeight.from_fields(part, random_fields(part, seed))


def resized(part, rows):
    return replace(part, matrix=replace(part.matrix, rows=rows), out_features=0)
