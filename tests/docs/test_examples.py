"""Each page's examples, run in order, with tiny models under the names that the manual uses, also on the Hub."""

import io
import json
import multiprocessing
import os
import shlex
import shutil
import sys

import peft  # noqa: F401  (slow to import, so shared by the forks)
import pytest
import torch

from qx.quantizing import Recipe, quantize
from tests.cli.support import edited_copy, qx
from tests.corpus import corpus_folder
from tests.docs.pages import PAGES, README_FILE, README_REPOSITORY, ROOT, blocks, commands
from tests.hub.conftest import hub  # noqa: F401
from tests.images.cases import SMOLVLM
from tests.images.checks import picture
from tests.images.converting import pair_folder
from tests.images.test_finding import edited

pytestmark = pytest.mark.docs
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
IMAGE_TEMPLATE = "{% for part in messages[-1].content %}{{ part.text or '<image>' }}{% endfor %}"
IMAGE_MODEL = "SmolVLM-256M-Instruct-Q8_0.gguf"
TEXT = "The river rose in the night, and the town woke to water in its streets.\n"
# These need a server, a download or another program, and have tests of their own.
NOT_RUN = ("pip ", "make ", "qx run ", "vllm ", "optimum-cli ", "llama-completion ", "mlx_lm.", 'device_map="cuda"')
WRITERS = ("quantize", "dequantize", "convert")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The files and folders that the examples take for granted."""
    folder = tmp_path_factory.mktemp("samples")
    # A short context bounds both a chat's reply and the calibration text that the model writes.
    dense = edited_copy(corpus_folder("dense-llama"), folder / "dense-model", max_position_embeddings=96)
    (dense / "chat_template.jinja").write_text(TEMPLATE)
    quantize(dense, folder / "model.gguf", Recipe("gguf", type="Q8_0", method="rtn"))
    (folder / "text.txt").write_text(TEXT * 60)
    (folder / "training-data.jsonl").write_text(f"{json.dumps({'text': TEXT * 4})}\n" * 30)
    gptq = corpus_folder("gptq-4bit-g32-asym-descact")
    quantize(dense, folder / "some-gptq-model", Recipe("gptq", bits=4, method="rtn"))
    lora = corpus_folder("lora-r8-all-linear")
    edited_copy(lora, folder / "my-lora", file="adapter_config.json", base_model_name_or_path="base.gguf")
    (folder / "encoder-folder").mkdir()
    (folder / "images").mkdir()
    pair = pair_folder("smolvlm", SMOLVLM)
    edited(pair / "tiny.gguf", folder / "images" / IMAGE_MODEL, {"tokenizer.chat_template": IMAGE_TEMPLATE})
    picture().save(folder / "images" / "photo.jpg")
    links = {
        "MODEL": dense,
        "model": dense,
        "base.gguf": folder / "model.gguf",
        "base-gptq": gptq,
        "some-awq-model": corpus_folder("awq-gemm-g32-qwen2-bias"),
        "adapter.gguf": corpus_folder("gguf-lora") / "tiny-llama-lora-F16.gguf",
        "encoder-folder/encoder.gguf": ROOT / "tests/data/families/gguf-bert/tiny-bert-Q8_0.gguf",
        "images/mmproj.gguf": pair / "mmproj-tiny.gguf",
        "unseen.txt": folder / "text.txt",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    return folder


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "qx", line
    sys.stdin = io.TextIOWrapper(io.BytesIO(b"Hello\n"))
    if arguments[0] in WRITERS:  # a page may show several ways to write one file
        arguments.append("--force")
    assert qx(*arguments) == 0, line


def run_page(page, folder):
    torch.set_num_threads(1)  # torch makes its pool anew after a fork, which fails if two loading threads do it at once
    os.chdir(folder / "images" if page.stem == "images" else folder)  # or other models would find the projector
    names = {"path": "model.gguf"}
    for language, code in blocks(page):
        for step in commands(code) if language == "sh" else [code]:
            if any(sign in step for sign in NOT_RUN):
                continue
            print(step)
            if language == "sh":
                run_command(step)
            else:
                exec(step, names)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, samples, hub, tmp_path):  # noqa: F811
    folder = shutil.copytree(samples, tmp_path / "work", copy_function=shutil.copyfile)
    hub.push({README_FILE: (samples / "model.gguf").read_bytes()}, README_REPOSITORY)
    dense = {path.name: path.read_bytes() for path in (samples / "dense-model").glob("*.*")}
    hub.push(dense, "HuggingFaceTB/SmolLM2-135M-Instruct")
    # In a process of its own, since an example may call qx.enable().
    child = multiprocessing.get_context("fork").Process(target=run_page, args=(page, folder))
    child.start()
    child.join()
    assert child.exitcode == 0
