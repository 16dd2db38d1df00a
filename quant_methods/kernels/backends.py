"""Which kernels serve a device. A back end is a module with the functions of `reference`."""

from __future__ import annotations

import warnings
from functools import cache
from types import ModuleType

import torch

from quant_methods.kernels import reference


@cache
def backend(device_type: str) -> ModuleType:
    if device_type == "cpu":
        return _cpu_backend()
    return _cuda_backend() if device_type == "cuda" else reference


def _cpu_backend() -> ModuleType:
    try:
        from quant_methods.kernels import cpu
    except ImportError as error:
        warnings.warn(
            f"qx is on its slow reference kernels, because its C++ extension did not load ({error}). "
            "Install a C++17 compiler and reinstall qx-quant.",
            stacklevel=2,
        )
        return reference
    return cpu


def _cuda_backend() -> ModuleType:
    if torch.version.hip:
        warnings.warn("qx is on its slow reference kernels, because its GPU kernels are for NVIDIA only.", stacklevel=2)
        return reference
    try:
        from quant_methods.kernels import triton
    except ImportError as error:
        warnings.warn(f"qx is on its slow reference kernels, because Triton did not load ({error}).", stacklevel=2)
        return reference
    return triton
