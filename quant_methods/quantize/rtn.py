"""Round-to-nearest on an evenly spaced grid for each group of inputs: weight = scale * (code - zero)."""

from __future__ import annotations

from typing import NamedTuple

import torch

from quant_methods.errors import CheckpointError

__all__ = ["Rounded", "round_to_nearest"]


class Rounded(NamedTuple):
    codes: torch.Tensor  # uint8 [out, in]
    scales: torch.Tensor  # [out, groups]
    zeros: torch.Tensor  # uint8 [out, groups]


def require_finite(values: torch.Tensor, name: str) -> None:
    if not values.isfinite().all():
        raise CheckpointError(f"{name} holds NaN or infinity, so it cannot be quantized")


def split_groups(weight: torch.Tensor, group_size: int) -> torch.Tensor:
    """[out, groups, group_size]. A short last group is filled with zeros, which every grid holds exactly."""
    return torch.nn.functional.pad(weight, (0, -weight.shape[1] % group_size)).unflatten(1, (-1, group_size))


def fit_grid(
    low: torch.Tensor, high: torch.Tensor, bits: int, sym: bool, scale_dtype: torch.dtype = torch.float16
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and zero point, both as float32, of the grid that spans `low`, zero and `high`."""
    low, high, top = low.clamp(max=0), high.clamp(min=0), 2**bits - 1
    span = 2 * torch.maximum(-low, high) if sym else high - low
    limits = torch.finfo(scale_dtype)
    # Codes are chosen against the scale that will be stored, which must not round to zero.
    scales = (span / top).clamp(min=max(limits.tiny * limits.eps, 1e-30)).to(scale_dtype).float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(0, top)
    return scales, zeros


def nearest_codes(values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, bits: int) -> torch.Tensor:
    return (values / scales).round_().add_(zeros).clamp_(0, 2**bits - 1)


@torch.no_grad()
def round_to_nearest(
    weight: torch.Tensor,
    bits: int,
    group_size: int,
    sym: bool = True,
    *,
    scale_dtype: torch.dtype = torch.float16,
    name: str = "the weight",
) -> Rounded:
    """Quantize `weight` [out, in]. A `group_size` of -1 is a whole row, and the last group may be short."""
    if not 2 <= bits <= 8:
        raise ValueError(f"round-to-nearest takes 2 to 8 bits, not {bits}")
    if group_size < 1 and group_size != -1:
        raise ValueError(f"a group size is positive, or -1 for a whole row, not {group_size}")
    require_finite(weight, name)
    columns = weight.shape[1]
    groups = split_groups(weight.float(), columns if group_size == -1 else group_size)
    scales, zeros = fit_grid(groups.amin(2), groups.amax(2), bits, sym, scale_dtype)
    if not scales.isfinite().all():
        raise CheckpointError(f"{name} is too large for scales of {scale_dtype}")
    codes = nearest_codes(groups, scales[..., None], zeros[..., None], bits).flatten(1)[:, :columns]
    return Rounded(codes.to(torch.uint8).contiguous(), scales.to(scale_dtype), zeros.to(torch.uint8))
