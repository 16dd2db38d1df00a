"""The costliest files on both sides of each stated limit, under a cap on memory and time."""

import json
import resource
import struct
import subprocess

import pytest

from quant_methods.checkpoint.contents import MAX_EXPERTS, MAX_LAYERS
from quant_methods.checkpoint.documents import MAX_JSON_BYTES, MAX_JSON_VALUES
from quant_methods.checkpoint.gguf.header import MAX_ARRAY_ITEMS, MAX_HEADER_BYTES, MAX_KEYS, MAX_TENSORS
from quant_methods.formats.overrides import MAX_PATTERN_SIZE
from tests.cli.support import QX
from tests.formats.helpers import copy_of, edit_json
from tests.gguf.raw import array_key, container, key, tensor

pytestmark = pytest.mark.slow
MEMORY_CAP, CPU_SECONDS_CAP = 2**31, 40


def side_file(text):
    return lambda folder: (folder / "quantize_config.json").write_text(text())


def repeated(item, count):
    return side_file(lambda: f'{{"bits": 8, "filler": [{",".join([item] * count)}]}}')


def dynamic(patterns):
    return side_file(lambda: json.dumps({"dynamic": {pattern: {} for pattern in patterns}}))


def config(**values):
    return lambda folder: edit_json(folder / "config.json", lambda document: document.update(values))


def safetensors(count):
    def make(folder):
        entry = '{"dtype":"F16","shape":[0],"data_offsets":[0,0]}'
        header = ("{" + ",".join(f'"{index}":{entry}' for index in range(count)) + "}").encode()
        (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)

    return make


def gguf(make, size=0):
    def write(folder):
        (folder / "model.safetensors").unlink()
        with (folder / "model.gguf").open("wb") as file:
            file.truncate(max(size, file.write(make())))

    return write


SLOW_PATTERN = r"(.*)(.*)(.*)(.*)\1\2\3\4[^\w.]"
NO_MODEL = "general.architecture is absent"  # found only when the whole header has been read
CASES = {
    "JSON lists": (repeated("[]", MAX_JSON_VALUES // 2 - 8), "disagree"),
    "JSON objects": (repeated("{}", MAX_JSON_VALUES // 2 - 8), "disagree"),
    "JSON strings": (repeated('"12345678"', MAX_JSON_VALUES - 8), "disagree"),
    "too many JSON values": (repeated("[]", MAX_JSON_BYTES // 3 - 20), "limit of 4,194,304 values"),
    "too many JSON bytes": (side_file(lambda: " " * (MAX_JSON_BYTES + 1)), "limit of 100,000,000 bytes"),
    "JSON nesting": (side_file(lambda: "[" * MAX_JSON_VALUES), "not valid JSON"),
    "safetensors entries": (safetensors(MAX_JSON_VALUES // 8), "is missing"),
    "layers and experts": (
        config(model_type="mixtral", num_hidden_layers=MAX_LAYERS, num_local_experts=MAX_EXPERTS // MAX_LAYERS),
        "is missing",
    ),
    "endless pattern": (dynamic([r"(.*)" * 9 + r"\1\2\3\4\5\6\7\8\9[^\w.]"]), "too long"),
    "many slow patterns": (dynamic([*(f"{SLOW_PATTERN}|{index}" for index in range(10**4)), ".*"]), "too long"),
    "many large patterns": (dynamic([f"{index}(a|b){{{MAX_PATTERN_SIZE // 200}}}" for index in range(10**4)]), "large"),
    "GGUF strings": (gguf(lambda: container([array_key(8, MAX_ARRAY_ITEMS)]), 9 * MAX_ARRAY_ITEMS), NO_MODEL),
    "GGUF keys": (gguf(lambda: container([key(b"%01024d" % n, 0, b"\0") for n in range(MAX_KEYS)])), NO_MODEL),
    "GGUF header": (
        gguf(lambda: container([key(b"text", 8, struct.pack("<Q", MAX_HEADER_BYTES - 64))]), MAX_HEADER_BYTES),
        NO_MODEL,
    ),
    "GGUF tensors": (
        gguf(lambda: container(tensors=[tensor(b"%d" % n, offset=128 * n) for n in range(MAX_TENSORS)]), 2**24),
        NO_MODEL,
    ),
    "too many GGUF strings": (gguf(lambda: container([array_key(8, 2**27)]), 2**31), "the limit is"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS_CAP, CPU_SECONDS_CAP))


@pytest.mark.parametrize("case", CASES)
def test_it_ends_in_one_line_within_the_caps(case, tmp_path):
    make, cause = CASES[case]
    make(copy_of("gptq-4bit-g32-asym-descact", tmp_path))
    result = subprocess.run([*QX, "inspect", tmp_path], capture_output=True, text=True, preexec_fn=cap)
    for path in tmp_path.iterdir():
        path.unlink()
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert cause in line
