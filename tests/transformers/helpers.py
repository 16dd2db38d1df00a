import copy
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from qx import QxConfig
from qx.transformers.modules import PackedModule
from tests.corpus import SMALL_CORPUS, about, corpus_folder

GPTQ = "gptq-4bit-g32-asym-descact"
MOE = "gptq-4bit-qwen3moe"
GGUF = "gguf-lora"  # a Q8_0 model, with an adapter beside it
ARCHITECTURES = SMALL_CORPUS.parent / "gguf-architectures"
IDS = torch.tensor([[3, 17, 42, 5, 29, 8, 61, 11]])


def load(path, dtype=torch.float32, settings=None, **options):
    """A path, or the name of a folder in the small corpus."""
    path = corpus_folder(path) if isinstance(path, str) else path
    if (path / "about.json").exists() and "gguf_file" in about(path):
        options.setdefault("gguf_file", about(path)["gguf_file"])
    return AutoModelForCausalLM.from_pretrained(
        path, quantization_config=settings or QxConfig(), dtype=dtype, **options
    )


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids).logits


def packed_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, PackedModule)}


def saved_tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def assert_same_bits(actual, wanted):
    assert actual.keys() == wanted.keys()
    for key, tensor in wanted.items():
        assert (actual[key].dtype, actual[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(actual[key].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)), key


def edited(source, target, edit=None, **config):
    """A copy of a checkpoint, with `edit` applied to its dictionary of tensors and new values in its config."""
    source = corpus_folder(source) if isinstance(source, str) else source
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*", "expected"), dirs_exist_ok=True)
    tensors = saved_tensors(source)
    if edit is not None:
        edit(tensors)
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return target


def without(prefix):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


def dense_twin(model):
    """The architecture's own modules, holding the dequantized weights."""
    return copy.deepcopy(model).dequantize()


TINY = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROUND = {"format": "gptq", "bits": 8, "group_size": 32}


def tiny_dense(folder, model_type, auto_class=AutoModelForCausalLM, base=TINY, **config):
    """A random dense model, saved by stock transformers."""
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(model_type, **base | config)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 or name.endswith("bias"):
                parameter.normal_(std=0.08)
    model.save_pretrained(folder)
    return model
