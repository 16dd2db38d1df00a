"""Compile kernels for a GPU that is not there, and read the machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.language import target_info
from triton.runtime import jit

from quant_methods.kernels.triton import tiles

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (75, 80, 89, 90, 100, 120)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


@contextmanager
def compiling_for(name):
    """Every launch is compiled, specialized for its arguments as usual, and collected in place of being run."""
    target, launch, compiled = TARGETS[name], jit.JITFunction.run, {}
    hardware = tiles.Hardware.of(132, target.arch // 10 if target.backend == "cuda" else 9, target.backend == "hip")
    driver = SimpleNamespace(
        get_current_device=lambda: name, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        binary = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
        compiled[binary.hash] = binary

    with (
        mock.patch.object(tiles, "hardware", lambda device: hardware),
        mock.patch.object(target_info, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield compiled.values()


class MachineCode:
    def __init__(self, binary):
        self.name, self.shared_bytes = binary.name, binary.metadata.shared
        self.threads = binary.metadata.target.warp_size * binary.metadata.num_warps
        if "cubin" in binary.asm:
            self._read_sass(binary.asm["cubin"])
        else:
            self._read_amdgcn(binary.asm["amdgcn"])

    def _read_sass(self, cubin):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
            text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        self.registers, self.spilled_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
        lines = re.findall(r"/\*(\w{4,})\*/\s+(?:@\S+ )?([\w.]+)([^;]*);", text)
        self._lines = [(int(address, 16), opcode) for address, opcode, _ in lines]
        branches = [(at, operands) for at, opcode, operands in lines if opcode.partition(".")[0] == "BRA"]
        self._jumps = [(int(operands.split()[-1], 16), int(at, 16)) for at, operands in branches]

    def _read_amdgcn(self, text):
        self.registers = int(re.search(r"\.vgpr_count:\s+(\d+)", text)[1])
        self.spilled_bytes = int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", text)[1])
        lines = list(enumerate(re.findall(r"^(?:(\.LBB\w+):|\t([a-z]\w+) ?(\S*))", text, re.MULTILINE)))
        labels = {label: at for at, (label, _, _) in lines if label}
        self._lines = [(at, opcode) for at, (_, opcode, _) in lines if opcode]
        self._jumps = [(labels[operand], at) for at, (_, opcode, operand) in lines if "branch" in opcode]

    def opcodes(self, start=0, stop=float("inf")):
        return Counter(opcode for address, opcode in self._lines if start <= address <= stop)

    def main_loop(self):
        """The opcodes within the longest backward branch that stays clear of the kernel's end."""
        ends = [at for at, opcode in self._lines if opcode in ("EXIT", "s_endpgm")]
        loops = [(start, stop) for start, stop in self._jumps if start < stop <= ends[-1]]
        return self.opcodes(*max(loops, key=lambda loop: loop[1] - loop[0]))
