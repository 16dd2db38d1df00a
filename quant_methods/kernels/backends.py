"""Which kernels serve a device. A back end is a module with the functions of `reference`."""

from __future__ import annotations

from functools import cache
from types import ModuleType

from quant_methods.kernels import reference


@cache
def backend(device_type: str) -> ModuleType:
    return reference
