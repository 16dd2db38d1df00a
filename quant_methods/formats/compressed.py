"""compressed-tensors. Its floats are in scaled.py. Its integers, for N outputs, K inputs, G groups and b bits:

weight_packed      int32 [N, K b / 32]   codes plus 2 ** (b - 1), packed along K; or weight, int8 [N, K]
weight_shape       [2]                   N and K, beside weight_packed
weight_scale       [N, G], or one value
weight_zero_point  int32 [N b / 32, G]   packed along N; or int8, shaped like the scale; absent if symmetric
weight_g_idx       [K]                   each input's group; optional
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.errors import CheckpointError
from quant_methods.formats.affine import Affine, AffineReader
from quant_methods.formats.bits import Stream, pack_stream, pad_last, unpack_stream
from quant_methods.formats.overrides import Overrides
from quant_methods.formats.reader import Arrays, Reader, Tensors
from quant_methods.formats.scaled import FP8, MXFP4, NVFP4, ScaledWeight
from quant_methods.weights.matrices import ceil_div

FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
ZEROS = "weight_zero_point"


class Schemes:
    """Finds the `weights` of the config group that targets a module: by its name, a pattern, or else its class."""

    def __init__(self, settings: Settings) -> None:
        self.by_target: dict[str, Settings] = {}
        for group in settings.sections("config_groups").values():
            if "weights" not in group.values:
                continue
            for target in group.get("targets", ["Linear"]):
                self.by_target[str(target)] = group.section("weights")
        # As in compressed-tensors, a target belongs to the last group that has it, and patterns go alphabetically.
        patterns = {target[3:]: self.by_target[target] for target in sorted(self.by_target) if target.startswith("re:")}
        self.by_pattern = Overrides(Settings({}), patterns, "config_groups")

    def __call__(self, name: str) -> Settings:
        scheme = self.by_target.get(name) or self.by_pattern(name)
        if scheme.values:
            return scheme
        is_embedding = "embed" in name.rpartition(".")[2] and "Embedding" in self.by_target
        by_class = self.by_target.get("Embedding" if is_embedding else "Linear")
        if by_class:
            return by_class
        schemes = list(self.by_target.values())
        if not schemes or any(other.values != schemes[0].values for other in schemes):
            raise CheckpointError(f"{name} is quantized, but no entry of config_groups targets it")
        return schemes[0]


def refuse_online_transforms(transform_config: Settings) -> None:
    for name, group in transform_config.sections("config_groups").items():
        steps: list[object] = group.get("apply", [])
        for step in steps:
            location = Settings(step).get("location", "") if isinstance(step, dict) else step
            if location not in ("weight_input", "weight_output"):
                raise CheckpointError(f"transform_config's {name!r} runs at {location!r}, which is not supported")


def read_compressed(name: str, tensors: Tensors, scheme: Settings) -> Reader:
    strategy = scheme.get("strategy", "")
    group_size = scheme.get("group_size", -1) if strategy in ("", "group", "tensor_group") else -1
    if scheme.get("type", "int") == "int":
        if strategy == "block":
            raise CheckpointError(f"{name}: compressed-tensors' integers in 2-D blocks are not supported")
        return CompressedIntegers(name, tensors, scheme, group_size)
    bits = scheme.get("bits", 8)
    if bits == 8:
        by_group = (1, group_size) if group_size > 0 else None
        block = scheme.block("block_structure") if strategy == "block" else by_group
        return ScaledWeight(name, tensors, replace(FP8, block=block))
    if bits != 4:
        raise CheckpointError(f"{name}: compressed-tensors' floats of {bits} bits are not supported, only 4 and 8")
    if group_size == 32 and strategy != "tensor_group":
        return ScaledWeight(name, tensors, replace(MXFP4, codes="weight_packed"))
    scaled = replace(NVFP4, codes="weight_packed", global_scale="weight_global_scale", global_scale_divides=True)
    if scheme.get("scale_dtype", "").endswith("uint8"):
        scaled = replace(scaled, byte_scale_dtype=MXFP4.byte_scale_dtype)
    return ScaledWeight(name, tensors, scaled)


class CompressedIntegers(AffineReader):
    scale_suffix = "weight_scale"
    index_suffix = "weight_g_idx"

    def __init__(self, name: str, tensors: Tensors, scheme: Settings, group_size: int) -> None:
        super().__init__(name)
        self.is_packed = self.key("weight_packed") in tensors or self.key("weight_shape") in tensors
        self.bits = scheme.get("bits", 8) if self.is_packed else 8
        self.format = f"compressed-tensors {self.bits}-bit"
        if not 1 <= self.bits <= 8:
            raise CheckpointError(f"{name}: integers of {self.bits} bits are not supported")
        self.whole_codes = False  # early releases let no code cross from one word to the next
        if self.is_packed:
            self.claim(tensors, "weight_shape", ("int64", "int32"), (2,))
            self.keep("weight_shape")
            rows, columns = self.read("weight_shape").tolist()
            streamed = self._words(columns)
            self.whole_codes = self.claim(tensors, "weight_packed", ("int32",), (None, None)).shape[1] != streamed
            if self.tensor("weight_packed").shape != (rows, self._words(columns)):
                raise self.misshapen(f"{rows} x {columns} codes of {self.bits} bits")
            if 32 % self.bits and streamed == ceil_div(columns, 32 // self.bits) > 1:
                raise CheckpointError(f"{self.key('weight_packed')} is too narrow to tell which way it was packed")
        else:
            rows, columns = self.claim(tensors, "weight", ("int8",), (None, None)).shape
        self.shape = (rows, columns)
        self.group_size = min(group_size, columns) if group_size > 0 else columns
        self.groups = ceil_div(columns, self.group_size)

        shapes: list[tuple[int, ...]] = [(rows, self.groups), *([(rows,), (), (1,)] if self.groups == 1 else [])]
        scale = self.claim(tensors, "weight_scale", FLOAT_DTYPES, *shapes)
        if self.key(ZEROS) in tensors or not scheme.get("sym", True):
            packed_zeros = self.claim(tensors, ZEROS, ("int8", "int32")).dtype == "int32"
            self.claim(tensors, ZEROS, (), (self._words(rows), self.groups) if packed_zeros else scale.shape)
        if self.key("weight_g_idx") in tensors or scheme.values.get("actorder") in ("group", "dynamic", True):
            self.claim(tensors, "weight_g_idx", ("int32", "int64"), (columns,))
        self.keep_activation_scales(tensors)

    def _words(self, count: int) -> int:
        return ceil_div(count, 32 // self.bits) if self.whole_codes else ceil_div(count * self.bits, 32)

    def _unpack(self, words: Array, count: int) -> Array:
        runs = np.ascontiguousarray(words)[..., None] if self.whole_codes else words
        return unpack_stream(runs, self.bits).reshape(len(words), -1)[:, :count]

    def _pack(self, codes: Array) -> Array:
        if self.whole_codes:
            words = self._words(codes.shape[1])
            codes = pad_last(codes, words * (32 // self.bits)).reshape(len(codes), words, -1)
        return pack_stream(codes, self.bits, 4).reshape(len(codes), -1)

    def _for_each_row(self, values: Array) -> Array:
        return np.broadcast_to(values.reshape(-1, self.groups), (self.shape[0], self.groups))

    def read_codes(self) -> Iterator[tuple[int, Array | Stream]]:
        for rows in self.row_blocks():
            if self.is_packed and not self.whole_codes:
                yield rows.start, Stream(self.read("weight_packed", rows), self.bits)
            elif self.is_packed:
                yield rows.start, self._unpack(self.read("weight_packed", rows), self.shape[1])
            else:
                yield rows.start, self.read("weight", rows) ^ 128

    def read_scales(self) -> Array:
        return self._for_each_row(self.read("weight_scale"))

    def read_zeros(self) -> Array:
        middle = np.uint8(1 << self.bits - 1)
        if not self.has(ZEROS):
            return np.array(middle)
        if self.tensor(ZEROS).dtype == "int32":
            return self._unpack(self.read(ZEROS).T, self.shape[0]).T
        zeros = self._for_each_row(self.read(ZEROS)) + middle
        if int(zeros.max()) >> self.bits:
            raise CheckpointError(f"{self.key(ZEROS)} is out of range for {self.bits} bits")
        return zeros

    def write(self, weight: Affine) -> Arrays:
        scale_rows = math.prod(self.tensor("weight_scale").shape[:1])
        arrays = {"weight_packed": self._pack(weight.codes)} if self.is_packed else {"weight": weight.codes ^ 128}
        if self.has(ZEROS) and self.tensor(ZEROS).dtype == "int32":
            arrays[ZEROS] = self._pack(weight.zeros.T).T
        else:
            arrays[ZEROS] = weight.zeros[:scale_rows] - np.uint8(1 << self.bits - 1)
        return arrays | {"weight_scale": weight.scales[:scale_rows]}
