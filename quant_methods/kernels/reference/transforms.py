"""The transforms around a matrix (see `Part`), on float32 rows, and their transposes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from quant_methods.weights.packed import PackedWeight


def transform_input(x: Tensor, weight: PackedWeight) -> Tensor:
    """[rows, in_features] to [rows, the matrix's columns]."""
    part = weight.part
    x = _widen(x, part.in_start, part.matrix.columns)
    if part.input_scale_dtype:
        x = x * weight.read_field("input_scales").float()
    for index in range(part.rotation_rounds):
        x = _rotate(x, weight, index, 1)
    x = hadamard(x, part.input_hadamard)
    if part.mix_order:
        x = _mix(x, weight.read_field("mix"))
    return x[:, weight.read_field("order")] if part.permuted else x


def transpose_input(x: Tensor, weight: PackedWeight) -> Tensor:
    part = weight.part
    if part.permuted:
        x = x[:, weight.read_field("order").argsort()]
    if part.mix_order:
        x = _mix(x, weight.read_field("mix").T)
    x = hadamard(x, part.input_hadamard)
    for index in reversed(range(part.rotation_rounds)):
        x = _rotate(x, weight, index, -1)
    if part.input_scale_dtype:
        x = x * weight.read_field("input_scales").float()
    return x[:, part.in_start : part.in_start + part.in_features]


def transform_output(y: Tensor, weight: PackedWeight, rows: slice) -> Tensor:
    """Transform the outputs of a block of the matrix's rows; cropping is left to the caller."""
    y = hadamard(y, weight.part.output_hadamard)
    return y * weight.read_field("output_scales", rows).float() if weight.part.output_scale_dtype else y


def transpose_output(y: Tensor, weight: PackedWeight) -> Tensor:
    """[rows, out_features] to [rows, the matrix's rows]."""
    part = weight.part
    y = _widen(y, part.out_start, part.matrix.rows)
    if part.output_scale_dtype:
        y = y * weight.read_field("output_scales").float()
    return hadamard(y, part.output_hadamard)


def hadamard(x: Tensor, block: int) -> Tensor:
    """The orthonormal transform, in Sylvester's order, of each block of the last axis. It is its own transpose."""
    if block < 2:
        return x
    shape, width = x.shape, min(block, 256)
    signs = x.new_ones(1, 1)
    while len(signs) < width:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    x = x.reshape(-1, width) @ (signs * block**-0.5)
    while width < block:
        low, high = x.view(-1, 2, width).unbind(1)
        x, width = torch.cat([low + high, low - high], 1), 2 * width
    return x.view(shape)


def _widen(x: Tensor, start: int, width: int) -> Tensor:
    return x if x.shape[1] == width else pad(x, (start, width - start - x.shape[1]))


def _mix(x: Tensor, signs: Tensor) -> Tensor:
    return (signs.float() * len(signs) ** -0.5 @ x.unflatten(1, (len(signs), -1))).flatten(1)


def _rotate(x: Tensor, weight: PackedWeight, index: int, direction: int) -> Tensor:
    span = weight.part.rotation_span
    channels = weight.read_field("pairs")[index] + torch.arange(x.shape[1], device=x.device) // span * span
    first, second = channels[0::2], channels[1::2]
    angles = weight.read_field("angles")[index].float() * direction
    turned = x.clone()
    turned[:, first] = x[:, first] * angles.cos() + x[:, second] * angles.sin()
    turned[:, second] = x[:, second] * angles.cos() - x[:, first] * angles.sin()
    return turned
