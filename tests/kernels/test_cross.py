"""Instruction sets that this CPU may lack: NEON, cross-compiled and run under qemu, and AVX-512, through SIMDe."""

import struct
import subprocess
from pathlib import Path

import pytest
import torch

from quant_methods.kernels import cpu, reference
from quant_methods.kernels.cpu.plan import describe
from quant_methods.weights.matrices import GRIDS
from quant_methods.weights.tables import grid_nibbles
from tests.corpus import relative_error
from tests.kernels.contract import check_contract
from tests.kernels.weights import kinds, random_weight

SOURCE = Path(cpu.__file__).parent / "src"
SIMDE = ["-include", Path(__file__).with_name("emulated_avx512.h"), "-Wno-psabi"]
TARGETS = {
    "neon": (["aarch64-linux-gnu-g++", "-static", "-march=armv8.2-a+dotprod"], ["qemu-aarch64", "-cpu", "max"]),
    "avx512": (["g++", "-mavx2", "-mfma", "-mf16c", *SIMDE], []),
}
KINDS = {name: part for name, part in kinds().items() if name != "row-trellis"}  # which has no native product
pytestmark = pytest.mark.cross


@pytest.fixture(scope="module", params=[pytest.param(isa, marks=pytest.mark.xdist_group(isa)) for isa in TARGETS])
def run(request, tmp_path_factory):
    """Sends each value as its name, its size and its bytes, and reads the result into `out`."""
    (compiler, emulator), program = TARGETS[request.param], tmp_path_factory.mktemp("cross") / "driver"
    sources = Path(__file__).with_name("driver.cpp"), SOURCE / f"isa_{request.param}.cpp", SOURCE / "runtime.cpp"
    flags = "-std=c++17", "-O1", "-fno-strict-aliasing", f"-I{SOURCE}", f"-DTESTED=qx::{request.param}_kernels"
    subprocess.check_call([*compiler, *flags, *sources, "-o", program])

    def call(out, **values):
        for name, value in ({"out_bytes": out.nbytes, "x_dtype": cpu.CODES[out.dtype]} | values).items():
            if isinstance(value, torch.Tensor):
                value = value.contiguous().view(torch.uint8).numpy().tobytes()
            elif not isinstance(value, bytes):
                value = struct.pack("2d", *(value if isinstance(value, tuple) else (value, 0)))
            process.stdin.write(f"{name} {len(value)} ".encode() + value)
        process.stdin.flush()
        return torch.frombuffer(bytearray(process.stdout.read(out.nbytes)), dtype=out.dtype).view(out.shape)

    with subprocess.Popen([*emulator, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield call


@pytest.mark.parametrize("kind", KINDS)
def test_products_keep_the_numerical_contract(run, kind):
    weight = random_weight(KINDS[kind])
    described = describe(weight.part, 0, 0) | ({"grid": grid_nibbles(kind)[0]} if kind in GRIDS else {})

    def linear(x, exact):
        inputs = x.float() if exact else x
        out = inputs.new_empty(len(x), weight.layout.out_features)
        return run(out, **described, data=weight.data, x_rows=len(x), x=inputs).to(x.dtype)

    check_contract(weight, reference.dequantize(weight.data, weight.layout, torch.float32), linear)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("heads", "positions"), [(1, 1), (3, 37)])
def test_attention_matches_torch(run, dtype, heads, positions):
    query, key, value = (torch.randn(1, count, positions, 48).to(dtype) for count in (heads, 1, 1))
    floats = query.float(), key.float(), value.float()
    wanted = torch.nn.functional.scaled_dot_product_attention(*floats, is_causal=True, scale=1, enable_gqa=True)
    sizes = {"heads": heads, "positions": positions, "width": 48}
    actual = run(query.transpose(1, 2), **sizes, key=key, value=value, query=query)
    assert relative_error(actual, wanted.transpose(1, 2)) < torch.finfo(dtype).eps / 2
