"""Small constant tensors that stay on a device between calls."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch
from torch import Tensor

_captured: dict[int, Tensor] = {}  # a CUDA graph holds their addresses, but no reference


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def to_device(values: Tensor, device: torch.device) -> Tensor:
    if is_capturing(device):
        raise RuntimeError("qx needs one ordinary call of each layer before that layer is captured in a CUDA graph")
    # While torch.compile warms up a CUDA graph, it claims whatever the calling thread allocates.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(values.to, device).result()


def address_table(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    table = _address_table(addresses, device)
    if is_capturing(device):
        _captured[id(table)] = table
    return table


@lru_cache(maxsize=4096)  # offloaded weights come back at new addresses
def _address_table(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    return to_device(torch.tensor(addresses, dtype=torch.int64, device="cpu"), device)
