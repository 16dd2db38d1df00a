"""Every kind of weight through every kernel."""

import pytest
import torch

from tests.gpu import checks
from tests.kernels.weights import kinds, random_weight

pytestmark = pytest.mark.triton
KINDS = kinds(rows=56, columns=256) | {"wide-hadamard": kinds(rows=8)["wide-hadamard"]}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_agrees_with_the_reference(device, name):
    weight = checks.moved(random_weight(KINDS[name]), device)
    first, second = checks.DTYPES[1:][:: 1 if list(KINDS).index(name) % 2 else -1]
    checks.check_dequantize(weight, torch.float32)
    checks.check_linear(weight, 3, first)
    checks.check_transposed(weight, 2, second)
    checks.check_lookup(weight, torch.float32)
