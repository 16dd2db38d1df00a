"""Builds the C++ extensions. They use Python's stable ABI and no torch, so one wheel serves every version of both."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError

KERNELS = Path("quant_methods/kernels/cpu/src")
QUANTIZE = Path("quant_methods/quantize")
QUANTIZE_HEADERS = [str(QUANTIZE / "buffer.h")]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
ISA_FLAGS = {
    "x86_64": {
        "isa_avx2.cpp": AVX2,
        "isa_avx512.cpp": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"],
    },
    "aarch64": {"isa_neon.cpp": ["-march=armv8.2-a+dotprod"]},
}.get(platform.machine().replace("arm64", "aarch64"), {})
GCC_FLAGS = ["-fvect-cost-model=cheap", "-Wno-maybe-uninitialized"]
FLAGS = [
    "-std=c++17",
    "-g0",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-wrapv",
    "-Wno-uninitialized",
    "-DPy_LIMITED_API=0x030B0000",
]


class BuildEachForItsIsa(build_ext):
    def build_extensions(self):
        # Without a compiler, qx installs and says at run time that it is slow. With one, a failure stops the install,
        # since pip shows nothing of a build that succeeds.
        if self.compiler.compiler_type != "unix" or not self.compiles("#include <Python.h>\n#include <vector>\n"):
            self.warn("there is no GCC or Clang, or no Python.h, so qx will run on its slow reference kernels")
            self.extensions.clear()
            return
        if "clang" not in subprocess.check_output([*self.compiler.compiler_cxx, "--version"], text=True):
            self.extensions[0].extra_compile_args += GCC_FLAGS
        self.compile_each_source_apart()
        try:
            super().build_extensions()
        except CCompilerError as error:
            raise CompileError(
                f"qx's C++ extension did not build: {error}. Name another compiler in CC and CXX, or set both to "
                "`false` to install with the slow reference kernels alone"
            ) from error

    def compiles(self, code):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(code)
            try:
                self.compiler.compile([str(source)], output_dir=folder)
            except CCompilerError:
                return False
        return True

    def compile_each_source_apart(self):
        compile_all = self.compiler.compile

        def compile_each(sources, extra_postargs, depends, **options):
            def compile_one(source):
                flags = extra_postargs + ISA_FLAGS.get(Path(source).name, [])
                # pip builds in a new folder each time, so objects are kept by what they were made from.
                inputs = [
                    source,
                    self.compiler.compiler_so,
                    self.compiler.compiler_cxx,
                    flags,
                    options["macros"],
                    *(Path(it).read_bytes() for it in (source, *depends)),
                ]
                kept = Path("build/objects", hashlib.sha256(repr(inputs).encode()).hexdigest() + ".o")
                if not kept.exists():
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(compile_all([source], extra_postargs=flags, **options)[0], kept.with_suffix(".part"))
                    kept.with_suffix(".part").replace(kept)
                return str(kept)

            with ThreadPoolExecutor(self.parallel or os.cpu_count()) as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_each


def extension(name, sources, flags, **options):
    return Extension(name, list(map(str, sources)), extra_compile_args=FLAGS + flags, py_limited_api=True, **options)


setup(
    ext_modules=[
        extension(
            "quant_methods.kernels.cpu._native",
            [KERNELS / name for name in (*ISA_FLAGS, "isa_portable.cpp", "module.cpp", "runtime.cpp")],
            ["-O2", "-ftree-vectorize", "-ffp-contract=fast"],
            depends=sorted(map(str, KERNELS.glob("*.h"))),
            libraries=["dl"] if sys.platform == "linux" else [],
        ),
        extension("quant_methods.quantize._viterbi", [QUANTIZE / "viterbi.cpp"], ["-O3"], depends=QUANTIZE_HEADERS),
        extension(
            "quant_methods.quantize.ggml._rounding",
            [QUANTIZE / "ggml/rounding.cpp"],
            ["-O3", "-Wno-psabi"],
            depends=QUANTIZE_HEADERS,
        ),
    ],
    cmdclass={"build_ext": BuildEachForItsIsa},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
