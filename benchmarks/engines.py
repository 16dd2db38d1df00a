"""Starts real vLLM and SGLang servers through the Makefile, and llama.cpp's, for the benchmarks and the tests."""

from __future__ import annotations

import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

from benchmarks import llama_cpp

ENGINES = ("vllm", "sglang")
LLAMA_SERVER = "llama-server"
ROOT = Path(__file__).parents[1]
MODEL_NAME = "model"
START_SECONDS = 900


@dataclass(frozen=True)
class Server:
    engine: str
    url: str
    log: Path
    pid: int


def make_command(verb: str, engine: str, *arguments: object, **variables: object) -> list[str]:
    """`make serve-ENGINE` or `make run-ENGINE`, in the environment as it stands."""
    variables["ARGS"] = shlex.join(map(str, arguments))
    settings = [f"{name}={value}" for name, value in variables.items()]
    return ["make", "-s", "-C", str(ROOT), f"--old-file=.venv-{engine}/installed", f"{verb}-{engine}", *settings]


def serve(
    engine: str, model: Path | str, *flags: object, with_qx: bool = True, env: Mapping[str, str] = {}
) -> AbstractContextManager[Server]:
    port = _free_port()
    variables = {"MODEL": model, "PORT": port} | ({} if with_qx else {"QUANTIZATION": ""})
    command = make_command("serve", engine, "--served-model-name", MODEL_NAME, *flags, **variables)
    return _running(engine, command, port, env)


def serve_llama_cpp(model: Path, *flags: object) -> AbstractContextManager[Server]:
    port = _free_port()
    command = [
        llama_cpp.server(),
        "--model",
        model,
        "--alias",
        MODEL_NAME,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        *flags,
    ]
    return _running(LLAMA_SERVER, list(map(str, command)), port, {})


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _running(engine: str, command: list[str], port: int, env: Mapping[str, str]) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile(prefix=f"{engine}-", suffix=".log") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **env}, process_group=0)
        server = Server(engine, f"http://127.0.0.1:{port}", Path(log.name), process.pid)
        try:
            _wait_until_healthy(server, process)
            yield server
        except Exception as error:
            error.add_note(f"The end of {engine}'s log:\n{server.log.read_text(errors='replace')[-12000:]}")
            raise
        finally:
            # A polite stop first, so that the engine frees its shared memory.
            for stop in signal.SIGTERM, signal.SIGKILL:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, stop)
                    process.wait(10)


def _wait_until_healthy(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(URLError, OSError), urlopen(f"{server.url}/health", timeout=60):
            return
        time.sleep(0.5)
    raise RuntimeError(f"{server.engine} did not start")
