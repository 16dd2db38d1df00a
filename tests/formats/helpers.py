import json
import shutil
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quant_methods.checkpoint import Checkpoint, open_checkpoint
from quant_methods.checkpoint.tensors import MemoryTensor
from quant_methods.formats import find_weights
from quant_methods.kernels import ops
from tests.corpus import SMALL_CORPUS, corpus_folder, relative_error

LAYERS = SMALL_CORPUS.parent / "layers"
INDEX = "model.safetensors.index.json"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def dense(weight):
    return ops.dequantize(weight.data, weight.layout, torch.float32)


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def assert_round_trip(stored, weight):
    saved = stored.save(weight)
    assert saved.keys() == stored.tensors.keys()
    for key, tensor in stored.tensors.items():
        source = tensor.read()
        assert (saved[key].dtype, saved[key].shape) == (source.dtype, source.shape), key
        assert torch.equal(raw(saved[key]), raw(source)), key


def in_memory(tensors, quantization, config=None):
    return Checkpoint(config or {}, quantization, {key: MemoryTensor.of(key, value) for key, value in tensors.items()})


def random_layer(bits, rows=32, columns=128, group_size=32, g_idx=None):
    torch.manual_seed(bits)
    g_idx = torch.arange(columns) // group_size if g_idx is None else g_idx
    shape = (rows, int(g_idx.max()) + 1)
    codes, zeros = torch.randint(0, 2**bits, (rows, columns)), torch.randint(0, 2**bits, shape)
    zeros[:3, 0], zeros[3, 0] = 0, 2**bits - 1
    scales = torch.randn(shape).half()
    return (codes, scales, zeros, g_idx.int()), (codes - zeros[:, g_idx]) * scales[:, g_idx].float()


def read_layer(tensors, quantization, name="layer", config=None):
    """The dense weight of one module, given its tensors by suffix. It must also save back unchanged."""
    checkpoint = in_memory({f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}, quantization, config)
    stored = find_weights(checkpoint)[name]
    weight = stored.load()
    assert_round_trip(stored, weight)
    return dense(weight)


def sample(name):
    """A file of tests/data/layers: its tensors by suffix, its config, and the first rows of its dense weight."""
    with safe_open(LAYERS / f"{name}.safetensors", "pt") as file:
        about, tensors = file.metadata(), {key: file.get_tensor(key).clone() for key in file.offset_keys()}
    rows = tensors.pop("expected")
    tensors = {key.removeprefix(about["module"] + "."): tensor for key, tensor in tensors.items()}
    return Sample(tensors, json.loads(about["quantization"]), rows, about["module"], json.loads(about["config"]))


class Sample(NamedTuple):
    tensors: dict
    quantization: dict
    rows: torch.Tensor
    module: str
    config: dict

    def read(self):
        return read_layer(self.tensors, self.quantization, self.module, self.config)

    def error(self):
        return relative_error(self.read()[: len(self.rows), : self.rows.shape[1]], self.rows)


def load_all(folder):
    return {name: stored.load() for name, stored in find_weights(open_checkpoint(folder)).items()}


def copy_of(name, folder):
    shutil.copytree(corpus_folder(name), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("expected"))
    return folder


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")


def shard(folder):
    """Two shards, with each module's tensors spread over both."""
    tensors = load_file(folder / "model.safetensors")
    homes = {key: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(sorted(tensors))}
    for file in set(homes.values()):
        save_file({key: tensors[key] for key in tensors if homes[key] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))


def edit_header(path, change):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])
