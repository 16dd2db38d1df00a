"""Loads each folder with mlx-lm, and saves beside it the logits and the weights that MLX finds there."""

import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import load_model

IDS = [[3, 17, 42, 5, 29, 8, 61, 11, 90, 7, 33, 54]]

for folder in map(Path, sys.argv[1:]):
    model, _ = load_model(folder)
    found = {"logits as stored": model(mx.array(IDS)).astype(mx.float32), "ids": mx.array(IDS)}
    model.set_dtype(mx.float32)
    found["logits"] = model(mx.array(IDS))
    for name, module in model.named_modules():
        if "scales" in module:
            found[name] = mx.dequantize(module.weight, module.scales, module.biases, module.group_size, module.bits)
    mx.save_safetensors(f"{folder}.safetensors", found)
