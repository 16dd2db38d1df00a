"""Checkpoints that the corpus lacks: odd shapes, realistic widths, and whole models of the rarer formats."""

import shutil

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from quant_methods.formats.gptq import gptq_tensors
from quant_methods.quantize.rtn import round_to_nearest
from qx import QxConfig
from tests.corpus import corpus_folder
from tests.formats.helpers import sample
from tests.gguf import files
from tests.transformers.helpers import ROUND, load, tiny_dense
from tests.transformers.test_architectures import MORE, QUICK

GPTQ = corpus_folder("gptq-4bit-g32-asym-descact")
MOE = corpus_folder("gptq-4bit-qwen3moe")
GPT_OSS = {"head_dim": 32, "num_local_experts": 4, "sliding_window": 6}
FAMILIES = {
    "FP8": "fp8-block128-partial",
    "NVFP4": "modelopt-nvfp4",
    "MXFP4": "ct-mxfp4a16",
    "compressed-tensors": "ct-w4a16-g32-actorder-group",
    "NF4": "bnb-nf4-double-across-rows",
    "int8": "bnb-int8",
    "AutoRound": "autoround-4bit-g128-sym",
    "ParoQuant": "paroquant-4bit-g128",
}


def plain_gguf(folder, name):
    """A tiny GGUF model without what SGLang's own model code leaves out: Phi-3's window and an MoE's tied head."""
    if name.startswith("phi3"):
        return files.edited(folder, name, {"phi3.attention.sliding_window": 64})
    if name in ("mixtral", "qwen3moe"):
        return files.edited(folder, name, tensors={"output.weight": torch.randn(320, 64).numpy() / 8})
    return files.model_file(name)


def random_gptq(folder, model_type="llama", group_size=32, dense=(), rotation=None, **sizes):
    """A random model whose projections each have their own act-order, but for those named in `dense`."""
    config, tensors = _random_model(model_type, num_hidden_layers=2, **sizes)
    for name in [name for name in tensors if name.endswith("_proj.weight") and name.split(".")[-2] not in dense]:
        codes, scales, zeros = round_to_nearest(tensors.pop(name), 4, group_size, sym=False)
        order = torch.randperm(codes.shape[1])
        packed = gptq_tensors(codes[:, order], scales.half(), zeros, (order // group_size).int(), 4, "gptq_v2")
        tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in packed.items()}
    settings = {"bits": 4, "group_size": group_size, "sym": False, "desc_act": True, "checkpoint_format": "gptq_v2"}
    settings |= {"rotation": rotation} if rotation else {}
    return _save(folder, config, tensors, {"quant_method": "gptq", **settings})


def around_layer(folder, name):
    """A random Llama that holds a peer-written module of tests/data/layers in each projection of its shape."""
    layer = sample(name)
    outputs, inputs = shape = layer.read().shape
    heads = {"head_dim": 32, "num_attention_heads": inputs // 32, "num_key_value_heads": max(outputs // 32, 1)}
    sizes = {"hidden_size": inputs, "intermediate_size": outputs, "vocab_size": 64}
    config, tensors = _random_model("llama", num_hidden_layers=1, **sizes, **heads)
    for key in [key for key, tensor in tensors.items() if key.endswith("_proj.weight") and tensor.shape == shape]:
        del tensors[key]
        tensors |= {key.removesuffix("weight") + suffix: tensor.clone() for suffix, tensor in layer.tensors.items()}
    return _save(folder, config, tensors, layer.quantization)


def rounded(folder, model_type, **config):
    """A random model of an architecture that the tests of transformers know, rounded to GPTQ."""
    tiny_dense(folder / "dense", model_type, **(QUICK | MORE)[model_type] | {"head_dim": 32} | config)
    load(folder / "dense", settings=QxConfig(**ROUND)).save_pretrained(folder / "gptq")
    return folder / "gptq"


def _random_model(model_type, **sizes):
    config = AutoConfig.for_model(model_type, pad_token_id=0, max_position_embeddings=256, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    return config, {name: tensor.detach().half() for name, tensor in model.named_parameters()}


def _save(folder, config, tensors, quantization):
    config.quantization_config = quantization
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(GPTQ / name, folder)
    return folder
