"""Builds the C++ extensions. They use Python's stable ABI and no torch, so one wheel serves every version of both."""

import hashlib
import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("quant_methods/kernels/cpu/src")
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
ISA_FLAGS = {
    "x86_64": {
        "isa_avx2.cpp": AVX2,
        "isa_avx512.cpp": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"],
    },
    "aarch64": {"isa_neon.cpp": ["-march=armv8.2-a+dotprod"]},
}.get(platform.machine().replace("arm64", "aarch64"), {})
# Apple's compiler has no OpenMP; the kernels then run on one thread.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
FLAGS = [
    "-std=c++17",
    "-g0",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-wrapv",
    "-Wno-maybe-uninitialized",
    "-Wno-uninitialized",
    "-DPy_LIMITED_API=0x030B0000",
]


class BuildEachForItsIsa(build_ext):
    def build_extensions(self):
        compile_all = self.compiler.compile

        def compile_each(sources, extra_postargs, depends, **options):
            def compile_one(source):
                flags = extra_postargs + ISA_FLAGS.get(Path(source).name, [])
                # pip builds in a new folder each time, so objects are kept by what they were made from.
                inputs = [
                    source,
                    self.compiler.compiler_so,
                    flags,
                    *(Path(it).read_bytes() for it in (source, *depends)),
                ]
                kept = Path("build/objects", hashlib.sha256(repr(inputs).encode()).hexdigest() + ".o")
                if not kept.exists():
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(compile_all([source], extra_postargs=flags, **options)[0], kept.with_suffix(".part"))
                    kept.with_suffix(".part").replace(kept)
                return str(kept)

            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_each
        super().build_extensions()


def extension(name, sources, flags, **options):
    # Optional: without a compiler, qx still installs and runs on its reference kernels.
    return Extension(
        name, list(map(str, sources)), extra_compile_args=FLAGS + flags, py_limited_api=True, optional=True, **options
    )


setup(
    ext_modules=[
        extension(
            "quant_methods.kernels.cpu._native",
            [KERNELS / name for name in (*ISA_FLAGS, "isa_portable.cpp", "module.cpp", "runtime.cpp")],
            ["-O2", "-ftree-vectorize", "-fvect-cost-model=cheap" if OPENMP else "-O3", "-ffp-contract=fast", *OPENMP],
            extra_link_args=OPENMP,
            depends=sorted(map(str, KERNELS.glob("*.h"))),
        ),
        extension("quant_methods.quantize._viterbi", ["quant_methods/quantize/viterbi.cpp"], ["-O3"]),
    ],
    cmdclass={"build_ext": BuildEachForItsIsa},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
