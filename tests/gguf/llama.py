"""What llama.cpp makes of a GGUF file. It runs in a process of its own, since it aborts on a file that it dislikes."""

import hashlib
import subprocess
from functools import cache
from pathlib import Path

import torch

from benchmarks import llama_cpp

PROBE = Path(__file__).with_name("llama_probe.cpp")


def tokenize(path, text, add_special_tokens=True):
    """The ids of a text, or of each in a list of texts."""
    if isinstance(text, str):
        return tokenize(path, [text], add_special_tokens)[0]
    lines = _ask("tokenize", path, "".join(f"{int(add_special_tokens)}{each}\0" for each in text)).splitlines()
    return [list(map(int, line.split())) for line in lines]


def stop_ids(path):
    """The tokens that end generation, in order."""
    return list(map(int, _ask("stops", path, "").split()))


def logits(path, ids, encoder_ids=(), lora=None):
    """[positions, vocabulary] for one row of ids, which are the decoder's if the model has an encoder too."""
    return _rows("logits", path, ids, encoder_ids, lora)


def hidden_states(path, ids, lora=None):
    """[positions, width] of an embedding model or an encoder, before pooling."""
    return _rows("hidden", path, ids, (), lora)


def _rows(task, path, ids, encoder_ids, lora=None):
    ids, encoder_ids = (torch.as_tensor(row).flatten().tolist() for row in (ids, encoder_ids))
    answer = _ask(task, path, "".join(" ".join(map(str, row)) + "\n" for row in (ids, encoder_ids)), lora)
    return torch.frombuffer(bytearray(answer), dtype=torch.float32).view(len(ids), -1)


def _ask(task, path, question, lora=None):
    done = subprocess.run([_program(), task, path, *filter(None, [lora])], input=question.encode(), capture_output=True)
    if done.returncode:
        raise RuntimeError(f"llama.cpp failed on {path}:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout


@cache
def _program():
    source, libraries = llama_cpp.source(), llama_cpp.tool("llama-bench").parent

    def build(out):
        headers = (f"-I{source}/include", f"-I{source}/ggml/include")
        linking = (f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama")
        subprocess.run(["c++", "-std=c++17", "-w", *headers, PROBE, "-o", out, *linking], check=True)

    version = hashlib.sha256(PROBE.read_bytes() + bytes(libraries)).hexdigest()[:12]
    return llama_cpp.cached(f"llama-probe-{version}", build)
