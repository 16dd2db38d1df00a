"""`qx doctor`: what is installed, and whether the kernels give the right numbers on this machine."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import metadata
from itertools import product

import torch

from quant_methods.kernels import ops, reference
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import Dense, Grouped, Trellis
from quant_methods.weights.packed import PackedWeight
from qx.cli.terminal import one_line

PACKAGES = ("qx-quant", "torch", "transformers", "accelerate", "peft", "optimum", "triton", "vllm", "sglang")
PLUGIN_GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
ROWS, COLUMNS = 128, 256
PARTS = {
    "affine": Part(Grouped(ROWS, COLUMNS, bits=4, group_size=32, zero=None)),
    "table": Part(Grouped(ROWS, COLUMNS, bits=4, group_size=32, table=tuple(step**3 / 64 for step in range(-8, 8)))),
    "trellis": Part(Trellis(ROWS, COLUMNS, 8, "mul1"), input_hadamard=128, output_hadamard=128),
    "dense": Part(Dense(ROWS, COLUMNS, "bfloat16")),
}
# The numerical contract, as a relative L2 error.
BUDGETS = {torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 1e-2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    print("versions")
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in PACKAGES:
        _show(package, _version(package) or "not installed")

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


def _version(package: str) -> str | None:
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
    for family, part in PARTS.items():
        weight = _random_weight(part, generator)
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


def _random_weight(part: Part, generator: torch.Generator) -> PackedWeight:
    fields = {}
    for name, field in part.fields().items():
        dtype = getattr(torch, field.dtype)
        if dtype.is_floating_point:
            fields[name] = torch.randn(field.shape, generator=generator).to(dtype)
        else:
            fields[name] = torch.randint(2 ** (field.bits or 16), field.shape, generator=generator).to(dtype)
    return PackedWeight.from_fields(part, fields)
