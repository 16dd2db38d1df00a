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
from triton.runtime import jit

from quant_methods.kernels.triton import tiles


@contextmanager
def compiling_for(capability):
    """Every launch is compiled, specialized for its arguments as usual, and collected in place of being run."""
    target, launch, compiled = GPUTarget("cuda", capability, 32), jit.JITFunction.run, {}
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        binary = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
        compiled[binary.hash] = binary

    with (
        mock.patch.object(tiles, "hardware", lambda device: tiles.Hardware(132, capability == 90)),
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield compiled.values()


class MachineCode:
    def __init__(self, binary):
        self.name, self.shared_bytes, self.threads = binary.name, binary.metadata.shared, 32 * binary.metadata.num_warps
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
            self.text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        self.registers, self.spilled_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", self.text).groups())
        self._lines = [
            (int(address, 16), opcode, operands)
            for address, opcode, operands in re.findall(r"/\*(\w{4,})\*/\s+(?:@\S+ )?([\w.]+)([^;]*);", self.text)
        ]

    def opcodes(self, start=0, stop=float("inf")):
        return Counter(opcode for address, opcode, _ in self._lines if start <= address <= stop)

    def main_loop(self):
        """The opcodes within the longest backward branch."""
        jumps = [(int(operands.split()[-1], 16), at) for at, opcode, operands in self._lines if opcode == "BRA"]
        return self.opcodes(*max(jumps, key=lambda jump: jump[1] - jump[0]))
