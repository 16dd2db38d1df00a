"""Runs the engines' PyPI wheels, which have only CUDA kernels, on a CPU: their CPU code with torch in place of C++.

It is no part of the plugins, and is loaded only when it is asked for. This module imports nothing.
"""

import os

SWITCH = "QX_CPU_SETUP"


def is_switched_on() -> bool:
    return os.environ.get(SWITCH) == "1"
