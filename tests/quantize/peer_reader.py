"""Runs in gptqmodel's environment. For each checkpoint named, saves the weights that its own tools read from it."""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM


def by_gptqmodel(folder):
    model = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    for name, module in model.named_modules():
        if hasattr(module, "trellis"):
            yield name, module.get_weight_tensor(torch.float32).T
        elif hasattr(module, "dequantize_weight"):
            yield name, module.dequantize_weight().T
        elif hasattr(module, "qweight"):
            yield name, dequantize_gemm(module.qweight, module.qzeros, module.scales, module.bits, module.group_size).T


def by_compressed_tensors(folder):
    """By the library itself, as transformers would decompress every layer by one group's scheme."""
    config = AutoConfig.from_pretrained(folder)
    settings = QuantizationConfig.model_validate(vars(config).pop("quantization_config"))
    model, tensors = AutoModelForCausalLM.from_config(config), load_file(folder / "model.safetensors")
    apply_quantization_config(model, settings)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            stored = {key.removeprefix(f"{name}."): t for key, t in tensors.items() if key.startswith(f"{name}.")}
            yield name, BaseCompressor.get_value_from_registry(scheme.format).decompress(stored, scheme)["weight"]


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
        weights = (by_compressed_tensors if method == "compressed-tensors" else by_gptqmodel)(folder)
        save_file({name: weight.float().contiguous() for name, weight in weights}, folder.with_suffix(".weights"))
