"""Every causal and image-text model type gives the same scores with qx's shortcuts and replay as with its own code."""

import pytest
import torch

from quant_methods.kernels import ops
from tests.models import checks
from tests.models.test_sweep import REFUSED_ROUNDING
from tests.models.tiny import CAUSAL, IMAGE_TEXT, every_type
from tests.transformers.helpers import ROUND

pytestmark = pytest.mark.models

# With these options, tiny configs and float16, their own code cannot generate either.
LEFT_OUT = {*REFUSED_ROUNDING, "blip", "qwen2_5_omni_thinker", "qwen3_omni_moe_thinker", "udop", "xlnet"}
TYPES = {
    name: tiny for name, tiny in every_type().items() if tiny.auto_name in (CAUSAL, IMAGE_TEXT) and name not in LEFT_OUT
}
STEPS = 12


def scores(tiny, model):
    """Of each step, on fixed tokens."""
    options = {"max_new_tokens": STEPS, "eos_token_id": None, "do_sample": False, "output_logits": True}
    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [5 + 7 * len(ids) % 23]}
    output = model.generate(**tiny.inputs(model), **options, **forced, return_dict_in_generate=True)
    return torch.stack(output.logits)[:, 0]


@pytest.mark.parametrize("model_type", TYPES)
def test_it_decodes_as_its_own_code_does(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr(ops, "ALWAYS_EXACT", True)  # so that no int8 noise hides a fault
    tiny = TYPES[model_type]
    tiny.build(tmp_path)
    own = checks.packed(tiny, tmp_path, torch.float16, exact=True, **ROUND)
    wanted = scores(tiny, own)
    found = scores(tiny, checks.packed(tiny, tmp_path, torch.float16, **ROUND))
    errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.median() < 0.01
