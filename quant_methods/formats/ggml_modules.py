"""The modules of qx's own format, which is how a GGUF file is opened and how a model that came from one is saved."""

from __future__ import annotations

from collections.abc import Iterator

from quant_methods.formats.ggml import TYPES, GgmlWeight
from quant_methods.formats.reader import Tensors
from quant_methods.formats.stored import StoredWeight


def read_modules(tensors: Tensors) -> Iterator[StoredWeight]:
    for key in tensors:
        name, _, suffix = key.rpartition(".")
        if suffix in TYPES:
            yield GgmlWeight(name, tensors, suffix)
