"""Builds the C++ extensions. They use Python's stable ABI and no torch, so one wheel serves every version of both.

The sources need GCC's or Clang's vector extensions, which MSVC lacks, and each instruction set has flags of its own.
setuptools' compiler classes offer neither, so this calls the compiler itself. CXX, CXXFLAGS and LDFLAGS are obeyed.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# Such as linux-x86_64, macosx-11.0-arm64 or win-amd64. _PYTHON_HOST_PLATFORM names another, to cross-compile.
TARGET = sysconfig.get_platform().replace("universal2", platform.machine())
SYSTEM = TARGET.partition("-")[0]
MACHINE = TARGET.rpartition("-")[2]

KERNELS = Path("quant_methods/kernels/cpu/src")
QUANTIZE = Path("quant_methods/quantize")
QUANTIZE_HEADERS = [*QUANTIZE.rglob("*.h"), KERNELS / "x86.h"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86_FLAGS = {
    "isa_avx2.cpp": AVX2,
    "isa_avx512.cpp": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"],
}
ISA_FLAGS = {
    "x86_64": X86_FLAGS,
    "amd64": X86_FLAGS,
    "aarch64": {"isa_neon.cpp": ["-march=armv8.2-a+dotprod"]},
    "arm64": {"isa_neon.cpp": []},  # every Apple CPU has the dot product
}.get(MACHINE, {})
FLAGS = [
    "-std=c++17",
    "-g0",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-DNDEBUG",
    "-DPy_LIMITED_API=0x030B0000",
]
GCC_KERNEL_FLAGS = ["-fvect-cost-model=cheap"]
LINK_FLAGS = {
    "macosx": ["-shared", "-undefined", "dynamic_lookup"],
    "win": ["-shared", "-O2", "-s", "-lpython3"],  # Zig builds its C++ library at the link's level of optimisation
}.get(SYSTEM, ["-shared", "-pthread", "-ldl"])
DEFAULT_COMPILER = {
    "macosx": ["c++", "-arch", MACHINE],
    "win": [sys.executable, "-m", "ziglang", "c++", "-target", "x86_64-windows-gnu"],  # Clang, which pip installs
}.get(SYSTEM, ["c++"])


def words_of(variable):
    return shlex.split(os.environ.get(variable, ""), posix=os.name == "posix")


COMPILER = words_of("CXX") or DEFAULT_COMPILER


class BuildExtensions(build_ext):
    def build_extensions(self):
        # Without a compiler, qx installs and says at run time that it is slow. With one, a failure stops the install,
        # since pip shows nothing of a build that succeeds.
        self.macros = self.compiler_macros()
        if self.macros is None:
            self.warn("there is no GCC or Clang, or no Python.h, so qx will run on its slow reference kernels")
            self.extensions.clear()
            return
        if b"#define __clang__ " not in self.macros:
            self.extensions[0].extra_compile_args += GCC_KERNEL_FLAGS
        try:
            for extension in self.extensions:
                self.build_extension(extension)
        except subprocess.CalledProcessError as error:
            raise CompileError(
                f"qx's C++ extension did not build: {error} Name another compiler in CXX, or set it to "
                "`false` to install with the slow reference kernels alone"
            ) from error

    def build_extension(self, extension):
        with ThreadPoolExecutor(self.parallel or os.cpu_count()) as pool:
            objects = list(pool.map(lambda source: self.compile(source, extension), extension.sources))
        destination = Path(self.get_ext_fullpath(extension.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        search_path = [f"-L{folder}" for folder in self.library_dirs if Path(folder).is_dir()]
        with tempfile.TemporaryDirectory() as folder:  # a linker may leave other files beside its output
            library = Path(folder, destination.name)
            subprocess.check_call([*COMPILER, *objects, *search_path, *LINK_FLAGS, *words_of("LDFLAGS"), "-o", library])
            destination.unlink(missing_ok=True)  # a running process may have it mapped
            shutil.copy(library, destination)

    def compile(self, source, extension):
        """The object file. pip builds in a new folder each time, so objects are kept by what they were made from."""
        flags = [*words_of("CXXFLAGS"), *FLAGS, *extension.extra_compile_args, *ISA_FLAGS.get(Path(source).name, [])]
        contents = [Path(path).read_bytes() for path in (source, *extension.depends)]
        digest = hashlib.sha256(repr([self.macros, flags, contents]).encode()).hexdigest()
        kept = Path("build/objects", f"{digest}.o")
        if not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            unfinished = kept.with_suffix(f".{os.getpid()}.o")
            subprocess.check_call(self.command(*flags, "-c", source, "-o", unfinished))
            unfinished.replace(kept)
        return kept

    def command(self, *arguments):
        return [*COMPILER, *(f"-I{folder}" for folder in self.include_dirs), *arguments]

    def compiler_macros(self):
        """They tell the compiler, its release and its target. None if it does not run, or lacks a header."""
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <Python.h>\n#include <vector>\n")
            try:
                return subprocess.check_output(self.command(*FLAGS, "-E", "-dM", source))
            except (OSError, subprocess.CalledProcessError):
                return None


def extension(name, sources, headers, flags):
    sources = [path.as_posix() for path in sources]
    headers = sorted(path.as_posix() for path in headers)
    return Extension(name, sources, depends=headers, extra_compile_args=flags, py_limited_api=True)


setup(
    ext_modules=[
        extension(
            "quant_methods.kernels.cpu._native",
            [KERNELS / name for name in (*ISA_FLAGS, "isa_portable.cpp", "module.cpp", "runtime.cpp")],
            KERNELS.glob("*.h"),
            ["-O2", "-ftree-vectorize", "-ffp-contract=fast"],
        ),
        extension("quant_methods.quantize._viterbi", [QUANTIZE / "viterbi.cpp"], QUANTIZE_HEADERS, ["-O3"]),
        extension(
            "quant_methods.quantize.ggml._rounding",
            [QUANTIZE / "ggml/rounding.cpp"],
            QUANTIZE_HEADERS,
            ["-O3", "-Wno-psabi"],
        ),
    ],
    cmdclass={"build_ext": BuildExtensions},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
