"""Folds the channel scales that suit ggml's blocks. Norms are float32 in GGUF, so the model computes what it did."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from torch import Tensor, nn

from quant_methods.quantize.ggml.blocks import FORMATS
from quant_methods.quantize.ggml.channels import Reader, balance_scales
from quant_methods.quantize.ggml.feedback import error_costs
from quant_methods.quantize.hessian import Hessian
from qx.quantizing.calibration import Call
from qx.quantizing.folding import Fold, find_folds
from qx.quantizing.gguf.inputs import Hessians
from qx.quantizing.skeleton import Skeleton, matrix


def fold_scales(
    skeleton: Skeleton, block: nn.Module, call: Call, hessians: Hessians, types: Mapping[nn.Module | None, str]
) -> None:
    """Rescale the block and its Hessians in place."""
    for fold in list(find_folds(block, call)):
        modules = (fold.maker, *fold.readers)
        # Models that come in MXFP4 were trained on its grid, and any scale would move them off it.
        if all(map(skeleton.may_change, modules)) and "mxfp4" not in map(types.get, modules):
            _fold(fold, hessians, types)


def _fold(fold: Fold, hessians: Hessians, types: Mapping[nn.Module | None, str]) -> None:
    layers = [layer for layer in fold.readers if layer in hessians and types.get(layer) in FORMATS]
    if not layers:
        return

    @cache
    def costs(hessian: Hessian) -> Tensor:
        return error_costs(hessian.mean(), types[layers[0]])

    readers = [Reader(matrix(it), costs(hessians[it]), types[it], hessians[it].tokens) for it in layers]
    scales = balance_scales(readers, fold.sources)
    fold.apply(scales)
    for hessian in {hessians[layer] for layer in fold.readers if layer in hessians}:
        hessian.divide_inputs(scales[fold.sources])
