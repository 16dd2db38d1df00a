"""What llama.cpp's library for images makes of an mmproj file. Compiling it takes a minute or two, once."""

import hashlib
import subprocess
from pathlib import Path

import torch

from benchmarks import llama_cpp

PROBE = Path(__file__).with_name("mtmd_probe.cpp")
CORE = ("mtmd", "mtmd-audio", "mtmd-graph", "mtmd-image", "mtmd-model", "mtmd-subcontext")


def embeddings(model, mmproj, picture):
    """Of all of a picture's tokens, as one vector."""
    command = [_program(), model, mmproj, *map(str, picture.size)]
    done = subprocess.run(command, input=picture.tobytes(), capture_output=True)
    if done.returncode:
        raise RuntimeError(f"llama.cpp failed on {mmproj}:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return torch.frombuffer(bytearray(done.stdout), dtype=torch.float32)


def _program():
    version = hashlib.sha256(PROBE.read_bytes()).hexdigest()[:12]
    return llama_cpp.cached(f"mtmd-probe-{llama_cpp.VERSION}-{version}", _link)


def _link(out):
    objects = llama_cpp.cached(f"mtmd-objects-{llama_cpp.VERSION}", _compile_library).iterdir()
    libraries = llama_cpp.tool("llama-bench").parent
    linking = (f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-lggml-base", "-pthread")
    _compile(PROBE, *objects, "-o", out, *linking)


def _compile_library(folder):
    """Without optimisation, which is several times as quick. The arithmetic is in ggml."""
    folder.mkdir()
    sources, towers = llama_cpp.source() / "tools" / "mtmd", folder.with_name("towers.cpp")
    towers.write_text("".join(f'#include "{path}"\n' for path in sorted(sources.glob("models/*.cpp"))))
    for path in towers, *(sources / f"{name}.cpp" for name in CORE):
        _compile("-c", path, "-o", folder / f"{path.stem}.o")


def _compile(*arguments):
    headers = (f"-I{llama_cpp.source() / folder}" for folder in ("include", "ggml/include", "tools/mtmd", "vendor"))
    subprocess.run(["c++", "-std=c++17", "-w", *headers, *arguments], check=True)
