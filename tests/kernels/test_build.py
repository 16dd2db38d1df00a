"""The extension as it was built, and what is said when it could not be."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from quant_methods.kernels.cpu import _native
from tests.corpus import corpus_folder

ROOT = Path(__file__).parents[2]


def python(script, *arguments):
    """In a new process that imports the same build as this one."""
    path = os.pathsep.join([str(Path(_native.__file__).parents[3]), *sys.path])
    command = [sys.executable, "-P", "-c", f"if True:\n{script}", *arguments]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_the_build_under_test_is_the_one_imported():
    assert Path(_native.__file__).resolve().is_relative_to(ROOT.resolve() / os.environ.get("QX_TESTED_BUILD", ""))


def test_the_kernels_run_on_torchs_threads():
    python("""
        import os, re, torch
        from pathlib import Path
        from quant_methods.kernels import ops
        from quant_methods.weights.layout import Layout
        from quant_methods.weights.matrices import Grouped

        def threads():
            return len(os.listdir("/proc/self/task"))

        layout = Layout.of(Grouped(2048, 2048, 4, 32))
        data, x = torch.frombuffer(bytearray(layout.nbytes), dtype=torch.uint8), torch.ones(8, 2048)
        torch.set_num_threads(3)
        before = threads()
        ops.linear(x, data, layout)
        assert threads() == before + 2, "the kernel started no threads"
        torch.ones(1 << 20).exp()
        assert threads() == before + 2, "torch has other threads"
        runtimes = set(re.findall(r"\\S*/lib[gi]?omp\\S*", Path("/proc/self/maps").read_text()))
        assert len(runtimes) == 1, runtimes
    """)


@pytest.mark.slow
def test_models_without_the_extension_say_so_once_with_the_remedy():
    script = """
        import sys, torch, warnings
        sys.modules["quant_methods.kernels.cpu._native"] = None
        warnings.simplefilter("always")
        from transformers import AutoModelForCausalLM
        from qx import QxConfig

        for exact in True, False:
            model = AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=QxConfig(exact=exact))
            model(torch.tensor([[1, 2]]))
    """
    said = python(script, corpus_folder("gguf-lora") / "tiny-llama-Q8_0.gguf").stderr
    assert said.count("slow reference kernels") == said.count("Install GCC or Clang") == 1


@pytest.mark.slow
def test_a_build_fails_if_there_is_a_compiler_and_goes_on_if_there_is_none(tmp_path):
    shutil.copy(ROOT / "setup.py", tmp_path)
    sources = shutil.copytree(ROOT / "quant_methods/kernels/cpu/src", tmp_path / "quant_methods/kernels/cpu/src")
    for source in sources.glob("*.cpp"):
        source.write_text("#error broken\n")

    def build(**variables):
        command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)

    failed, skipped = build(), build(CC="false", CXX="false")
    assert failed.returncode and "extension did not build" in failed.stderr
    assert not skipped.returncode and "slow reference kernels" in skipped.stderr


def test_the_instruction_sets_are_those_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "portable": set(),
        "avx2": {"avx2", "fma", "f16c"},
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
        "neon": {"asimddp"},
    }
    assert _native.isas() == tuple(name for name, wanted in needs.items() if wanted <= flags)
