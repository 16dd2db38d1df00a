"""Runs in gptqmodel's own environment (`make gptqmodel`), to quantize with it.

gptqmodel_peer.py MODEL OUT ROWS.pt gptq|awq GROUP_SIZE
"""

import os
import sys

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")

import torch
from gptqmodel import GPTQModel
from gptqmodel.quantization.config import AWQConfig, GPTQConfig

if __name__ == "__main__":
    source, out, rows, method, group_size = sys.argv[1:]
    settings = {"bits": 4, "group_size": int(group_size), "device": "cpu", "offload_to_disk": False}
    config = GPTQConfig(sym=True, **settings) if method == "gptq" else AWQConfig(sym=False, **settings)
    # float32, like qx, where gptqmodel allows it: without hardware for it, bfloat16 is several times slower.
    model = GPTQModel.load(source, config, dtype=torch.float32 if method == "gptq" else torch.bfloat16)
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in torch.load(rows).tolist()])
    model.save(out)
