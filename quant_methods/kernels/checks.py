"""What a product's operands must be, with errors that say what they were."""

from __future__ import annotations

import torch
from torch import Tensor

from quant_methods.weights.layout import Layout
from quant_methods.weights.packed import check_bytes

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def check_operands(x: Tensor, width: int, data: Tensor, layout: Layout, bias: Tensor | None = None) -> None:
    if x.dtype not in FLOATS or not x.ndim or x.shape[-1] != width:
        raise ValueError(f"expected rows of {width} float32, bfloat16 or float16, got {x.dtype} {list(x.shape)}")
    check_bytes(data, layout, x)
    if bias is not None and (
        bias.shape != (layout.out_features,) or bias.device != x.device or bias.dtype not in FLOATS
    ):
        found = f"{bias.dtype} {list(bias.shape)} on {bias.device}"
        raise ValueError(f"expected a float bias of {layout.out_features} on {x.device}, got {found}")
