"""With TRITON_INTERPRET=1 the kernels run on the CPU, in Triton's interpreter. Otherwise they need a GPU."""

import os
import warnings
from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("triton") else ["test_*"]  # it exists only for Linux
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(scope="session")
def device():
    if not INTERPRETED:
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
        yield torch.device("cuda", 0)
        return
    from tests.gpu import interpreter

    with pytest.MonkeyPatch.context() as patch:
        interpreter.install(patch)
        yield torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _poisoned_memory(monkeypatch):
    """What a kernel fails to write is NaN, and not what an earlier test left there."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() and type(tensor) is torch.Tensor else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def triton_backend(device, monkeypatch):
    """The ops run on the Triton back end, and a kernel that fails its self-check fails the test."""
    from quant_methods.kernels import ops, triton

    if INTERPRETED:
        monkeypatch.setattr(ops, "backend", lambda device_type: triton)
    monkeypatch.setattr(triton.selfcheck, "_passed", {})
    with warnings.catch_warnings():
        warnings.simplefilter("error", triton.selfcheck.KernelWarning)
        yield
