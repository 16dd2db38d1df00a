"""The bits and groups of a matrix of integer codes, and which of them each format holds. This imports no torch."""

from __future__ import annotations

from typing import NamedTuple

GPTQ_FORMATS = {"gptq": "gptq", "gptq-v2": "gptq_v2"}
AWQ_VERSIONS = {"awq": "gemm", "awq-gemv": "gemv", "awq-gemv-fast": "gemv_fast"}
COMPRESSED_TENSORS = "compressed-tensors"
CONVERTED_FORMATS = (*GPTQ_FORMATS, *AWQ_VERSIONS, COMPRESSED_TENSORS, "mlx", "gguf")  # that `convert` writes


class Scheme(NamedTuple):
    bits: int
    group_size: int  # -1 for a whole row
    sym: bool
    act_order: bool


def unsupported_reason(format: str, shape: tuple[int, int], scheme: Scheme) -> str | None:
    """Why the format's readers could not take a matrix [out, in] in this scheme."""
    rows, columns = shape
    if format in GPTQ_FORMATS:
        if scheme.bits not in (2, 3, 4, 8):
            return f"GPTQ holds 2, 3, 4 or 8 bits, not {scheme.bits}"
        if rows * scheme.bits % 32 or columns * scheme.bits % 32:
            return f"{rows} x {columns} codes of {scheme.bits} bits do not fill GPTQ's 32-bit words"
        return None
    if scheme.group_size > 0 and columns % scheme.group_size:
        return f"{format} needs whole groups, and {scheme.group_size} does not divide {columns} inputs"
    if format == COMPRESSED_TENSORS:
        return None if scheme.bits >= 2 else "compressed-tensors holds 2 to 8 bits"
    if scheme.bits != 4:
        return f"AWQ holds 4 bits, not {scheme.bits}"
    if scheme.act_order:
        return "AWQ cannot hold the shuffled groups of act-order"
    if format != "awq" and scheme.group_size not in (32, 64) and scheme.group_size < 128:
        return f"{format} holds groups of 32, 64, or 128 and more, not {scheme.group_size}"
    tile = 64 if format == "awq-gemv-fast" else 8
    if rows % 8 or columns % tile:
        return f"{format} needs tiles of 8 x {tile}, and the matrix is {rows} x {columns}"
    return None
