import pytest
import torch

from quant_methods.errors import CheckpointError
from quant_methods.quantize.rtn import round_to_nearest


@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (3, 16), (4, 64), (8, -1)])
def test_each_code_is_the_nearest_on_the_stored_grid(bits, group_size, scale_dtype, sym):
    weight = torch.randn(8, 100, generator=torch.Generator().manual_seed(bits)) * 0.02
    weight[0], weight[1] = 0, weight[1].abs()
    codes, scales, zeros = round_to_nearest(weight, bits, group_size, sym, scale_dtype=scale_dtype)
    group = torch.arange(100) // (100 if group_size == -1 else group_size)
    grid = scales.double()[:, group, None] * (torch.arange(2**bits) - zeros.double()[:, group, None])
    distances = (grid - weight[..., None]).abs()
    chosen = distances.gather(2, codes.long()[..., None])[..., 0]
    assert (chosen <= distances.amin(2) + 1e-8).all()
    assert (chosen <= scales.double()[:, group] * (0.5 + 2**bits * torch.finfo(scale_dtype).eps / 2)).all()
    assert not chosen[0].any()


@pytest.mark.parametrize(("value", "cause"), [(float("nan"), "NaN"), (float("inf"), "infinity"), (1e9, "too large")])
def test_a_weight_that_cannot_be_stored_is_named(value, cause):
    weight = torch.zeros(2, 32)
    weight[1, 3] = value
    with pytest.raises(CheckpointError, match=f"mlp.up_proj.*{cause}"):
        round_to_nearest(weight, 4, 32, name="mlp.up_proj")
