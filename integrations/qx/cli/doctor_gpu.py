"""`qx doctor --gpu`: a report in Markdown on the kernels of the current GPU. It needs no download."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from quant_methods.kernels import ops, reference
from quant_methods.kernels.samples import SAMPLES, sample_weight
from quant_methods.weights.packed import PackedWeight
from qx.cli.doctor_host import BUDGETS, PACKAGES, installed_version
from qx.cli.terminal import one_line

OUTPUTS, INPUTS = 256, 512
ROW_COUNTS = (1, 200, 600)  # a narrow tile, a wide one, and scratch memory
TIMED = ("4-bit g128", "Q4_K", "EXL3 4 bits")
TIMED_ROWS = (1, 16, 256)
LORA_ROWS = 2048
Check = Callable[[], float]  # gives a relative L2 error


def examine() -> None:
    if not torch.cuda.is_available():
        raise ValueError(f"there is no GPU that torch {torch.__version__} can use")
    if ops.backend_name("cuda") != "triton":
        raise ValueError("Triton did not load, so the GPU has only the slow reference kernels")
    from quant_methods.kernels.triton.timing import LAYERS

    device, start = torch.device("cuda", torch.cuda.current_device()), time.monotonic()
    print("## qx doctor --gpu\n")
    _print_machine(device)
    print("\n### Kernels against the reference\n")
    failures = print_checks(kernel_checks(device, list(SAMPLES)))
    print("\n### One layer of an 8B model\n")
    if failures:
        print("Not timed, as a check failed.")
        raise ValueError(f"{len(failures)} of the GPU's checks failed, first: {failures[0]}")
    if _has_bfloat16(device):
        print_times(device, LAYERS, TIMED, TIMED_ROWS, LORA_ROWS)
    else:
        print("Not timed, as the comparison is with bfloat16, which this GPU lacks.")
    print(f"\nEvery check passed, in {time.monotonic() - start:.0f} s.")


def kernel_checks(device: torch.device, names: Sequence[str]) -> Iterator[tuple[str, str, torch.dtype, Check]]:
    """The weight, the work and the dtype of each. They call the bare kernels, which cannot fall back."""
    from quant_methods.kernels.triton import dequantizing, mixture, multiplying

    torch.set_float32_matmul_precision("highest")
    dtypes = [dtype for dtype in BUDGETS if dtype is not torch.bfloat16 or _has_bfloat16(device)]
    usual = torch.bfloat16 if _has_bfloat16(device) else torch.float16
    for name in names:
        weight = sample_weight(name, OUTPUTS, INPUTS, device)
        stored, ids = (weight.data, weight.layout), torch.tensor([0, OUTPUTS - 1], device=device)
        for dtype in dtypes if name == names[0] else [usual]:
            for rows in ROW_COUNTS:
                x = _random(rows, INPUTS, dtype, device)
                yield name, f"product of {rows}", dtype, partial(_error, multiplying.linear, x, *stored)
        gradient = _random(16, OUTPUTS, usual, device)
        yield name, "backward", usual, partial(_error, multiplying.linear_transposed, gradient, *stored)
        yield name, "lookup", usual, partial(_error, dequantizing.lookup, ids, *stored, usual)

    name = names[0]
    gate_up = [sample_weight(name, 2 * OUTPUTS, INPUTS, device, seed) for seed in range(3)]
    down = [sample_weight(name, INPUTS, OUTPUTS, device, seed) for seed in range(3)]
    for rows in 1, 40:
        arguments = *_routed(rows, usual, device), gate_up, down, "silu", True
        yield name, f"experts on {rows}", usual, partial(_error, mixture.experts, *arguments)
    if device.type == "cuda":
        yield name, "CUDA graph", usual, partial(_replay_error, gate_up, down, usual)


def print_checks(checks: Iterator[tuple[str, str, torch.dtype, Check]]) -> list[str]:
    """Returns those that failed."""
    failures = []
    print("| Weight | Work | Dtype | Relative error |\n|---|---|---|---|")
    for name, work, dtype, check in checks:
        try:
            error = check()
            passed, result = error <= BUDGETS[dtype], f"{error:.1e}"
        except Exception as fault:
            passed, result = False, one_line(f"{type(fault).__name__}: {fault}")[-300:].replace("|", "/")
        result = result if passed else f"**FAILED** {result}"
        print(f"| {name} | {work} | {str(dtype).removeprefix('torch.')} | {result} |", flush=True)
        failures += [] if passed else [f"{name}, {work}"]
    return failures


def print_times(
    device: torch.device, layers: Sequence[tuple[int, int]], names: Sequence[str], rows: Sequence[int], lora_rows: int
) -> None:
    from quant_methods.kernels.triton import timing

    for line in timing.table(device, layers, rows, names):
        print(line, flush=True)
    own = timing.lora_step_time(partial(timing.qx_nf4, device), device, layers, lora_rows)
    print(f"\nA LoRA step on NF4 with {lora_rows} rows takes {own:.0f} microseconds.", end=" ")
    if find_spec("bitsandbytes") is None:
        print("Install bitsandbytes to compare it with that.")
        return
    peer = timing.lora_step_time(partial(timing.bitsandbytes_nf4, device), device, layers, lora_rows)
    print(f"On bitsandbytes it takes {peer:.0f}, so qx is {peer / own:.2f} times as fast. The target is 1.")


def _has_bfloat16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def _print_machine(device: torch.device) -> None:
    properties = torch.cuda.get_device_properties(device)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    capability, gigabytes = f"{properties.major}.{properties.minor}", properties.total_memory / 2**30
    print(f"- {properties.name}, capability {capability}, {gigabytes:.0f} GiB, {runtime}")
    print(f"- Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    versions = {package: installed_version(package) for package in (*PACKAGES, "bitsandbytes")}
    print("-", ", ".join(f"{package} {one_line(version)}" for package, version in versions.items() if version))


def _random(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.randn(rows, width, generator=torch.Generator().manual_seed(rows)) / 8).to(device, dtype)


def _routed(rows: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    ids = torch.arange(2 * rows, device=device).view(rows, 2) % 3
    return _random(rows, INPUTS, dtype, device), ids, _random(rows, 2, torch.float32, device)


def _error(kernel: Callable[..., Tensor], *arguments: Any) -> float:
    """The reference runs on the CPU, so that no setting or fault of the GPU touches it."""
    wanted = getattr(reference, kernel.__name__)(*map(_for_reference, arguments))
    return _distance(kernel(*arguments), wanted)


def _for_reference(value: Any) -> Any:
    if isinstance(value, list):
        return [PackedWeight(weight.layout, weight.data.cpu()) for weight in value]
    if isinstance(value, Tensor):
        return value.cpu().float() if value.is_floating_point() else value.cpu()
    return value


def _replay_error(gate_up: list[PackedWeight], down: list[PackedWeight], dtype: torch.dtype) -> float:
    """A product, experts and a lookup through the public ops, replayed on other inputs than were captured."""
    table = gate_up[0]

    def layer(x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        x = ops.linear(x + ops.lookup(ids[:, 0], table.data, table.layout, dtype) / 8, table.data, table.layout)
        return ops.experts(x / 8, ids, shares, gate_up, down, "silu")

    x, ids, shares = _routed(4, dtype, table.data.device)
    layer(x, ids, shares)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer(x, ids, shares)
    x.neg_()
    ids.copy_(ids.flip(0))
    graph.replay()
    return _distance(replayed, layer(x, ids, shares))


def _distance(actual: Tensor, wanted: Tensor) -> float:
    wanted = wanted.cpu().double()
    return ((actual.cpu() - wanted).norm() / wanted.norm()).item()
