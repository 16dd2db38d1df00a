"""The numerical contract, for one layer."""

import torch

from quant_methods.kernels import ops
from tests.corpus import relative_error

HALVES = (torch.bfloat16, torch.float16)
ROW_COUNTS = (1, 2, 5, 11)  # each picks another kernel, or another remainder


def check_contract(weight, dense, linear=None):
    linear = linear or (lambda x, exact: ops.linear(x, weight.data, weight.layout, None, exact))

    def error(x, batch, exact=False):
        # Single rows are pooled, so that a narrow layer's error is measured on more than a few numbers.
        actual = torch.cat([linear(rows, exact) for rows in x.split(batch)])
        assert actual.dtype == x.dtype
        return relative_error(actual, x.float() @ dense.T)

    for rows in ROW_COUNTS:
        gaussian = torch.randn(rows * -(-8 // rows), dense.shape[1])
        outliers = gaussian.clone()
        outliers[:, torch.randperm(dense.shape[1])[:3]] *= 60
        assert error(gaussian, rows) < 1e-5, rows
        for dtype in HALVES:
            assert error(gaussian.to(dtype), rows) < 0.01, (rows, dtype)
            assert error(outliers.to(dtype), rows) < 0.01, (rows, dtype)
            assert error(gaussian.to(dtype), rows, exact=True) < torch.finfo(dtype).eps / 2, (rows, dtype)
