"""EXL3's codebooks: the value of each 16-bit state."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
OFFSET_3INST = 64248484
MUL1_STEP = 0.00676727294921875
MUL1_OFFSET = -10.3828125


@cache
def codebook_values(name: str) -> Tensor:
    """float32 [65536], each rounded once to float16."""
    with torch.inference_mode(False):
        states = torch.arange(1 << 16, device="cpu")
        mixed = states * MULTIPLIERS[name] + (OFFSET_3INST if name == "3inst" else 0)
        if name == "mul1":
            byte_sums = mixed.int().view(torch.uint8).view(-1, 4).sum(1)
            values = (1024 + byte_sums).double() * MUL1_STEP + MUL1_OFFSET
        else:
            values = ((mixed & 0x8FFF8FFF) ^ 0x3B603B60).int().view(torch.float16).view(-1, 2).double().sum(1)
        return values.half().float()
