"""A matrix as ggml's blocks. The work runs on as many CPU threads as torch has."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from quant_methods.errors import CheckpointError
from quant_methods.formats.ggml import TYPES
from quant_methods.quantize.ggml.blocks import FORMATS, BlockFormat
from quant_methods.quantize.ggml.feedback import Feedback, plan_feedback
from quant_methods.quantize.ggml.rounding import (
    GIVEN,
    SEARCH,
    RowEncoder,
    check_finite,
    empty_grids,
    relative_importance,
    round_rows,
    runs_for_threads,
)

SPAN = 256  # columns whose errors the kernel passes among themselves; the rest takes one product


def encode(
    weight: Tensor,
    type_name: str,
    *,
    importance: Tensor | None = None,
    hessian: Tensor | Feedback | None = None,
    scales_of: Tensor | None = None,
    name: str = "the weight",
) -> Tensor:
    """uint8 [rows, bytes] of `weight` [rows, columns], in a type of `FORMATS`.

    Args:
        importance: [columns], the mean square of each input. It steers the search for scales.
        hessian: [columns, columns], the mean of x x^T, or `plan_feedback` of it. Errors then make up for each other.
        scales_of: blocks of the same type and shape, whose scales and minimums are kept. Only the codes are chosen.
        name: for errors.

    With none of them, the types that llama.cpp scales by a block's extremes are scaled so here too.
    """
    format, (rows, columns) = FORMATS[type_name], weight.shape
    if columns % format.block:
        raise ValueError(f"{name} has {columns} columns, and {type_name.upper()} needs a multiple of {format.block}")
    blocks = np.empty((rows, columns // format.block * TYPES[type_name].nbytes), np.uint8)
    if scales_of is not None and (scales_of.shape != blocks.shape or scales_of.dtype != torch.uint8):
        raise ValueError(f"the blocks whose scales {name} is to keep must be uint8 {list(blocks.shape)}")
    weight = weight.detach().cpu()
    given = None if scales_of is None else scales_of.cpu().contiguous().numpy()
    try:
        if hessian is None:
            _encode_apart(format, weight, importance, given, blocks)
        else:
            feedback = hessian if isinstance(hessian, Feedback) else plan_feedback(hessian, type_name)
            _encode_with_feedback(format, weight, feedback, given, blocks)
    except ArithmeticError as error:
        raise CheckpointError(f"{name} is {error}") from None
    return torch.from_numpy(blocks)


def decode(blocks: Tensor, type_name: str) -> Tensor:
    """float32 [rows, columns] of what `encode` gives."""
    return torch.from_numpy(FORMATS[type_name].values(blocks.cpu().contiguous().numpy()))


def _encode_apart(
    format: BlockFormat, weight: Tensor, importance: Tensor | None, given: Array | None, blocks: Array
) -> None:
    floats = weight.float().contiguous().numpy()
    encoder = RowEncoder(format, floats.shape[1], None if importance is None else importance.detach().cpu().numpy())

    def encode_rows(rows: slice) -> None:
        blocks[rows] = encoder.encode(floats[rows], None if given is None else given[rows])

    _in_threads(encode_rows, *weight.shape)


def _encode_with_feedback(
    format: BlockFormat, weight: Tensor, feedback: Feedback, given: Array | None, blocks: Array
) -> None:
    rows, columns = weight.shape
    order, groups = feedback.order.numpy(), feedback.order[:: format.group].numpy() // format.group
    targets = weight.float().index_select(1, feedback.order)
    check_finite(targets.numpy())
    codes = np.empty((rows, columns), np.uint8)
    grids = empty_grids(format, rows, columns) if given is None else format.grids(given)[:, groups]
    costs = relative_importance(feedback.costs.numpy(), format.group)

    def round_span(span: slice) -> None:
        shares = feedback.shares[span, span].contiguous().numpy()
        span_groups = slice(span.start // format.group, span.stop // format.group)

        def round_run(run: slice) -> None:
            errors, own_grids = targets.numpy()[run, span].copy(), grids[run, span_groups].copy()
            own_codes = np.empty(errors.shape, np.uint8)
            round_rows(format, SEARCH if given is None else GIVEN, errors, costs[span], shares, own_codes, own_grids)
            targets.numpy()[run, span], codes[run, span], grids[run, span_groups] = errors, own_codes, own_grids

        _in_threads(round_run, rows, SPAN)
        targets[:, span.stop :].addmm_(targets[:, span], feedback.shares[span, span.stop :], alpha=-1)

    for start in range(0, columns, SPAN):
        round_span(slice(start, min(start + SPAN, columns)))
    places, group_places = order.argsort(), groups.argsort()

    def pack_rows(run: slice) -> None:
        blocks[run] = format.pack(codes[run].take(places, 1), grids[run].take(group_places, 1))

    _in_threads(pack_rows, rows, columns)


def _in_threads(work: Callable[[slice], None], rows: int, columns: int) -> None:
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, runs_for_threads(rows, columns, threads)))
