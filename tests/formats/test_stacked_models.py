"""Whole models whose FP8 experts are stacked as their vendors stack them, against stock transformers."""

import pytest
import torch

from qx.cli import main
from tests.models import checks
from tests.models.tiny import FAMILIES, every_type
from tests.transformers.helpers import edited, packed_names

pytestmark = pytest.mark.slow
BLOCKS = {"quant_method": "fp8", "weight_block_size": [checks.BLOCK] * 2}
WHOLE = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


def quantized(stack, by_block):
    """Codes, scales and the values that they stand for."""
    grid = [size // checks.BLOCK if by_block else 1 for size in stack.shape[1:]]
    scales = (1 + torch.rand(len(stack), *grid)) * stack.abs().max() / 448
    spread = torch.kron(scales, torch.ones(1, stack.shape[1] // grid[0], stack.shape[2] // grid[1]))
    codes = (stack / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


@pytest.mark.parametrize(
    ("family", "turned", "quantization", "suffix"),
    [
        ("qwen3_vl_moe", True, BLOCKS, "scale_inv"),  # inputs first, where the model has outputs first
        ("qwen3_5_moe", False, BLOCKS, "scale_inv"),
        ("gemma4_moe", False, BLOCKS, "scale_inv"),
        ("llama4", False, MODELOPT, "weight_scale"),  # inputs first, as in the model
        ("mistral4", False, WHOLE, "scale_inv"),
    ],
)
def test_they_run_packed_save_back_and_dequantize(family, turned, quantization, suffix, tmp_path):
    tiny = (every_type() | FAMILIES)[family]
    dense = tiny.build()
    dense.save_pretrained(tmp_path / "dense", save_original_format=False)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            codes, scales, dense.get_parameter(key).data = quantized(tensors[key], quantization is BLOCKS)
            tensors[key], tensors[f"{key}_{suffix}"] = (codes.mT, scales.mT) if turned else (codes, scales)

    source = edited(tmp_path / "dense", tmp_path / "fp8", quantize, quantization_config=quantization)
    model = checks.packed(tiny, source)
    assert any(".experts.1." in name for name in packed_names(model))
    checks.assert_close(tiny.run(model), tiny.run(dense))
    checks.assert_saves_as(tiny, model, source, tmp_path / "saved")

    main(["dequantize", str(source), str(tmp_path / "plain"), "--dtype", "float32"])
    checks.assert_close(tiny.run(checks.stock(tiny, tmp_path / "plain")), tiny.run(dense))
