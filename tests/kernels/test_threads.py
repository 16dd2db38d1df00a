"""The workers of a parallel region run together, and know how many they are."""

import os
import subprocess
import sys

import pytest
import torch

from quant_methods.kernels.cpu import _native


@pytest.fixture
def torch_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("available", "asked", "workers"), [(1, 1, 1), (1, 4, 1), (2, 2, 2), (3, 3, 3), (3, 2, 2), (3, 7, 3), (3, 4, 2)]
)
def test_workers_meet_and_agree_on_their_number(torch_threads, available, asked, workers):
    torch_threads(available)
    assert _native.count_workers(asked) == workers


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works_alone(torch_threads):
    torch_threads(2)
    assert _native.count_workers(2) == 2
    child = os.fork()
    if child == 0:
        os._exit(_native.count_workers(2))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.slow
def test_a_limit_that_torch_does_not_know_of_shrinks_the_team():
    code = "import torch; from quant_methods.kernels.cpu import _native; torch.set_num_threads(4); "
    code += "print(_native.count_workers(4))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"OMP_THREAD_LIMIT": "2"})
    assert int(output) == 2
