"""The `qx` command.

Each command is the module of its name, with `add_arguments(parser)` and `run(args)`. Only the chosen one is imported,
so `qx inspect` and `qx --help` never wait for torch.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from qx.cli.terminal import exit_status, plain

__all__ = ["main"]

COMMANDS = {
    "generate": "answer a prompt with a quantized model",
    "inspect": "show a checkpoint's format, size and faults, from its headers",
    "dequantize": "write any checkpoint as dense safetensors",
    "quantize": "make an EXL3, GPTQ or AWQ checkpoint",
    "convert": "repack a quantized checkpoint in another format, changing no weight",
    "eval": "compare the size and quality of checkpoints of one model",
    "doctor": "show versions, plugins and kernels, and check the kernels",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(plain(message))  # it quotes the arguments, which a shell's * takes from file names


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _run(sys.argv[1:] if argv is None else argv))


def _run(argv: Sequence[str]) -> int | None:
    parser = _Parser(prog="qx", description="Run, examine and convert quantized language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:
            module = import_module(f"qx.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    return args.run(args)
