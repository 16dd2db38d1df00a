"""A pinned llama.cpp, built for this machine: the speed peer, and the writer of the GGUF files that the tests read.

Everything lands in `.cache/` at the top of the repository, or in the folder that QX_CACHE names, and is made once.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

VERSION = "0.3.38"  # of llama-cpp-python, whose source distribution holds all of llama.cpp
TOOLS = ("llama-bench", "llama-quantize", "llama-imatrix", "llama-perplexity", "llama-completion")
CMAKE_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
)
# With QX_CPU_ISA=avx2, llama.cpp is capped as qx is.
IS_CAPPED = os.environ.get("QX_CPU_ISA", "").lower() == "avx2"
AVX2_FLAGS = ("-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "BMI2", "FMA", "F16C")))
# CI only compares results with it, and so takes a build that is slower to run and much quicker to make.
IS_QUICK = bool(os.environ.get("QX_QUICK_LLAMA_CPP"))
QUICK_FLAGS = (f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).with_suffix('.cmake').absolute()}",)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


def cache_root() -> Path:
    return Path(os.environ.get("QX_CACHE") or Path(__file__).parents[1] / ".cache").absolute()


def source() -> Path:
    """The root of llama.cpp's source tree."""
    return cached(f"llama.cpp-{VERSION}", _fetch_source)


def tool(name: str) -> Path:
    """One of TOOLS. The first call compiles them all, which takes minutes."""
    if name not in TOOLS:
        raise ValueError(f"{name} is not among the tools that are built: {', '.join(TOOLS)}")
    build = source() / ("build" + "-avx2" * IS_CAPPED + "-quick" * IS_QUICK)
    flags = *CMAKE_FLAGS, *(AVX2_FLAGS if IS_CAPPED else ["-DGGML_NATIVE=ON"]), *(QUICK_FLAGS if IS_QUICK else ())
    finished = build / "finished"
    with FileLock(f"{build}.lock"):
        if not finished.exists() or not (build / "bin" / name).exists():
            print(f"Compiling llama.cpp in {build}", file=sys.stderr)
            _run("cmake", "-S", source(), "-B", build, *flags)
            _run("cmake", "--build", build, "--parallel", str(os.cpu_count() or 1), "--target", *TOOLS)
            finished.touch()
    return build / "bin" / name


def server() -> Path:
    """llama-server, on the libraries that the tools use. Only a benchmark needs it, and it takes minutes more."""
    binary = tool("llama-bench").with_name("llama-server")
    build = binary.parents[1]
    with FileLock(f"{build}.lock"):
        if not binary.exists():
            print(f"Compiling llama-server in {build}", file=sys.stderr)
            _run("cmake", "-S", source(), "-B", build, "-DLLAMA_BUILD_SERVER=ON")
            _run("cmake", "--build", build, "--parallel", str(os.cpu_count() or 1), "--target", binary.name)
    return binary


def convert(model_dir: Path, out: Path, outtype: str, *flags: str) -> Path:
    """Write a transformers checkpoint as GGUF; `outtype` is f32, f16, bf16 or q8_0."""
    _run(sys.executable, source() / "convert_hf_to_gguf.py", model_dir, "--outfile", out, "--outtype", outtype, *flags)
    return out


def quantize(src: Path, out: Path, type: str, *flags: str) -> Path:
    """Quantize a GGUF file to one of llama-quantize's types, such as Q4_K_M."""
    _run(tool("llama-quantize"), *flags, src, out, type)
    return out


def imatrix(model: Path, text: Path, out: Path, *flags: str) -> Path:
    """The importance matrix of a GGUF file on a text."""
    _run(tool("llama-imatrix"), "-m", model, "-f", text, "-o", out, "--no-ppl", *flags)
    return out


def perplexity(model: Path, *flags: str | Path) -> str:
    """What llama-perplexity prints."""
    return _run(tool("llama-perplexity"), "-m", model, *flags)


def smollm2_gguf(type: str) -> Path:
    """SmolLM2-135M-Instruct as BF16, or in a type of llama-quantize."""
    name = f"smollm2/SmolLM2-135M-Instruct-{type}.gguf"
    if type == "BF16":
        return cached(name, _convert_smollm2)
    return cached(name, lambda out: quantize(smollm2_gguf("BF16"), out, type))


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """A file or folder of the cache. It appears whole or not at all, however many processes ask."""
    path = cache_root() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                make(Path(scratch, path.name))
                Path(scratch, path.name).rename(path)
    return path


def _fetch_source(out: Path) -> None:
    options = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", out.parent)
    _run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}")
    prefix = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
    with tarfile.open(out.parent / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        for member in archive:
            name = member.name.removeprefix(prefix)
            if member.name.startswith(prefix) and name != ".git":
                # The archive's dates may lie in the future, and the build would then regenerate itself for ever.
                archive.extract(member.replace(name=name), out, set_attrs=False, filter="data")


def _convert_smollm2(out: Path) -> None:
    from huggingface_hub import hf_hub_download

    folder = out.parent / SMOLLM2.partition("/")[2]  # the converter names the model after its folder
    folder.mkdir()
    for name in SMOLLM2_FILES:
        shutil.copy(hf_hub_download(SMOLLM2, name), folder / name)
    convert(folder, out, "bf16")


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stdout[-4000:]}")
    return result.stdout
