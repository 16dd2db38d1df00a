"""EXL3's quantizer: rotate a matrix until it looks Gaussian, then round it to a trellis with error feedback.

With P the Hadamard over blocks of 128 and Q the decoded tiles, weight^T = diag(suh) P Q P diag(svh). Matrices here
are [in, out], as the format stores them.

Tseng et al., "QTIP: Quantization with Trellises and Incoherence Processing", arXiv:2406.11235.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quant_methods.kernels.reference.codebooks import codebook_values
from quant_methods.kernels.reference.transforms import hadamard
from quant_methods.quantize.hessian import DAMPING, damp, feedback_factor, round_with_feedback
from quant_methods.quantize.trellis import nearest_symbols, pack_rings, symbol_values
from quant_methods.weights.matrices import RING

SPAN = 128
TILE = 16
# The best RMS of Gaussian targets, as a share of the codebook's, at 1 to 8 bits: where the global search starts.
GAUSSIAN_GAINS = (1.1, 0.98, 0.94, 0.87, 0.84, 0.8, 0.77, 0.75)
GAIN_STEP = 1.1


class TrellisCoded(NamedTuple):
    trellis: Tensor  # int16 [in / 16, out / 16, 16 * bits], with both widths padded to multiples of 128
    suh: Tensor  # float16 [in]
    svh: Tensor  # float16 [out]


def quantize_exl3(
    weight: Tensor, hessian: Tensor | None, bits: int, codebook: str, seed: int, damping: float = DAMPING
) -> tuple[TrellisCoded, Tensor, float]:
    """Returns the stored tensors, the weight [out, in] that they decode to, and the damping that was needed."""
    original = weight.float().T
    inputs, outputs = original.shape
    generator = torch.Generator().manual_seed(seed)
    matrix = pad(original, (0, -outputs % SPAN, 0, -inputs % SPAN))
    svh = _channel_scales(_rms(original, 0), matrix.square().mean(0), generator)
    svh /= _rms(svh, 0)
    matrix = hadamard(matrix / svh, SPAN)
    suh = _channel_scales(_rms(matrix[:inputs], 1), matrix.square().mean(1), generator)
    matrix = _rotate_inputs(matrix / suh[:, None])

    factor = None
    if hessian is not None:
        factor, damping = feedback_factor(lambda amount: _rotated(hessian, amount, suh), damping, TILE)
    gain = _search_gain(matrix, factor, bits, codebook)
    matrix, suh = matrix * gain, suh / gain

    symbols = matrix.new_empty(len(matrix) // TILE, matrix.shape[1] // TILE, RING, dtype=torch.uint8)

    def round_strip(start: int, strip: Tensor) -> Tensor:
        symbols[start // TILE] = found = nearest_symbols(_to_rings(strip), bits, codebook)
        return _to_strip(symbol_values(found, bits, codebook))

    decoded = _rotate_inputs(hadamard(round_with_feedback(matrix, factor, TILE, round_strip), SPAN))
    decoded, suh, svh = decoded[:inputs, :outputs], suh[:inputs], svh[:outputs]
    if hessian is not None:
        suh, svh = _refit(original, decoded, suh, svh, damp(hessian, damping))
    lift = (2**-10 / _rms(suh, 0)).clamp(1, 2**10)  # keeps the scales of tiny weights clear of float16's subnormals
    suh, svh = (suh * lift).half(), (svh / lift * original.any(0)).half()
    coded = TrellisCoded(pack_rings(symbols, bits), pad(suh, (0, -inputs % SPAN)), pad(svh, (0, -outputs % SPAN)))
    return coded, (decoded * suh[:, None] * svh).T, damping


def _rms(values: Tensor, dim: int) -> Tensor:
    return values.square().mean(dim).sqrt()


def _channel_scales(spread: Tensor, energy: Tensor, generator: torch.Generator) -> Tensor:
    """`spread` with random signs, padded, and levelled so that dividing by it gives each span a mean energy of 1."""
    typical = spread.mean().item() or 1.0
    scales = pad(spread.clamp(min=typical / 100), (0, len(energy) - len(spread)), value=typical)
    levels = (energy / scales.square()).view(-1, SPAN).mean(1).sqrt()
    scales = scales * torch.where(levels > 0, levels, 1e-3).repeat_interleave(SPAN)
    return scales * (2 * torch.randint(2, scales.shape, generator=generator) - 1).to(scales.device)


def _rotate_inputs(matrix: Tensor) -> Tensor:
    return hadamard(matrix.T.contiguous(), SPAN).T


def _rotated(hessian: Tensor, damping: float, suh: Tensor) -> Tensor:
    """The Hessian of the inputs that the tiles see. Padding has only the damping, so feedback moves errors there."""
    padding = len(suh) - len(hessian)
    scaled = damp(pad(hessian, (0, padding, 0, padding)), damping) * suh * suh[:, None]
    return _rotate_inputs(hadamard(scaled / scaled.diagonal().mean(), SPAN))


@cache
def ring_order() -> Tensor:
    """Where each position of a ring lies in a tile [16 inputs, 16 outputs]."""
    return torch.arange(RING).view(2, 4, 2, 2, 8).permute(4, 1, 3, 0, 2).flatten()


def _to_rings(matrix: Tensor) -> Tensor:
    tiles = matrix.unflatten(1, (-1, TILE)).unflatten(0, (-1, TILE)).transpose(1, 2)
    return tiles.reshape(-1, RING)[:, ring_order()]


def _to_strip(rings: Tensor) -> Tensor:
    return rings[:, ring_order().argsort()].view(-1, TILE, TILE).transpose(0, 1).flatten(1)


def _search_gain(matrix: Tensor, factor: Tensor | None, bits: int, codebook: str) -> float:
    """The factor on `matrix` that gives the least rounding error on a sample of its tiles."""
    rings = _to_rings(matrix)
    count = min(max(len(rings) // 64, 8), 128)
    sample = rings[rings.norm(dim=1).argsort()[(2 * torch.arange(count) + 1) * len(rings) // (2 * count)]]
    if factor is not None:  # feedback adds earlier errors to each target
        sample = sample * (1 + 1.15 * 4.0**-bits * (factor.square().sum() / len(factor) - 1)).sqrt()
    start = (
        GAUSSIAN_GAINS[bits - 1] * _rms(codebook_values(codebook), 0).item() / (_rms(sample.flatten(), 0).item() or 1)
    )

    @cache
    def error(steps: int) -> float:
        gain = start * GAIN_STEP**steps
        values = symbol_values(nearest_symbols(sample * gain, bits, codebook), bits, codebook)
        return (values / gain - sample).square().sum().item()

    best = 0
    while abs(best) < 8:
        neighbour = min(best, best - 1, best + 1, key=error)
        if neighbour == best:
            break
        best = neighbour
    below, middle, above = error(best - 1), error(best), error(best + 1)
    curvature = below - 2 * middle + above
    vertex = (below - above) / (2 * curvature) if curvature > 0 else 0.0
    return start * GAIN_STEP ** (best + max(-1.0, min(1.0, vertex)))


def _refit(original: Tensor, decoded: Tensor, suh: Tensor, svh: Tensor, hessian: Tensor) -> tuple[Tensor, Tensor]:
    """The scales that suit the chosen tiles best, by alternating least squares on the layer's output error."""
    hessian = hessian / hessian.diagonal().mean()
    wanted = hessian @ original
    for _ in range(2):
        current = decoded * suh[:, None] * svh
        svh = svh * ((current * wanted).sum(0) / (current * (hessian @ current)).sum(0)).nan_to_num(1, 1, 1)
        current = decoded * suh[:, None] * svh
        factor, failed = torch.linalg.cholesky_ex((current @ current.T) * hessian)
        if not failed:
            suh = suh * torch.cholesky_solve((current * wanted).sum(1, keepdim=True), factor)[:, 0]
    return suh, svh
