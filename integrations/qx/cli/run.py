"""`qx run`: run a command with `qx.enable()` in effect, in its child processes too."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", metavar="COMMAND", help="a console script such as lm-eval, python, or a .py file")
    rest = parser.add_argument("arguments", metavar="...", nargs=argparse.REMAINDER, help="its arguments")
    rest.required = False


def run(args: argparse.Namespace) -> int:
    command = [*_program(args.command), *args.arguments]
    search_path = filter(None, (str(STARTUP), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    if sys.platform == "win32":  # its exec returns to the shell while the command still runs
        return subprocess.call(command, env=environment)
    os.execve(command[0], command, environment)


def _program(name: str) -> list[str]:
    """qx's own environment comes first, also if it has not been activated."""
    if name.endswith(".py") and Path(name).is_file():
        return [sys.executable, name]
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if found is None:
        raise ValueError(f"{name} is neither a command nor a .py file")
    return [found]
