import os
import signal

import pytest
import torch

from quant_methods.kernels import cpu

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=cpu.ISAS)
def isa(request, monkeypatch):
    """Runs a test on each instruction set that this CPU has."""
    monkeypatch.setattr(cpu, "isa", cpu.ISAS.index(request.param))
    return request.param
