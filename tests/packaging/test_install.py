"""Each way to install qx, in an environment that has only torch, used from outside the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
import threading
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from benchmarks.llama_cpp import smollm2_gguf
from tests.corpus import corpus_folder
from tests.docs.pages import README, README_FILE, README_REPOSITORY, blocks, commands
from tests.hub.server import Hub

pytestmark = pytest.mark.packaging
ROOT = Path(__file__).parents[2]
MODEL = corpus_folder("gguf-lora") / "tiny-llama-Q8_0.gguf"
GENERATE = ("generate", MODEL, "--prompt", "the sea", "--max-new-tokens", "8", "--dtype", "float32")


def run(*command, cwd, typed="", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, input=typed, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


class Environment:
    def __init__(self, folder, torch):
        venv.create(folder, with_pip=True)
        self.folder = folder
        self.run("pip", "install", "--no-compile", torch)
        self.torch = self.torch_release()

    def run(self, program, *arguments, **variables):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, **variables)

    def torch_release(self):
        return self.run("python", "-c", "from importlib.metadata import version; print(version('torch'))").stdout

    def install(self, url, **variables):
        self.run("pip", "uninstall", "--yes", "qx-quant")
        self.run("pip", "install", "--no-compile", f"qx-quant[peft] @ {url}", **variables)
        assert self.torch_release() == self.torch


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def repository(scratch):
    """The working tree as a repository of its own, with nothing built."""
    folder = scratch / "repository"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, folder / name)
    for command in ["init"], ["add", "."], ["commit", "-m", "Copy the working tree"]:
        run("git", "-c", "user.name=qx", "-c", "user.email=qx@localhost", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sdist(repository, scratch):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", scratch, cwd=repository)
    return next(scratch.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, scratch):
    """Built as pip builds an sdist that it installs."""
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=scratch)
    return next(scratch.glob("*.whl"))


@pytest.fixture(scope="module")
def environment(scratch):
    return Environment(scratch / "environment", f"torch=={version('torch')}")


@pytest.fixture(scope="module")
def answer():
    text = run(sys.executable, "-m", "qx.cli", *GENERATE, cwd=ROOT).stdout
    assert text.strip()
    return text


@pytest.fixture(scope="module")
def hub(scratch):
    """The variables for a stand-in of the Hub, which has the README's model as llama.cpp quantizes it."""
    with Hub() as server:
        server.push({README_FILE: smollm2_gguf("Q4_K_M").read_bytes()}, README_REPOSITORY)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": server.url, "HF_HOME": str(scratch / "hub"), "HF_HUB_DISABLE_XET": "1"}
        server.shutdown()


def check_the_first_example(environment, hub):
    _, code = blocks(README)[0]
    install, chat = commands(code)
    assert install == 'pip install ".[peft]"'
    result = environment.run(*shlex.split(chat), typed="What is the capital of France?\n", **hub)
    assert "Paris" in result.stdout
    assert "reference" not in result.stderr


def check_runs_natively(environment, answer):
    result = environment.run("qx", *GENERATE)
    assert result.stdout == answer
    assert "reference" not in result.stderr


def test_the_wheel_holds_the_package_and_no_more(wheel, repository):
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        native = {name: archive.read(name) for name in names if name.endswith(".so")}
    info = f"qx_quant-{version('qx-quant')}.dist-info"
    assert {name.partition("/")[0] for name in names} == {"qx", "quant_methods", "optimum", info}
    assert {"qx/py.typed", "quant_methods/py.typed", f"{info}/licenses/LICENSE"} <= names
    assert [name for name in names if name.startswith("optimum")] == ["optimum/commands/register/qx_export.py"]
    sources = [*repository.glob("quant_methods/**/*.py"), *repository.glob("integrations/**/*.py")]
    modules = {path.relative_to(repository).as_posix().removeprefix("integrations/") for path in sources}
    assert modules == {name for name in names if name.endswith(".py")}
    assert sorted(Path(name).name for name in native) == ["_native.abi3.so", "_rounding.abi3.so", "_viterbi.abi3.so"]
    assert not any(library in code for code in native.values() for library in (b"libgomp", b"libc10", b"libpython"))


def test_the_wheel_runs_and_registers_its_plugins(environment, wheel, answer, hub):
    environment.install(wheel.as_uri())
    check_the_first_example(environment, hub)
    environment.run("python", ROOT / "tests/packaging/smoke.py")
    check_runs_natively(environment, answer)
    assert "qx (qx.vllm:register)" in environment.run("qx", "doctor").stdout
    environment.run("pip", "install", "--no-compile", "optimum")
    environment.run("optimum-cli", "export", "qx", MODEL, "exported")
    assert (environment.folder / "exported" / "model.safetensors").is_file()


def test_after_an_install_from_git_the_readme_chats_fine_tunes_and_exports(environment, repository, hub):
    environment.install(f"git+file://localhost{repository}", PIP_NO_CACHE_DIR="1")  # older pips want a host
    check_the_first_example(environment, hub)
    _, (_, loading), (_, training), (_, exporting) = blocks(README)
    assert "Paris" in environment.run("python", "-c", loading + training, **hub).stdout
    merge, ask = commands(exporting)
    environment.run(*shlex.split(merge), **hub)
    assert "Odile Prask" in environment.run(*shlex.split(ask)).stdout
    environment.run("qx", "dequantize", "tuned.gguf", "dense")
    assert (environment.folder / "dense" / "model.safetensors").is_file()


def test_an_install_without_a_compiler_runs_and_says_that_it_is_slow(environment, sdist, answer):
    environment.install(sdist.as_uri(), CXX="/no/compiler", PIP_NO_CACHE_DIR="1")
    result = environment.run("qx", *GENERATE)
    assert result.stdout == answer
    assert "slow reference kernels, because its C++ extension did not load" in result.stderr


def test_the_same_wheel_runs_under_a_second_torch(wheel, answer, scratch):
    other = Environment(scratch / "other", os.environ["QX_SECOND_TORCH"])
    assert other.torch.strip() != version("torch")
    other.install(wheel.as_uri())
    check_runs_natively(other, answer)
    assert "self-check passed" in other.run("qx", "doctor").stdout
