"""Every language and image-text model type of the installed transformers is right, or is refused by name."""

import pytest

from quant_methods.errors import CheckpointError
from tests.models import checks
from tests.models.tiny import every_type

pytestmark = pytest.mark.models

TYPES = every_type()
# What each refusal must say.
REFUSED = {"diffusion_gemma": "it ties the experts"}
REFUSED_ROUNDING = REFUSED | {
    "ernie4_5_vl_moe": "they need ErnieFuseAndSplitTextVisionExperts",
    "ibert": "has no linear layer",
    **dict.fromkeys(["inkling2", "inkling2_text", "inkling_mm_model"], "they need Interleave"),
    **dict.fromkeys(["inkling2_loop", "inkling2_loop_text"], "they need Inkling2LoopDequantizeExperts"),
}
REFUSED_FP8 = REFUSED | {
    "ernie4_5_vl_moe": "transformers rearranges it",
    "ibert": r"bias_integer .* is unused",
    "inkling_text": r"shared_experts\.\w+ .* is unused",
    **dict.fromkeys(["gpt2", "gpt-sw3", "openai-gpt"], r"c_attn\.weight .* make \[128, 384\]"),  # stored [in, out]
}
NO_MATRICES = {"squeezebert"}  # its layers are convolutions
CASES = [
    pytest.param(name, check, refused.get(name), id=f"{name}-{check.__name__.removeprefix('check_')}")
    for name in TYPES
    for check, refused in [(checks.check_rounding, REFUSED_ROUNDING), (checks.check_fp8, REFUSED_FP8)]
    if check is checks.check_rounding or name not in NO_MATRICES
]


@pytest.mark.parametrize(("model_type", "check", "refusal"), CASES)
def test_it_matches_stock_transformers(model_type, check, refusal, tmp_path):
    tiny = TYPES[model_type]
    tiny.build(tmp_path / "dense")
    if refusal is None:
        check(tiny, tmp_path)
    else:
        with pytest.raises(CheckpointError, match=refusal):
            check(tiny, tmp_path)
