"""Every language and image-text model type of the installed transformers is right, or is refused by name."""

import pytest

from quant_methods.errors import CheckpointError
from tests.models import checks
from tests.models.tiny import every_type

pytestmark = pytest.mark.models

TYPES = every_type()
# What each refusal must say.
REFUSED_ROUNDING = {}
REFUSED_FP8 = {}


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.parametrize(
    ("check", "refused"), [(checks.check_rounding, REFUSED_ROUNDING), (checks.check_fp8, REFUSED_FP8)], ids=["gptq", "fp8"]
)
def test_it_matches_stock_transformers(model_type, check, refused, tmp_path):
    tiny = TYPES[model_type]
    tiny.build(tmp_path / "dense")
    if model_type in refused:
        with pytest.raises(CheckpointError, match=refused[model_type]):
            check(tiny, tmp_path)
    else:
        check(tiny, tmp_path)
