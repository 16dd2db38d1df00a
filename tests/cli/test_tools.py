"""`qx run`, with real tools that take only a model's path. Each runs offline on a GGUF file and local data."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import gguf
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.llama_cpp import cached
from qx import QxConfig, load_tokenizer
from tests.cli.support import QX, error_line, model_path, qx
from tests.corpus import corpus_folder
from tests.families.checks import Sample
from tests.families.conftest import SMALL_SET
from tests.images.test_finding import edited
from tests.transformers.helpers import logits, packed_names

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
PROMPT = "the sea"
# With only what it imports for a local task. All that it asks for is forty packages, some without wheels.
LM_EVAL = (
    "lm-eval==0.4.13 more-itertools sacrebleu portalocker tabulate colorama lxml "
    "pytablewriter DataProperty mbstrdecoder chardet pathvalidate tabledata tcolorpy typepy pytz"
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    out = tmp_path_factory.mktemp("model") / "model-Q8_0.gguf"
    return edited(model_path(corpus_folder("gguf-lora")), out, {"tokenizer.chat_template": TEMPLATE})


@pytest.fixture(scope="module")
def model(file):
    return AutoModelForCausalLM.from_pretrained(file, quantization_config=QxConfig(), dtype=torch.float32)


def greedy_text(model, file, add_special_tokens=True):
    tokenizer = load_tokenizer(file)
    ids = tokenizer(PROMPT, return_tensors="pt", add_special_tokens=add_special_tokens).input_ids
    return tokenizer.decode(model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :])


def run(folder, *command, **variables):
    environment = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(folder / "datasets")} | variables
    done = subprocess.run([*QX, "run", *map(str, command)], capture_output=True, text=True, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def with_path(folder):
    return os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))


def test_it_passes_on_arguments_and_status_and_reaches_child_processes(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("print('own')")
    child = "import sys, qx.switch; print(qx.switch.is_enabled(), 'torch' in sys.modules)"
    script = f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}])\nprint(sys.argv[1:])\nexit(3)"
    (tmp_path / "tool.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": with_path(tmp_path / "own"), "PYTHONUNBUFFERED": "1"}
    command = [*QX, "run", tmp_path / "tool.py", "--help", "--", "a b"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.stdout.splitlines() == ["own", "own", "own", "True False", "['--help', '--', 'a b']"]
    assert done.returncode == 3


def test_an_unknown_command_is_named(capsys):
    assert qx("run", "absent.py") == 1
    assert "absent.py is neither a command nor a .py file" in error_line(capsys)


@pytest.mark.slow
def test_pipeline(file, model, tmp_path):
    (tmp_path / "tool.py").write_text(f"""
import peft  # which then is half imported when qx attaches to transformers
from transformers import pipeline

generator = pipeline("text-generation", {str(file.parent)!r}, dtype="float32")
print(generator({PROMPT!r}, max_new_tokens=6, do_sample=False, return_full_text=False)[0]["generated_text"])
""")
    done = run(tmp_path, "tool.py")
    assert "qx: GGUF Q8_0" in done.stderr
    assert done.stdout.strip() == greedy_text(model, file).strip()


@pytest.mark.slow
@torch.no_grad()
def test_sentence_transformers(tmp_path):
    sample = Sample(SMALL_SET / "gguf-bert")
    file = shutil.copyfile(sample.file, tmp_path / "model.gguf")
    field = gguf.GGUFReader(file, "r+").fields["bert.pooling_type"]
    field.parts[field.data[0]][0] = gguf.PoolingType.CLS
    script = """
import sys
from sentence_transformers import SentenceTransformer

for name in sys.argv[1:]:
    print(SentenceTransformer(name, model_kwargs={"dtype": "float32"}).encode("the end").tolist())
"""
    lines = run(tmp_path, "python", "-c", script, file, tmp_path, f"{tmp_path}:model").stdout.splitlines()
    wanted = sample.load()(**load_tokenizer(file)("the end", return_tensors="pt")).last_hidden_state[0, 0]
    found = torch.tensor(list(map(json.loads, lines)))
    torch.testing.assert_close(found, wanted.expand(3, -1), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_lm_eval(file, model, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", *LM_EVAL.split(), "--target"]
    packages = cached("lm-eval-0.4.13", lambda out: subprocess.run([*install, out], check=True))
    (tmp_path / "data.jsonl").write_text(json.dumps({"start": "the", "end": "sea"}))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "data.jsonl"}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{start}}",
        "doc_to_target": " {{end}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    model_arguments = f"pretrained={file},dtype=float32,add_bos_token=False"
    options = ["--model_args", model_arguments, "--tasks", "local.yaml", "--device", "cpu", "--output_path", "out"]
    done = run(tmp_path, packages / "bin" / "lm-eval", *options, PYTHONPATH=with_path(packages))
    assert "qx: GGUF Q8_0" in done.stderr

    (results,) = tmp_path.glob("out/**/results*.json")
    tokenizer = load_tokenizer(file)
    start, whole = (tokenizer.encode(text, add_special_tokens=False) for text in ("the", "the sea"))
    chances = logits(model, torch.tensor([whole]))[0].log_softmax(1)
    loss = -sum(chances[index - 1, whole[index]] for index in range(len(start), len(whole)))
    found = json.loads(results.read_text())["results"]["local"]["perplexity,none"]
    assert found == pytest.approx(loss.exp().item(), rel=1e-3)


@pytest.mark.slow
@torch.no_grad()
def test_trl(file, model, tmp_path):
    text = "the sea and the sky"
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text(json.dumps({"text": text}))
    options = ["--use_peft", "--max_steps=8", "--learning_rate=1e-2", "--use_cpu", "--bf16=false", "--report_to=none"]
    run(tmp_path, "trl", "sft", "--model_name_or_path", file, "--dataset_name", "data", "--output_dir", "out", *options)
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=QxConfig(), dtype=torch.float32)
    assert packed_names(tuned)
    ids = load_tokenizer(file)(text, return_tensors="pt").input_ids
    assert tuned(ids, labels=ids).loss < 0.9 * model(ids, labels=ids).loss


@pytest.mark.slow
def test_transformers_serve(file, model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*QX, "run", "transformers", "serve", file, "--host", "127.0.0.1", "--port", port, "--dtype", "float32"]
    log = tmp_path / "log"
    with log.open("w") as stream:
        options = {"stdout": stream, "stderr": stream, "env": os.environ | OFFLINE, "start_new_session": True}
        server = subprocess.Popen(list(map(str, command)), **options)
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=300)
        request = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 6, "temperature": 0}
        reply, deadline = None, time.monotonic() + 300
        while reply is None:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
            with suppress(openai.APIConnectionError):
                reply = client.chat.completions.create(model=str(file), **request)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert reply.choices[0].message.content.strip() == greedy_text(model, file, add_special_tokens=False).strip()
