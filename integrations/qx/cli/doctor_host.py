"""`qx doctor` without options: the versions, the plugins, and a short check on each instruction set and GPU."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator
from importlib import metadata
from itertools import product

import torch

from quant_methods.kernels import ops, reference
from quant_methods.kernels.samples import sample_weight
from qx.cli.terminal import one_line

PACKAGES = ("qx-quant", "torch", "transformers", "accelerate", "peft", "optimum", "triton", "vllm", "sglang")
PLUGIN_GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
ROWS, COLUMNS = 128, 256
FAMILIES = {"affine": "4-bit g128", "table": "NF4", "trellis": "EXL3 4 bits", "dense": "dense"}  # and their samples
# The numerical contract, as a relative L2 error.
BUDGETS = {torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 1e-2}


def examine() -> None:
    print("versions")
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in PACKAGES:
        _show(package, installed_version(package) or "not installed")

    print("plugins")
    for engine, group in PLUGIN_GROUPS.items():
        found = ", ".join(f"{point.name} ({point.value})" for point in metadata.entry_points(group=group))
        _show(engine, found or "none found: reinstall qx-quant")
    _show("transformers", _transformers_state())

    print("kernels")
    _show("threads", torch.get_num_threads())
    for name in sorted(name for name in os.environ if name.startswith("QX_")):
        _show(name, os.environ[name])
    failures = []
    for label, device in _kernels():
        worst, faults = _self_check(device)
        _show(label, f"self-check FAILED: {'; '.join(faults)}" if faults else f"self-check passed ({worst})")
        failures += [label] if faults else []
    _show("in use", ops.backend_name("cpu"))
    if failures:
        raise ValueError(f"the kernels' self-check failed on {', '.join(failures)}")


def _show(label: str, text: object) -> None:
    print(f"  {one_line(label):14} {one_line(text)}")


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _transformers_state() -> str:
    try:
        import qx.transformers  # noqa: F401 - it checks each seam as it registers
    except Exception as error:
        return f"not usable: {error}"
    return "QxConfig is registered"


def _kernels() -> Iterator[tuple[str, torch.device]]:
    """Each set of kernels that this machine runs, switched on while it is yielded."""
    try:
        from quant_methods.kernels import cpu
    except ImportError as error:
        _show("C++", f"not available, so the CPU runs the slow reference kernels: {error}")
        yield "reference", torch.device("cpu")
    else:
        chosen = cpu.isa
        try:
            for cpu.isa in range(chosen + 1):
                yield cpu.name(), torch.device("cpu")
        finally:
            cpu.isa = chosen
    for device in (torch.device("cuda", index) for index in range(torch.cuda.device_count())):
        yield f"{device} {torch.cuda.get_device_name(device)}, {ops.backend_name(device)}", device


def _self_check(device: torch.device) -> tuple[str, list[str]]:
    """Multiply by each family, with one row and with many, and compare with the reference's dense matrix."""
    generator = torch.Generator().manual_seed(0)
    worst, faults = dict.fromkeys(BUDGETS, 0.0), []
    for family, sample in FAMILIES.items():
        weight = sample_weight(sample, ROWS, COLUMNS, "cpu")
        dense = reference.dequantize(weight.data, weight.layout, torch.float32).double()
        for dtype, rows in product(BUDGETS, (1, 64)):
            x = torch.randn(rows, COLUMNS, generator=generator).to(dtype)
            wanted = x.double() @ dense.T
            found = ops.linear(x.to(device), weight.data.to(device), weight.layout).cpu()
            error = ((found - wanted).norm() / wanted.norm()).item()
            worst[dtype] = max(worst[dtype], error)
            if not error <= BUDGETS[dtype]:
                faults.append(f"{family} in {dtype} with {rows} rows is off by {error:.1e}")
    return ", ".join(f"{str(dtype).removeprefix('torch.')} {error:.0e}" for dtype, error in worst.items()), faults
