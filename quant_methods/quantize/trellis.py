"""Find the bit rings whose codebook values are nearest to runs of 256 numbers.

The bitshift trellis and the tail-biting search are QTIP's (arXiv:2406.11235).
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from quant_methods.kernels.reference.codebooks import codebook_values
from quant_methods.weights.matrices import RING, ceil_div

FIXED_POINT = 8192  # every codebook lies within -4 to 4
RINGS_A_CALL = 64  # bounds the wait for Ctrl-C


def load_kernel() -> ModuleType:
    try:
        from quant_methods.quantize import _viterbi
    except ImportError as error:
        raise ValueError("making EXL3 needs qx's C++ extension: install a C++ compiler, then qx again") from error
    return _viterbi


def nearest_symbols(targets: Tensor, bits: int, codebook: str) -> Tensor:
    """uint8 [rings, 256]: the new bits of each state. The search runs on as many CPU threads as torch has."""
    symbols = _search(targets, bits, codebook, FIXED_POINT)
    if bits > 4:
        # The kernel magnifies errors at these rates, and tells none apart beyond a limit. A run of outliers can
        # force one, so such rings are searched again without the magnification.
        magnification = 2 ** (bits - 4)
        errors = (symbol_values(symbols, bits, codebook) - targets).abs()
        again = errors.amax(1) > 4 / magnification
        if again.any():
            coarse = _search(targets[again], bits, codebook, FIXED_POINT // magnification)
            better = (symbol_values(coarse, bits, codebook) - targets[again]).norm(dim=1) < errors[again].norm(dim=1)
            symbols[again] = torch.where(better[:, None], coarse, symbols[again])
    return symbols


def _search(targets: Tensor, bits: int, codebook: str, unit: int) -> Tensor:
    kernel, table = load_kernel(), _fixed_point_values(codebook, unit)
    # A target far outside the codebook would saturate every cost alike.
    fixed = (targets.float() * unit).round_().clamp_(int(table.min()), int(table.max()))
    rings = fixed.short().contiguous().cpu().numpy()
    symbols = np.empty(rings.shape, np.uint8)
    vectorised = os.environ.get("QX_CPU_ISA") != "portable"
    threads = torch.get_num_threads()
    calls = threads * max(1, ceil_div(len(rings), threads * RINGS_A_CALL))
    pieces = zip(np.array_split(rings, calls), np.array_split(symbols, calls), strict=True)
    list(_pool(threads, os.getpid()).map(lambda piece: kernel.search(table, *piece, bits, vectorised), pieces))
    return torch.from_numpy(symbols).to(targets.device)


def symbol_values(symbols: Tensor, bits: int, codebook: str) -> Tensor:
    newest = states = symbols.int()
    for age in range(1, ceil_div(16, bits)):
        states = states | newest.roll(age, -1) << age * bits
    return codebook_values(codebook).to(symbols.device)[states & 0xFFFF]


def pack_rings(symbols: Tensor, bits: int) -> Tensor:
    """int16 [..., 16 * bits]: little-endian 32-bit words, each filled from its top bit down."""
    stream = np.unpackbits(symbols.cpu().numpy().reshape(-1, 1), axis=1)[:, 8 - bits :]
    words = np.packbits(stream).view(">u4").astype("<u4")
    return torch.from_numpy(words.view(np.int16)).view(*symbols.shape[:-1], RING * bits // 16)


@cache
def _fixed_point_values(codebook: str, unit: int) -> np.ndarray:
    return (codebook_values(codebook) * unit).round().short().numpy()


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Threads keep the kernel's scratch memory between calls. They do not survive a fork, hence `process`."""
    return ThreadPoolExecutor(threads)
