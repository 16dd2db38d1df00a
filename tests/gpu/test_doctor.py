"""`qx doctor --gpu` at its smallest size, and its whole run where there is a GPU."""

import pytest
import torch

from quant_methods.kernels.triton import multiplying
from qx.cli import doctor_gpu, main

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_backend")]


@pytest.fixture
def small(monkeypatch):
    for name, value in {"OUTPUTS": 128, "INPUTS": 128, "ROW_COUNTS": (1,)}.items():
        monkeypatch.setattr(doctor_gpu, name, value)


def test_each_check_is_a_row_of_the_report(device, small, capsys):
    assert doctor_gpu.print_checks(doctor_gpu.kernel_checks(device, ["4-bit g128"])) == []
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert {row[1] for row in rows} >= {"product of 1", "backward", "lookup", "experts on 1", "experts on 40"}
    assert {row[2] for row in rows} == {"float32", "bfloat16", "float16"}


@pytest.mark.parametrize("fault", [lambda out: out.fill_(1), lambda out: out.view(7, -1)], ids=["wrong", "raising"])
def test_a_faulty_kernel_fails_its_row(device, small, monkeypatch, capsys, fault):
    monkeypatch.setattr(multiplying, "project", lambda operand, x, out, bias: fault(out))
    first = next(doctor_gpu.kernel_checks(device, ["NF4"]))
    assert doctor_gpu.print_checks([first]) == ["NF4, product of 1"]
    assert "**FAILED**" in capsys.readouterr().out


def test_times_stand_beside_their_targets(device, capsys):
    doctor_gpu.print_times(device, [(128, 128)], ["4-bit g128"], [1], 2)
    *_, row, _, lora = capsys.readouterr().out.splitlines()
    *_, name, microseconds, _, target, _ = row.split("|")
    assert (name.strip(), float(target)) == ("4-bit g128", 2.5) and float(microseconds) > 0
    assert lora.startswith("A LoRA step on NF4 with 2 rows takes")


def test_the_command_passes_only_on_a_gpu(capsys):
    assert main(["doctor", "--gpu"]) == (0 if torch.cuda.is_available() else 1)
    out, error = capsys.readouterr()
    assert "Every check passed" in out if torch.cuda.is_available() else "there is no GPU" in error
