"""The extensions for macOS and Windows, built here by setup.py with Zig's Clang. Nothing here can run the former."""

import os
import shutil
import struct
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from benchmarks.llama_cpp import cached
from quant_methods.kernels import cpu

pytestmark = pytest.mark.platforms
ROOT = Path(__file__).parents[2]
MODULES = ["_native", "_rounding", "_viterbi"]
MACH_O_64, ARM_64 = 0xFEEDFACF, 0x0100000C


def python_for(platform):
    """That system's own build of Python, for its headers and libraries."""
    command = ["micromamba", "create", "-qy", "-c", "conda-forge", "--platform", platform, "python=3.11", "-p"]
    return cached(f"python-3.11-{platform}", lambda out: subprocess.check_call([*command, out]))


def build(out, platform, *options, compiler=""):
    variables = {"_PYTHON_HOST_PLATFORM": platform, "CXX": compiler}
    command = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib", out, *options]
    subprocess.check_call(command, cwd=ROOT, env=os.environ | variables)
    libraries = {path.name.partition(".")[0]: path for path in out.rglob("*") if path.is_file()}
    assert sorted(libraries) == MODULES
    return libraries


def test_the_extensions_compile_and_link_for_macos(tmp_path):
    headers = python_for("osx-arm64") / "include/python3.11"
    compiler = f"{sys.executable} -m ziglang c++ -target aarch64-macos.11.0"
    libraries = build(tmp_path, "macosx-11.0-arm64", "--include-dirs", headers, compiler=compiler)
    for name, path in libraries.items():
        code = path.read_bytes()
        assert struct.unpack_from("<2I", code) == (MACH_O_64, ARM_64)
        assert f"_PyInit_{name}\0".encode() in code
    assert b"neon\0" in libraries["_native"].read_bytes()


def test_the_extensions_for_windows_run_under_wine(tmp_path):
    python = python_for("win-64")
    libraries = build(tmp_path, "win-amd64", "--include-dirs", python / "include", "--library-dirs", python / "libs")
    for name, path in libraries.items():
        assert b"python3.dll" in path.read_bytes() and b"python311.dll" not in path.read_bytes()
        path.rename(path.with_name(f"{name}.pyd"))
    only_python = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "quant_methods", tmp_path / "quant_methods", ignore=only_python, dirs_exist_ok=True)

    torch = f"torch=={version('torch').removesuffix('+cpu')}"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--only-binary", ":all:", "--no-deps"]
    pip += ["--platform", "win_amd64", "--python-version", "3.11", torch, "numpy", "typing_extensions", "filelock"]
    pip += ["regex", "gguf", "pyyaml", "tqdm", "--target"]
    packages = cached(f"windows-{torch}", lambda out: subprocess.check_call([*pip, out]))
    variables = {
        "WINEPREFIX": str(tmp_path / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=",  # Microsoft's own C library, and no .NET or browser
        "KMP_AFFINITY": "disabled",  # Wine lacks a call that torch's OpenMP makes for it
        "PYTHONPATH": f"{tmp_path};{packages}",
    }
    command = ["wine", python / "python.exe", ROOT / "tests/packaging/smoke.py"]
    # Under Wine, Python starts only if its standard streams are pipes.
    result = subprocess.run(command, env=os.environ | variables, input="", capture_output=True, text=True)
    assert result.stdout.strip() == f"qx works on 2 threads with {', '.join(cpu.ISAS)}", result.stderr
