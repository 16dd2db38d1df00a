"""Repositories, as {file name: bytes}."""

import json

import torch
from safetensors.torch import load, save
from transformers import AutoModelForCausalLM

from qx import QxConfig
from tests.corpus import corpus_folder
from tests.gguf.files import edited

GPTQ = corpus_folder("gptq-4bit-g32-asym-descact")
LORA = corpus_folder("lora-r8-all-linear")
LARGE = 9 * 2**20  # more than is downloaded unseen


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def with_values(files, name, **values):
    return files | {name: json.dumps(json.loads(files.get(name, "{}")) | values).encode()}


def sharded(edit=lambda tensors: None):
    files = files_in(GPTQ)
    tensors = load(files.pop("model.safetensors"))
    edit(tensors)
    homes = {key: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, key in enumerate(sorted(tensors))}
    for shard in set(homes.values()):
        files[shard] = save({key: tensors[key] for key in tensors if homes[key] == shard})
    return with_values(files, "model.safetensors.index.json", weight_map=homes)


def split_gguf(folder, prefix="", **changes):
    edited(folder, "llama", split_max_tensors=8, **changes)
    return {prefix + path.name: path.read_bytes() for path in sorted(folder.glob("llama-*.gguf"))}


def sizes(files, suffix):
    return {name: len(data) for name, data in files.items() if name.endswith(suffix)}


def packed(name, door=AutoModelForCausalLM, **options):
    return door.from_pretrained(str(name), quantization_config=QxConfig(), dtype=torch.float32, **options)
