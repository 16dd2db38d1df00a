"""A tensor of a file that is about to be written."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from quant_methods.checkpoint.gguf.header import TensorInfo
from quant_methods.checkpoint.gguf.types import BLOCK_TYPES, DENSE_TYPES
from quant_methods.checkpoint.gguf.views import Typed
from quant_methods.checkpoint.gguf.writing.container import Outgoing
from quant_methods.errors import CheckpointError
from quant_methods.families.spec import Shape
from quant_methods.families.transforms import RowOrder

TYPE_NUMBERS = {block.name: kind for kind, block in BLOCK_TYPES.items()} | {v: k for k, v in DENSE_TYPES.items()}
# llama.cpp adds these, and does that in float32 only.
FLOAT32_MATRICES = ("position_embd.weight", "token_types.weight")
CHUNK_BYTES = 2**26


@dataclass(frozen=True)
class Planned:
    name: str
    shape: Shape
    values: list[Typed]  # in the file's order of rows and columns: one, or one for each expert
    sources: list[str]  # for each value, the key in transformers of a weight with the same input; none if it has none
    columns: RowOrder | None = None  # where the file keeps each column of that weight, if it moves them

    @property
    def is_stack(self) -> bool:
        return len(self.values[0].tensor.shape) < len(self.shape)

    def encoded(self, type_name: str, chunks: Iterable[bytes]) -> Outgoing:
        """This tensor with other bytes, which are not asked for until their turn comes."""
        return Outgoing(TensorInfo(self.name, TYPE_NUMBERS[type_name], self.shape, Path(), 0), chunks)

    def unchanged(self) -> Outgoing:
        """Blocks and matrices in the type that they have, and all else in float32."""
        first = self.values[0]
        if self.is_stack and (len(self.values) < self.shape[0] or len({value.type for value in self.values}) > 1):
            raise CheckpointError(f"{first.tensor}: GGUF needs all of a layer's experts, and in one type")
        is_matrix = len(self.shape) > 1 and self.name.endswith(".weight") and not self.name.endswith(FLOAT32_MATRICES)
        info = self.encoded(first.type if first.is_packed or is_matrix else "float32", ()).info
        stored = info.stored()
        wanted = stored.shape[self.is_stack :]
        for value in self.values:
            if value.tensor.shape != wanted or (value.tensor.dtype == "uint8") != info.is_packed:
                raise CheckpointError(
                    f"{value.tensor} does not fit config.json, which implies {stored.dtype} {list(wanted)}"
                )
        return Outgoing(info, self.chunks(stored.dtype))

    def chunks(self, dtype: str) -> Iterator[bytes]:
        import torch

        for value in self.values:
            step = max(1, CHUNK_BYTES * value.rows // value.tensor.nbytes)
            for start in range(0, value.rows, step):
                rows = value.tensor.read(slice(start, start + step)).to(getattr(torch, dtype))
                yield rows.contiguous().view(torch.uint8).numpy().tobytes()

    def sidecars(self) -> Iterator[Outgoing]:
        """The scales of a whole FP8 or NVFP4 matrix."""
        for suffix, _ in self.values[0].sidecars:
            scales = [dict(value.sidecars)[suffix].read().item() for value in self.values]
            yield vector(f"{self.name.removesuffix('.weight')}.{suffix}", scales)


def vector(name: str, values: list[float]) -> Outgoing:
    return Outgoing(
        TensorInfo(name, TYPE_NUMBERS["float32"], (len(values),), Path(), 0), [array("f", values).tobytes()]
    )
