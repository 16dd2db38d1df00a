"""ParoQuant (Liang et al., arXiv:2511.10645): AWQ's `gemm` tensors, and a transform of the K inputs in R rounds.

channel_scales  [1, K]        multiplies the input
pairs           int16 [R, K]  the channels that each round turns, two by two, counted from the start of their group
theta           [R, K/2]      the angles
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.errors import CheckpointError
from quant_methods.formats.awq import GemmWeight
from quant_methods.formats.reader import Arrays, Blocks, Tensors
from quant_methods.weights.layout import Part

FIELDS = {"channel_scales": "input_scales", "pairs": "pairs", "theta": "angles"}


class ParoWeight(GemmWeight):
    format = "ParoQuant 4-bit"

    def __init__(self, name: str, tensors: Tensors, settings: Settings) -> None:
        super().__init__(name, tensors, settings)
        columns = self.shape[1]
        self.claim(tensors, "channel_scales", FLOAT_DTYPES, (1, columns), (columns,))
        self.rounds = self.claim(tensors, "pairs", ("int16",), (None, columns)).shape[0]
        self.claim(tensors, "theta", FLOAT_DTYPES, (self.rounds, columns // 2))

    def describe(self) -> Part:
        part = replace(
            super().describe(),
            input_scale_dtype=self.tensor("channel_scales").dtype,
            rotation_rounds=self.rounds,
            rotation_span=self.group_size,
            angle_dtype=self.tensor("theta").dtype,
        )
        if (np.sort(self.read("pairs").reshape(-1, self.group_size)) != np.arange(self.group_size)).any():
            raise CheckpointError(
                f"{self.key('pairs')} does not pair up the channels of each group of {self.group_size}"
            )
        return part

    def decode(self) -> Blocks:
        shapes = self.layout.parts[0].fields()
        yield 0, {field: self.read(suffix).reshape(shapes[field].shape) for suffix, field in FIELDS.items()}
        yield from super().decode()

    def encode(self, fields: Arrays) -> Arrays:
        return super().encode(fields) | {suffix: fields[field].copy() for suffix, field in FIELDS.items()}
