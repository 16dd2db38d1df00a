"""Everything about a packed weight but its bytes. This module does not import torch."""

from __future__ import annotations

import json
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.weights.matrices import Dense, Field, Grouped, Matrix, RowTrellis, Trellis, require, round_up

ALIGNMENT = 64  # of each field, in bytes
MAX_CACHED = 4096  # a model's thousands of experts have a few layouts between them, which are slow to make


class Section(NamedTuple):
    field: Field
    offset: int  # from the start of its part


@dataclass(frozen=True)
class Part:
    """A matrix and the transforms around it. An input passes through those that are set, in the order below."""

    matrix: Matrix
    # The layer's inputs are the matrix's from in_start on, and the others are zero. 0 features stand for all.
    in_start: int = 0
    in_features: int = 0
    input_scale_dtype: str | None = None  # multiply by the field `input_scales`
    # Round r turns each pair i, j = pairs[r, 2p : 2p + 2], counted from the start of the span that holds 2p, by
    # t = angles[r, p]: xi, xj = xi cos t + xj sin t, xj cos t - xi sin t.
    rotation_rounds: int = 0
    rotation_span: int = 0
    angle_dtype: str = "float16"
    input_hadamard: int = 0  # orthonormal, in Sylvester's order, over blocks of this width
    mix_order: int = 0  # view the input as [m, columns / m] and multiply from the left by `mix` / sqrt(m)
    permuted: bool = False  # column c of the matrix takes input order[c]
    # The matrix is applied here.
    output_hadamard: int = 0
    output_scale_dtype: str | None = None  # multiply by the field `output_scales`
    # The layer's outputs are the matrix's from out_start on.
    out_start: int = 0
    out_features: int = 0

    def __post_init__(self) -> None:
        rows, columns = self.matrix.rows, self.matrix.columns
        object.__setattr__(self, "in_features", self.in_features or columns - self.in_start)
        object.__setattr__(self, "out_features", self.out_features or rows - self.out_start)
        for start, count, width in (
            (self.in_start, self.in_features, columns),
            (self.out_start, self.out_features, rows),
        ):
            require(0 <= start < start + count <= width, f"{count} features from {start} do not lie within {width}")
        for block, width in (self.input_hadamard, columns), (self.output_hadamard, rows):
            require(not block or (block.bit_count() == 1 and width % block == 0), f"no Hadamard {block} fits {width}")
        for dtype in self.input_scale_dtype, self.output_scale_dtype, self.angle_dtype:
            require(dtype is None or dtype in FLOAT_DTYPES, f"a transform of {dtype} is not supported")
        span = self.rotation_span
        span_fits = span > 0 and span % 2 == 0 and columns % span == 0
        require(not self.rotation_rounds or span_fits, f"no span {span} fits {columns}")
        require(not self.mix_order or columns % self.mix_order == 0, f"{self.mix_order} does not divide {columns}")

    def fields(self) -> dict[str, Field]:
        rows, columns = self.matrix.rows, self.matrix.columns
        found = self.matrix.fields()
        if self.input_scale_dtype:
            found["input_scales"] = Field(self.input_scale_dtype, (columns,), "shared", columns_per_value=1)
        rounds = self.rotation_rounds
        if rounds:
            found["pairs"] = Field("int16", (rounds, columns), "shared", columns_per_value=1)
            found["angles"] = Field(self.angle_dtype, (rounds, columns // 2), "shared", columns_per_value=2)
        if self.mix_order:
            found["mix"] = Field("int8", (self.mix_order, self.mix_order), "shared")
        if self.permuted:
            found["order"] = Field("int32", (columns,), "shared", columns_per_value=1)
        if self.output_scale_dtype:
            found["output_scales"] = Field(self.output_scale_dtype, (rows,), "rows")
        return found

    @cached_property
    def sections(self) -> dict[str, Section]:
        found = self.fields()
        offsets = accumulate((round_up(field.nbytes, ALIGNMENT) for field in found.values()), initial=0)
        return {name: Section(field, offset) for (name, field), offset in zip(found.items(), offsets, strict=False)}

    @cached_property
    def nbytes(self) -> int:
        return max(offset + field.nbytes for field, offset in self.sections.values())

    @property
    def transforms_input(self) -> bool:
        """Whether inputs are changed, and not just moved."""
        return bool(self.input_scale_dtype or self.rotation_rounds or self.input_hadamard or self.mix_order)

    @property
    def transforms_output(self) -> bool:
        return bool(self.output_hadamard or self.output_scale_dtype)

    @property
    def family(self) -> str:
        if isinstance(self.matrix, Grouped):
            return "affine" if self.matrix.table is None else "table"
        return "dense" if isinstance(self.matrix, Dense) else "trellis"


@lru_cache(maxsize=MAX_CACHED)
def grouped_part(
    *arguments: Any,
    permuted: bool = False,
    input_scale_dtype: str | None = None,
    output_scale_dtype: str | None = None,
    **options: Any,
) -> Part:
    """A `Grouped` of the other arguments as a part, made once."""
    matrix = Grouped(*arguments, **options)
    return Part(matrix, permuted=permuted, input_scale_dtype=input_scale_dtype, output_scale_dtype=output_scale_dtype)


@dataclass(frozen=True)
class Layout:
    """Parts that share an input and whose outputs are concatenated. Their bytes follow one another."""

    parts: tuple[Part, ...]

    def __post_init__(self) -> None:
        widths = [part.in_features for part in self.parts]
        require(len(set(widths)) == 1, f"the parts of a fused layer take different inputs: {widths}")
        # Plain attributes, as torch.compile reads them while tracing.
        starts = tuple(accumulate((round_up(part.nbytes, ALIGNMENT) for part in self.parts[:-1]), initial=0))
        vars(self).update(
            in_features=widths[0],
            out_features=sum(part.out_features for part in self.parts),
            offsets=starts,
            nbytes=starts[-1] + self.parts[-1].nbytes,
            key=json.dumps([_describe(part) for part in self.parts], separators=(",", ":")),
        )

    # Derived, and so not fields of the dataclass.
    in_features = out_features = nbytes = 0
    offsets = (0,)  # type: tuple[int, ...]
    key = ""  # the whole layout as text, for torch's operators

    @staticmethod
    @lru_cache(maxsize=MAX_CACHED)
    def of(*parts: Part | Matrix) -> Layout:
        return Layout(tuple(part if isinstance(part, Part) else Part(part) for part in parts))

    @staticmethod
    @cache
    def from_key(key: str) -> Layout:
        return Layout(tuple(_rebuild(described) for described in json.loads(key)))

    def cropped(self, out_features: int, in_features: int) -> Layout:
        """The same bytes as a smaller layer, for a weight that its writer padded."""
        (part,) = self.parts
        return Layout.of(replace(part, out_features=out_features, in_features=in_features))


_CLASSES = {cls.__name__: cls for cls in (Part, Grouped, Trellis, RowTrellis, Dense)}


def _describe(item: Part | Matrix) -> dict[str, Any]:
    described: dict[str, Any] = {"class": type(item).__name__}
    for field in fields(item):
        value = getattr(item, field.name)
        if field.default is MISSING or value != field.default:
            described[field.name] = _describe(value) if field.name == "matrix" else value
    return described


def _rebuild(described: Any) -> Any:
    if isinstance(described, dict):
        return _CLASSES[described["class"]](**{k: _rebuild(v) for k, v in described.items() if k != "class"})
    return tuple(described) if isinstance(described, list) else described
