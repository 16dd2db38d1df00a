"""What the commands print. A checkpoint's strings come from strangers, so they stay plain text."""

from __future__ import annotations

import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from quant_methods.errors import plain

_LONGEST_ERROR = 2000
_EXTRAS = {
    "transformers": "transformers",
    "accelerate": "transformers",
    "jinja2": "transformers",
    "prompt_toolkit": "transformers",
    "peft": "peft",
    "matplotlib": "plot",
}


def one_line(text: object) -> str:
    return " ".join(plain(text).split())


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def size(nbytes: float) -> str:
    if nbytes >= 1e9:
        return f"{nbytes / 1e9:,.2f} GB"
    if nbytes >= 1e6:
        return f"{nbytes / 1e6:,.1f} MB"
    return f"{nbytes / 1e3:,.1f} kB"


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `report(done, total)`, which draws a bar on a terminal and prints each tenth elsewhere."""
    from rich.progress import Progress

    errors = console(stderr=True)
    tenths = -1
    with Progress(console=errors, disable=not errors.is_terminal) as bar:
        task = bar.add_task(label, total=None)

        def report(done: int, total: int) -> None:
            nonlocal tenths
            bar.update(task, completed=done, total=total)
            now = 10 * done // max(total, 1)
            if not errors.is_terminal and now > tenths:
                tenths = now
                errors.print(f"{label}: {10 * now}%")

        yield report


class _PlainRecord(logging.LogRecord):
    """Libraries log a checkpoint's names as they are, among colour codes of their own."""

    def getMessage(self) -> str:
        return plain(re.sub("\x1b\\[[0-9;]*m", "", super().getMessage()))


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command, and report its failure in one line. QX_DEBUG=1 gives the traceback."""
    usual_record = logging.getLogRecordFactory()
    logging.setLogRecordFactory(_PlainRecord)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a name or an answer may lie outside the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        status = command() or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("\nqx: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `qx ... | head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("QX_DEBUG") == "1":
            raise
        print(f"qx: error: {one_line(_explain(error))[:_LONGEST_ERROR]}", file=sys.stderr)
        return 1
    finally:
        logging.setLogRecordFactory(usual_record)
    return status


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        return f'this needs {error.name}: pip install "qx-quant[{_EXTRAS[error.name]}]"'
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, ValueError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (QX_DEBUG=1 shows the traceback)"
