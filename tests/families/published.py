"""Tensors as a vendor publishes them, where transformers saves them otherwise and the converter knows only those."""

import re

import torch

MXFP4_EXPONENT = -4
MXFP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]) * 2**MXFP4_EXPONENT


def renamed(tensors, rules):
    for pattern, text in rules.items():
        tensors = {re.sub(pattern, text, name): tensor for name, tensor in tensors.items()}
    return tensors


def kimi_linear(tensors):
    return renamed(tensors, {r"block_sparse_moe\.(?=\w+_proj)": "mlp."})


def minimax_m3(tensors):
    apart = {}
    for name, tensor in tensors.items():
        if ".experts." in name:
            parent, _, stack = name.rpartition(".")
            leaves = ("w2",) if stack == "down_proj" else ("w1", "w3")
            for leaf, part in zip(leaves, tensor.chunk(len(leaves), 1), strict=True):
                apart |= {f"{parent}.{index}.{leaf}.weight": matrix.clone() for index, matrix in enumerate(part)}
        elif "gate_up_proj" in name:
            for leaf, part in zip(("gate", "up"), tensor.chunk(2), strict=True):
                apart[name.replace("gate_up", leaf)] = part.clone()
        else:
            apart[name] = tensor
    rules = {
        r"mlp\.(?=experts|gate\.|shared)": "block_sparse_moe.",
        r"gate\.e_score": "e_score",
        r"indexer\.": "index_",
    }
    return renamed(apart, rules)


def deepseek_v4(tensors):
    """Its experts are pairs of MXFP4 codes with their exponents."""
    rules = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}
    tensors = renamed(tensors, rules)
    for name in [name for name in tensors if ".experts." in name]:
        codes = (tensors[name][..., None] == MXFP4).byte().argmax(-1).byte()
        tensors[name] = codes[:, ::2] | codes[:, 1::2] << 4
        tensors[name.replace(".weight", ".scale")] = torch.full_like(codes[:, ::32], 127 + MXFP4_EXPONENT)
    return tensors
