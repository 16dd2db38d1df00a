"""The `qx` command.

Each command is the module of its name, with `add_arguments(parser)` and `run(args)`. Only the chosen one is imported,
and it imports torch only in `run`, so that help and usage errors come at once.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from qx.cli.terminal import exit_status, plain

__all__ = ["main"]

COMMANDS = {
    "chat": "talk with a model",
    "generate": "answer a prompt with a quantized model",
    "run": "run a Python tool, such as lm-eval or trl, so that it loads quantized models through qx",
    "inspect": "show a checkpoint's format, size and faults, from its headers",
    "dequantize": "write any checkpoint as dense safetensors",
    "quantize": "make a GGUF file, or an EXL3, GPTQ or AWQ checkpoint",
    "convert": "repack a quantized checkpoint in another format, changing no weight",
    "eval": "measure perplexity, and how far checkpoints of one model lie from it",
    "doctor": "show versions, plugins and kernels, and check the kernels",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(plain(message))  # it quotes the arguments, which a shell's * takes from file names


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> NoReturn:
        from importlib.metadata import version  # slow to import

        print(f"qx {version('qx-quant')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _run(sys.argv[1:] if argv is None else argv))


def _run(argv: Sequence[str]) -> int | None:
    parser = _Parser(prog="qx", description="Run, examine and convert quantized language models.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(module=f"qx.cli.{name}")
        if name in argv[:1]:
            import_module(f"qx.cli.{name}").add_arguments(command)
    args = parser.parse_args(argv)
    return import_module(args.module).run(args)
