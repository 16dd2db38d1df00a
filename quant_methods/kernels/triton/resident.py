"""Small constant tensors that stay on a device between calls."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_captured: dict[int, object] = {}  # a CUDA graph holds their addresses, but no reference


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def to_device(values: Tensor, device: torch.device) -> Tensor:
    if is_capturing(device):
        raise RuntimeError("qx needs one ordinary call of each layer before that layer is captured in a CUDA graph")
    # While torch.compile warms up a CUDA graph, it claims whatever the calling thread allocates.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(values.to, device).result()


def pin_if_capturing(tables: object, device: torch.device) -> None:
    if is_capturing(device):
        _captured[id(tables)] = tables
