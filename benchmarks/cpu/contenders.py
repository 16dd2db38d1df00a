"""Whole models, each in a process of its own, timed in turns."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import llama_cpp

GPTQMODEL_PYTHON = Path(__file__).parents[2] / ".venv-gptqmodel" / "bin" / "python"
# A prefill is long enough not to need a warm-up. The repeats after a long prompt share its prefill.
WORKS = {
    "decode": ["-p", "0", "-n", "32", "-r", "1"],
    "long": ["-p", "0", "-n", "32", "-d", "2048", "-r", "3"],
    "prefill": ["-p", "512", "-n", "0", "-r", "1", "--no-warmup"],
}


class Transformers:
    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process
        self.load = self._answer()

    def rate(self, work: str) -> float:
        print(work, file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.process.args} ended early")
        return json.loads(line)


@contextmanager
def transformers(path: Path, threads: int, kind: str = "qx") -> Iterator[Transformers]:
    """With qx, with qx and an adapter ("lora"), or with gptqmodel ("stock")."""
    python = GPTQMODEL_PYTHON if kind == "stock" else sys.executable
    command = [python, "-P", Path(__file__).with_name("worker.py"), kind, path, str(threads)]
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error", "GPTQMODEL_CPU_WORKERS": "2"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | quiet, **pipes) as process:
        yield Transformers(process)


class LlamaCpp:
    def __init__(self, path: Path, threads: int) -> None:
        self.command = [llama_cpp.tool("llama-bench"), "-m", path, "-t", str(threads), "-o", "json"]
        self.attention: dict[str, str] = {}  # for each work, whether flash attention is faster

    def rate(self, work: str) -> float:
        """The first turn tries it with and without flash attention."""
        results = self._run(*WORKS[work], "-fa", self.attention.get(work, "0,1"))
        rates = [max(result["samples_ts"]) for result in results]
        self.attention.setdefault(work, str(rates.index(max(rates))))
        return max(rates)

    def load_seconds(self) -> float:
        start = time.perf_counter()
        self._run("-p", "0", "-n", "1", "-r", "1", "--no-warmup")
        return time.perf_counter() - start

    def _run(self, *flags: str) -> list[dict]:
        return json.loads(subprocess.check_output([*self.command, *flags], stderr=subprocess.DEVNULL))


def best_rates(entries: list[tuple[Transformers | LlamaCpp, str]], rounds: int) -> list[float]:
    """Tokens a second of each (contender, work), the best of `rounds` turns."""
    turns = [[contender.rate(work) for contender, work in entries] for _ in range(rounds)]
    return [max(rates) for rates in zip(*turns, strict=True)]
