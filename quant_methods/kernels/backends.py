"""Which kernels serve a device. A back end is a module with the functions of `reference`."""

from __future__ import annotations

import warnings
from functools import cache
from types import ModuleType

from quant_methods.kernels import reference


@cache
def backend(device_type: str) -> ModuleType:
    if device_type == "cpu":
        return _cpu_backend()
    return reference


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
