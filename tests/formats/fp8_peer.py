"""transformers' own FP8 dequantizer, as an oracle."""

import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize


def fp8_in_transformers(weight, scales):
    model = torch.nn.Linear(1, 1)  # its float32 is the dtype of the result
    found = Fp8Dequantize(None).convert(
        {"weight": weight, "weight_scale_inv": scales}, full_layer_name="weight", model=model
    )
    return (found["weight"][0] if isinstance(found["weight"], list) else found["weight"]).float()  # 5.17 gives a list
