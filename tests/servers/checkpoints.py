"""Checkpoints that the corpus lacks: odd shapes, realistic widths, and damaged copies."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from quant_methods.formats.gptq import gptq_tensors
from quant_methods.quantize.rtn import round_to_nearest
from tests.corpus import corpus_folder
from tests.gguf import files

GPTQ = corpus_folder("gptq-4bit-g32-asym-descact")
MOE = corpus_folder("gptq-4bit-qwen3moe")


def edited(source, folder, tensors=lambda found: found, **config):
    shutil.copytree(source, folder)
    save_file(tensors(load_file(source / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def plain_gguf(folder, name):
    """A tiny GGUF model without what SGLang's own model code leaves out: Phi-3's window and an MoE's tied head."""
    if name.startswith("phi3"):
        return files.edited(folder, name, {"phi3.attention.sliding_window": 64})
    if name in ("mixtral", "qwen3moe"):
        return files.edited(folder, name, tensors={"output.weight": torch.randn(320, 64).numpy() / 8})
    return files.model_file(name)


def without(*prefixes):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}


def random_gptq(folder, model_type="llama", group_size=32, dense=(), **sizes):
    """A random model whose projections each have their own act-order, but for those named in `dense`."""
    config = AutoConfig.for_model(model_type, num_hidden_layers=2, pad_token_id=0, max_position_embeddings=256, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    tensors = {name: tensor.detach().half() for name, tensor in model.named_parameters()}
    for name in [name for name in tensors if name.endswith("_proj.weight") and name.split(".")[-2] not in dense]:
        codes, scales, zeros = round_to_nearest(tensors.pop(name), 4, group_size, sym=False)
        order = torch.randperm(codes.shape[1])
        packed = gptq_tensors(codes[:, order], scales.half(), zeros, (order // group_size).int(), 4, "gptq_v2")
        tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in packed.items()}
    config.architectures = [type(model).__name__]
    settings = {"bits": 4, "group_size": group_size, "sym": False, "desc_act": True, "checkpoint_format": "gptq_v2"}
    config.quantization_config = {"quant_method": "gptq", **settings}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(GPTQ / name, folder)
    return folder
