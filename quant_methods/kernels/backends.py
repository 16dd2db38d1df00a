"""Which kernels serve a device. A back end is a module with the functions of `reference`."""

from __future__ import annotations

import threading
import warnings
from functools import cache
from types import ModuleType

from quant_methods.kernels import reference

_choosing = threading.Lock()


@cache
def backend(device_type: str) -> ModuleType:
    with _choosing:  # weights are loaded by several threads, and a warning is due only once
        return _choose(device_type)


@cache
def _choose(device_type: str) -> ModuleType:
    if device_type == "cpu":
        return _cpu_backend()
    return _cuda_backend() if device_type == "cuda" else reference


def forbid_reference() -> None:
    """From now on, stop where the reference would stand in on a GPU. No CUDA graph can capture it."""
    kernels = backend("cuda")
    if kernels is reference:
        raise RuntimeError("qx needs Triton to serve on a GPU, and it did not load; the warning above says why")
    kernels.selfcheck.may_fall_back = False


def _cpu_backend() -> ModuleType:
    try:
        from quant_methods.kernels import cpu
    except ImportError as error:
        warnings.warn(
            f"qx is on its slow reference kernels, because its C++ extension did not load ({error}). "
            "Install GCC or Clang for C++17 and Python's headers, then install qx-quant again with pip's "
            "--force-reinstall --no-deps --no-cache-dir.",
            stacklevel=2,
        )
        return reference
    return cpu


def _cuda_backend() -> ModuleType:
    try:
        from quant_methods.kernels import triton
    except ImportError as error:
        warnings.warn(f"qx is on its slow reference kernels, because Triton did not load ({error}).", stacklevel=2)
        return reference
    return triton
