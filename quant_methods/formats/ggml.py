"""ggml's block types, as the tensor `<module>.<type name>`: uint8 [outputs, bytes a row].

A GGUF file is opened into such tensors, and a model that came from one is saved as them. `<module>.scale`, one
float32, multiplies the whole matrix: llama.cpp's converter writes it beside FP8 and NVFP4.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from quant_methods.checkpoint.gguf.types import BLOCK_TYPES
from quant_methods.checkpoint.tensors import from_bits
from quant_methods.errors import CheckpointError
from quant_methods.formats.bitfields import Flipped, Joined, Merged, ParitySigns, Picks, Place, Runs, Trits
from quant_methods.formats.bits import as_bytes
from quant_methods.formats.reader import Arrays, Blocks, Reader, Tensors, check_finite
from quant_methods.weights.layout import Part, grouped_part
from quant_methods.weights.matrices import E2M1, IQ4, STRIP, Grouped, ceil_div

if TYPE_CHECKING:
    from quant_methods.formats.repacking import Moves
    from quant_methods.weights.packed import PackedWeight

TYPES = {block.name: block for block in BLOCK_TYPES.values()}
FLOAT_FIELDS = ("scales", "minimums")
FP8 = "f8_e4m3"  # bare codes, with no scale in its blocks


class Spec(NamedTuple):
    matrix: dict[str, Any]  # arguments of Grouped
    places: dict[str, Place]  # of each field in a block


def _simple(bits: int, group_size: int, places: dict[str, Place], **matrix: Any) -> Spec:
    return Spec({"bits": bits, "group_size": group_size, "has_minimum": "minimums" in places, **matrix}, places)


def _two_level(bits: int, group_size: int, subscale_bits: int, places: dict[str, Place], **matrix: Any) -> Spec:
    return _simple(bits, group_size, places, scale_span=256 // group_size, subscale_bits=subscale_bits, **matrix)


def _grid(name: str, group_size: int, step: float, **places: Place) -> Spec:
    """Every grid's sub-scale is a step times (s + 1/2)."""
    return _two_level(
        8, group_size, 4, {"scales": _half(0)} | places, table=name, subscale_step=step, subscale_base=step / 2
    )


def _half(start: int) -> Runs:
    return Runs(start, 2)


def _at(start: int, count: int, stride: int, *offsets: int) -> list[int]:
    """Bit positions: the offsets within each of `count` words of `stride` bytes, from the byte `start`."""
    return [8 * (start + stride * word) + offset for word in range(count) for offset in offsets]


def _six_bits(start: int, nibble: int) -> Place:
    """Q4_K's eight sub-scales or sub-minimums: four in a byte each, and four in a nibble and those bytes' top bits."""
    rest = Merged(Picks(_at(12, 4, 1, nibble), 4), Picks(_at(start, 4, 1, 6), 2, shift=4))
    return Joined(Picks(_at(start, 4, 1, 0), 6), rest, 4)


def _five_bits(start: int) -> Place:
    return Merged(Runs(start + 4, 16, 4, 16), Runs(start, 4, 1, shift=4))


_Q4_K_SCALES = {"scales": _half(0), "minimums": _half(2), "subscales": _six_bits(4, 0), "subminimums": _six_bits(8, 4)}
_ADDED_MINIMUM: dict[str, Place] = {"scales": _half(0), "minimums": Flipped(_half(2), 2)}
_SEVENS = (0, 7, 14, 21)

# fmt: off
SPECS = {
    FP8: Spec({}, {"codes": Runs(0, 1)}),
    "q1_0": _simple(1, 128, {"scales": _half(0), "codes": Runs(2, 16, 1)}, has_minimum=True),
    "q2_0": _simple(2, 64, {"scales": _half(0), "codes": Runs(2, 16, 2)}, zero=1),
    "q4_0": _simple(4, 32, {"scales": _half(0), "codes": Runs(2, 16, 4, 16)}, zero=8),
    "q4_1": _simple(4, 32, {**_ADDED_MINIMUM, "codes": Runs(4, 16, 4, 16)}),
    "q5_0": _simple(5, 32, {"scales": _half(0), "codes": _five_bits(2)}, zero=16),
    "q5_1": _simple(5, 32, {**_ADDED_MINIMUM, "codes": _five_bits(4)}),
    "q8_0": _simple(8, 32, {"scales": _half(0), "codes": Flipped(Runs(2, 32))}, zero=128),
    "q2_k": _two_level(2, 16, 4, {
        "subscales": Picks(_at(0, 16, 1, 0), 4),
        "subminimums": Picks(_at(0, 16, 1, 4), 4),
        "codes": Runs(16, 64, 2, 32),
        "scales": _half(80),
        "minimums": _half(82),
    }),
    "q3_k": _two_level(3, 16, 8, {
        "codes": Merged(Runs(32, 64, 2, 32), Runs(0, 32, 1, 32, shift=2)),
        "subscales": Merged(Runs(96, 8, 4, 8), Runs(104, 4, 2, 4, shift=4)),
        "scales": _half(108),
    }, zero=4, subscale_base=-32.0),
    "q4_k": _two_level(4, 32, 8, {**_Q4_K_SCALES, "codes": Runs(16, 128, 4, 32)}),
    "q5_k": _two_level(5, 32, 8, {**_Q4_K_SCALES, "codes": Merged(Runs(48, 128, 4, 32), Runs(16, 32, 1, 32, shift=4))}),
    "q6_k": _two_level(6, 16, 8, {
        "codes": Merged(Runs(0, 128, 4, 64), Runs(128, 64, 2, 32, shift=4)),
        "subscales": Flipped(Runs(192, 16)),
        "scales": _half(208),
    }, zero=32, subscale_base=-128.0),
    "tq1_0": _simple(2, 256, {
        "codes": Joined(Trits(0, 32, 5), Joined(Trits(32, 16, 5), Trits(48, 4, 4), 80), 160),
        "scales": _half(52),
    }, zero=1, ternary=True),
    "tq2_0": _simple(2, 256, {"codes": Runs(0, 64, 2, 32), "scales": _half(64)}, zero=1),
    "iq4_nl": _simple(4, 32, {"scales": _half(0), "codes": Runs(2, 16, 4, 16)}, table=IQ4),
    "iq4_xs": _two_level(4, 32, 8, {
        "scales": _half(0),
        "subscales": Merged(Runs(4, 4, 4), Runs(2, 2, 2, shift=4)),
        "codes": Runs(8, 128, 4, 16),
    }, table=IQ4, subscale_base=-32.0),
    "mxfp4": _simple(4, 32, {"scales": Runs(0, 1), "codes": Runs(1, 16, 4, 16)},
                     table=E2M1, scale_dtype="float8_e8m0fnu"),
    "nvfp4": _simple(4, 16, {"scales": Runs(0, 4), "codes": Runs(4, 32, 4, 8)},
                     table=E2M1, scale_dtype="float8_e4m3fn"),
    "iq1_s": _grid("iq1_s", 32, 2.0,
        codes=Runs(2, 32),
        high_codes=Merged(Picks(_at(34, 8, 2, 0, 3, 6, 9), 3), Picks(_at(34, 8, 2, 15, 15, 15, 15), 1, shift=3)),
        subscales=Picks(_at(34, 8, 2, 12), 3)),
    "iq1_m": _grid("iq1_s", 16, 2.0,
        codes=Runs(0, 32),
        high_codes=Runs(32, 16, 4),
        subscales=Picks(_at(48, 4, 2, 0, 3, 6, 9), 3),
        scales=Merged(Picks(_at(48, 2, 4, 12), 4), Picks(_at(50, 2, 4, 12), 4, shift=4))),
    "iq2_xxs": _grid("iq2_xxs", 32, 0.25,
        codes=Picks(_at(2, 8, 8, 0, 8, 16, 24), 8),
        signs=ParitySigns(Picks(_at(6, 8, 8, *_SEVENS), 7)),
        subscales=Picks(_at(6, 8, 8, 28), 4)),
    "iq2_xs": _grid("iq2_xs", 16, 0.25,
        codes=Picks(_at(2, 32, 2, 0), 8),
        high_codes=Picks(_at(2, 32, 2, 8), 1),
        signs=ParitySigns(Picks(_at(2, 32, 2, 9), 7)),
        subscales=Runs(66, 8, 4)),
    "iq2_s": _grid("iq2_s", 16, 0.25,
        codes=Runs(2, 32), signs=Runs(34, 32, 1), high_codes=Runs(66, 8, 2), subscales=Runs(74, 8, 4)),
    "iq3_xxs": _grid("iq3_xxs", 32, 0.5,
        codes=Runs(2, 64),
        signs=ParitySigns(Picks(_at(66, 8, 4, *_SEVENS), 7)),
        subscales=Picks(_at(66, 8, 4, 28), 4)),
    "iq3_s": _grid("iq3_s", 32, 2.0,
        codes=Runs(2, 64), high_codes=Runs(66, 8, 1), signs=Runs(74, 32, 1), subscales=Runs(106, 4, 4)),
}
# fmt: on


class GgmlWeight(Reader):
    def __init__(self, name: str, tensors: Tensors, type_name: str) -> None:
        super().__init__(name)
        self.block = TYPES[type_name]
        rows, nbytes = self.claim(tensors, type_name, ("uint8",), (None, None)).shape
        if nbytes % self.block.nbytes:
            raise self.misshapen(f"rows of whole blocks of {self.block.nbytes} bytes")
        self.shape = (rows, nbytes // self.block.nbytes * self.block.weights)
        self.format = f"GGUF {type_name.upper()}"
        if self.key("scale") in tensors:
            self.claim(tensors, "scale", ("float32",), (), (1,))
            self.keep("scale")
        if self.key("input_scale") in tensors:
            self.keep_activation_scales(tensors)

    def describe(self) -> Part:
        if self.block.name == FP8:
            return grouped_part(*self.shape, 8, self.shape[1], "float32", table="float8_e4m3fn")
        scale_dtype = "float32" if self.has("scale") else None
        return grouped_part(*self.shape, **SPECS[self.block.name].matrix, output_scale_dtype=scale_dtype)

    def load(self) -> PackedWeight:
        from quant_methods.weights.packed import PackedWeight

        moves = None if self.block.name == FP8 else _moves(self.block.name)
        if moves is None:
            return super().load()
        weight, tensor = PackedWeight.unfilled(self.layout), self.tensor(self.block.name)
        memory, sections = weight.data.numpy(), weight.part.sections
        for rows in self.row_blocks(weights=1 << 22):
            blocks = tensor.read_bits(rows).reshape(rows.stop - rows.start, -1, self.block.nbytes)
            first, last = rows.start // STRIP, ceil_div(rows.stop, STRIP)
            for name, field_moves in moves.items():
                field, offset = sections[name]
                strips = memory[offset + first * field.strip_nbytes : offset + last * field.strip_nbytes]
                field_moves.apply(blocks, strips)
                if name in FLOAT_FIELDS:
                    self._check(name, strips)
        if self.has("scale"):
            weight.write({"output_scales": from_bits(self._row_scales(), "float32")})
        self.read_kept()
        return weight

    def _row_scales(self) -> np.ndarray:
        scale = self.read("scale").view(np.float32) if self.has("scale") else 1
        return np.full(self.shape[0], scale, np.float32)

    def decode(self) -> Blocks:
        if self.block.name == FP8:
            yield 0, {"scales": self._row_scales()[:, None]}
        elif self.has("scale"):
            yield 0, {"output_scales": self._row_scales()}
        for rows in self.row_blocks():
            fields = _fields(self.block.name, self.tensor(self.block.name).read_bits(rows))
            for name, values in fields.items():
                self._check(name, values)
            yield rows.start, fields

    def _check(self, field: str, values: np.ndarray) -> None:
        if self.block.name == FP8:
            check_finite(values, "float8_e4m3fn", self.tensor(FP8).name)
        if field not in FLOAT_FIELDS:
            return
        dtype = self.layout.parts[0].sections[field].field.dtype
        name = self.tensor(self.block.name).name
        check_finite(values.view(np.uint16) if dtype == "float16" else values, dtype, name)
        if self.block.name == "nvfp4" and values.max() > 127:
            raise CheckpointError(f"{name} holds negative scales, which NVFP4 does not have")

    def encode(self, fields: Arrays) -> Arrays:
        if self.block.name == "q1_0":
            fields["scales"] = fields["minimums"]
        stored = np.zeros(self.tensor(self.block.name).shape, np.uint8)
        for rows in self.row_blocks():
            blocks = stored[rows].reshape(-1, self.block.nbytes)
            for name, place in SPECS[self.block.name].places.items():
                place.put(blocks, as_bytes(fields[name][rows]).reshape(len(blocks), -1))
        return {self.block.name: stored}


def _fields(type_name: str, rows: np.ndarray) -> Arrays:
    blocks = rows.reshape(-1, TYPES[type_name].nbytes)
    fields = {
        name: as_bytes(place.get(blocks)).reshape(len(rows), -1) for name, place in SPECS[type_name].places.items()
    }
    if type_name == "q1_0":  # -d or +d, as code * 2d - d
        fields["minimums"] = fields["scales"]
        fields["scales"] = as_bytes(2 * fields["scales"].view(np.float16))
    return fields


@cache
def _moves(type_name: str) -> dict[str, Moves] | None:
    """None without the C++ extension, and for the types whose fields take arithmetic."""
    from quant_methods.kernels import ops
    from quant_methods.weights.packed import PackedWeight

    if type_name in ("q1_0", "tq1_0") or ops.backend_name("cpu") == "reference":
        return None
    from quant_methods.formats.repacking import learn_moves

    def pack_blocks(blocks: np.ndarray) -> PackedWeight:
        matrix = Grouped(len(blocks), TYPES[type_name].weights, **SPECS[type_name].matrix)
        fields = _fields(type_name, blocks).items()
        return PackedWeight.from_fields(
            matrix, {name: from_bits(it, matrix.fields()[name].dtype) for name, it in fields}
        )

    return learn_moves(pack_blocks, TYPES[type_name].nbytes)
