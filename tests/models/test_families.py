"""Current families from safetensors: rounded on load, in FP8, in 16 bits, under LoRA, and saved."""

import pytest
import torch

from tests.models import checks
from tests.models.tiny import FAMILIES
from tests.transformers.helpers import packed_names

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("tiny", FAMILIES.values(), ids=FAMILIES)
def test_a_family_goes_through_all_of_it(tiny, tmp_path):
    dense = tiny.build(tmp_path / "dense")
    has_experts = any("experts" in name and p.ndim == 3 for name, p in dense.named_parameters())
    for model in checks.check_rounding(tiny, tmp_path), checks.check_fp8(tiny, tmp_path):
        assert has_experts == any(".experts.0." in name for name in packed_names(model))
    for dtype in torch.bfloat16, torch.float16:
        model = checks.check_16_bits(tiny, tmp_path, dtype)
        if model.can_generate():
            checks.check_generating(tiny, model)
    if model.can_generate():
        checks.check_generating(tiny, checks.packed(tiny, tmp_path / "fp8", torch.float16))
    checks.check_lora(tiny, tmp_path)
