"""Hands packed bytes to transformers' loader, a layer's experts at a time.

The loader compiles a regular expression for each key of a `state_dict`, which costs more than an expert does, and
casts whatever `_keep_in_fp32_modules` matches. It does neither to what a converter gives.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.utils import logging

from quant_methods.checkpoint.tensors import keeping_files_open
from qx.transformers.experts import SplitExperts

Readers = dict[str, Callable[[], torch.Tensor]]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Experts are many objects and no garbage. Each pass of the cycle collector would visit all of the process's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Batch(Mapping[str, torch.Tensor]):
    """Reads each tensor when its turn comes, so that only one is on its way to a device."""

    def __init__(self, readers: Readers) -> None:
        self.readers = readers

    def __getitem__(self, key: str) -> torch.Tensor:
        return self.readers[key]()

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


class BatchConverter(WeightConverter):
    """Answers the key of a batch's first tensor with all of the batch. The `state_dict` needs only that key."""

    def __init__(self, batches: dict[str, Readers]) -> None:
        # With `force_cpu`, the loader moves each result to its own device.
        super().__init__(r"\.packed$", ".packed", [ConversionOps], force_cpu=True)  # type: ignore[list-item]
        self.batches = batches

    def __deepcopy__(self, memo: dict[int, Any]) -> BatchConverter:
        return BatchConverter(self.batches)

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> Any:
        return _Batch(self.batches[layer_name])


class ExpertsAside:
    """Keeps wholly packed experts out of a model while transformers loads the rest, and then reads them itself.

    transformers walks through all modules some twenty times in a load, and nearly all of them would be experts.
    """

    def __init__(self) -> None:
        self.layers: list[tuple[SplitExperts, dict[str, Any], Readers]] = []
        self.device: Any = "cpu"
        self.nbytes = 0  # of those that have been read

    def take(self, module: SplitExperts, readers: Readers) -> None:
        experts = {str(index): module._modules.pop(str(index)) for index in range(module.count)}
        self.layers.append((module, experts, readers))

    @collector_paused()
    @keeping_files_open()
    def put_back(self) -> None:
        for module, experts, readers in logging.tqdm(self.layers, desc="Loading experts") if self.layers else ():
            for key, read in readers.items():
                _, index, leaf, _ = key.rsplit(".", 3)
                expert = experts[index]
                layer = expert._modules[leaf]
                data = read() if self.device == "cpu" else read().to(self.device)
                layer._parameters["packed"] = nn.Parameter(data, requires_grad=False)
                self.nbytes += layer.layout.nbytes
                vars(expert)["training"] = vars(layer)["training"] = module.training
            module._modules.update(experts)
