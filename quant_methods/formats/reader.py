"""What all format readers share: claiming and checking tensors, and the loops of `load` and `save`.

Readers work on NumPy arrays of raw bits (see `StoredTensor.read_bits`), so that no value is ever converted.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from numpy import ndarray as Array

from quant_methods.checkpoint.tensors import StoredTensor, as_bits, from_bits
from quant_methods.errors import CheckpointError
from quant_methods.formats.bits import Stream
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.matrices import ceil_div, round_up

if TYPE_CHECKING:
    import torch

    from quant_methods.weights.packed import PackedWeight

Arrays = dict[str, Array]
Blocks = Iterator[tuple[int, Mapping[str, Array | Stream]]]
Pattern = tuple[int | None, ...]
Tensors = Mapping[str, StoredTensor]

BLOCK_WEIGHTS = 1 << 20  # unpacked at a time: a few MB of scratch, and few enough calls
ACTIVATION_SCALES = (
    *("input_scale", "input_global_scale", "input_zero_point", "output_scale", "output_zero_point", "activation_scale"),
    *("qscale_act", "input_scale_ub"),
    *("kv_scale", "q_scale", "k_scale", "v_scale", "prob_scale", "k_zero_point", "v_zero_point", "k_bias", "v_bias"),
)
# A float with all of these bits set is infinite or NaN.
NOT_FINITE = {
    "float32": 0x7F800000,
    "bfloat16": 0x7F80,
    "float16": 0x7C00,
    "float8_e5m2": 0x7C,
    "float8_e4m3fn": 0x7F,
    "float8_e8m0fnu": 0xFF,
}


def check_finite(bits: Array, dtype: str, tensor_name: str) -> Array:
    mask = NOT_FINITE.get(dtype)
    if mask and (bits & mask).max(initial=0) == mask:
        raise CheckpointError(f"{tensor_name} holds values that are not finite (NaN or infinity)")
    return bits


class Reader(StoredWeight):
    """A subclass claims its tensors in `__init__`, and maps them to the fields of a `Part` and back."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tensors = {}
        self._verbatim: list[str] = []
        self._kept: Arrays = {}

    @abstractmethod
    def describe(self) -> Part:
        """May read small tensors."""

    @abstractmethod
    def decode(self) -> Blocks:
        """Each field once: whole, or in blocks of rows. Each yield gives the first row and some fields."""

    @abstractmethod
    def encode(self, fields: Arrays) -> Arrays:
        """The bits of each claimed tensor but those kept, by suffix."""

    @cached_property
    def layout(self) -> Layout:
        try:
            return Layout.of(self.describe())
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"{self.name}: {error}") from error

    def load(self) -> PackedWeight:
        from quant_methods.formats.filling import filled

        weight = filled(self.layout, self.decode())
        self.read_kept()
        return weight

    def save(self, weight: PackedWeight) -> dict[str, torch.Tensor]:
        arrays = self.encode({name: as_bits(values) for name, values in weight.read().items()})
        arrays |= {suffix: self.kept(suffix).copy() for suffix in self._verbatim}
        return {
            self.key(suffix): from_bits(bits.reshape(-1), self.tensor(suffix).dtype).view(self.tensor(suffix).shape)
            for suffix, bits in arrays.items()
            if self.has(suffix)
        }

    def key(self, suffix: str) -> str:
        return f"{self.name}.{suffix}"

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.tensors

    def tensor(self, suffix: str) -> StoredTensor:
        return self.tensors[f"{self.name}.{suffix}"]

    def claim(self, tensors: Tensors, suffix: str, dtypes: Sequence[str], *shapes: Pattern) -> StoredTensor:
        """Account for a tensor, which must have one of the dtypes and shapes, if any are given. None is any length."""
        key = self.key(suffix)
        tensor = tensors.get(key)
        if tensor is None:
            raise CheckpointError(f"the quantized module {self.name} lacks its tensor {key}")
        self.tensors[key] = tensor
        if dtypes and tensor.dtype not in dtypes:
            raise CheckpointError(f"{tensor} has the wrong dtype: expected {' or '.join(dtypes)}")
        if 0 in tensor.shape:
            raise CheckpointError(f"{tensor} is empty")
        if shapes and not _fits_any(tensor.shape, shapes):
            wanted = " or ".join(str(list(shape)).replace("None", "any") for shape in shapes)
            others = ", ".join(str(other) for other in self.tensors.values() if other is not tensor)
            raise CheckpointError(f"{tensor} has the wrong shape: expected {wanted}" + (others and f", given {others}"))
        return tensor

    def keep(self, *suffixes: str) -> None:
        """Hold on to small tensors that the packed weight cannot give back."""
        self._verbatim += suffixes

    def read_kept(self) -> None:
        self._kept = {suffix: self.tensor(suffix).read_bits() for suffix in self._verbatim}

    def kept(self, suffix: str) -> Array:
        return self._kept[suffix] if suffix in self._kept else self.tensor(suffix).read_bits()

    def keep_activation_scales(self, tensors: Tensors) -> None:
        prefix = self.key("")
        for suffix in ACTIVATION_SCALES:
            if prefix + suffix in tensors:
                self.claim(tensors, suffix, ())
                self.keep(suffix)

    def read(self, suffix: str, rows: slice = slice(None)) -> Array:
        """A tensor's bits. Floats must be finite."""
        tensor = self.tensor(suffix)
        return check_finite(tensor.read_bits(rows), tensor.dtype, tensor.name)

    def row_blocks(self, multiple: int = 32, weights: int = BLOCK_WEIGHTS) -> Iterator[slice]:
        rows, columns = self.shape
        step = round_up(ceil_div(weights, columns), multiple)
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def misshapen(self, expectation: str) -> CheckpointError:
        tensors = ", ".join(map(str, self.tensors.values()))
        return CheckpointError(f"{self.name} has a tensor of the wrong shape: {tensors} do not make {expectation}")


@lru_cache(maxsize=1024)
def _fits_any(shape: tuple[int, ...], patterns: tuple[Pattern, ...]) -> bool:
    return any(_fits(shape, pattern) for pattern in patterns)


def _fits(shape: tuple[int, ...], pattern: Pattern) -> bool:
    return len(shape) == len(pattern) and all(want in (None, size) for size, want in zip(shape, pattern, strict=True))
