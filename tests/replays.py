"""Turning replayed decoding off, and seeing that it ran."""

from contextlib import contextmanager

import pytest

from quant_methods.kernels.cpu import _native
from qx.transformers.decoding import stack


@contextmanager
def own_code():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stack, "IS_ENABLED", False)
        yield


@contextmanager
def counting_runs():
    """Lists how many programs each native call ran."""
    runs, run = [], _native.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "run", lambda *arguments: runs.append(len(arguments[2])) or run(*arguments))
        yield runs
