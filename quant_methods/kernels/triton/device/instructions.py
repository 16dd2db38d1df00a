"""Single PTX instructions that Triton has no word for, their equals for AMD GPUs, and small idioms built on them."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

# A float32 with these bits and a small integer n in its low ones is BIAS + n. The conversion unit is 8 times slower.
BIAS_BITS = tl.constexpr(0x4B000000)
BIAS = tl.constexpr(8388608.0)
# The int32 array `constants` counts from 0 to NUMBERS - 1, and then holds the address of the weight's table.
NUMBERS = tl.constexpr(128)


@triton.jit
def permute_bytes(low, high, SELECTOR: tl.constexpr):
    """Byte i of the result is the byte of (high, low) that nibble i of the selector numbers."""
    if is_hip():
        word = tl.zeros_like(low)
        for place in tl.static_range(4):
            source = low if (SELECTOR >> 4 * place) & 4 == 0 else high
            word |= ((source >> 8 * ((SELECTOR >> 4 * place) & 3)) & 0xFF) << 8 * place
    else:
        arguments = [low, high, SELECTOR]
        word = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1)
    return word


@triton.jit
def add_bytes(word, start):
    """`start` plus the four bytes of a word."""
    if is_hip():
        pairs = (word & 0x00FF00FF) + ((word >> 8) & 0x00FF00FF)
        total = start + (pairs & 0xFFFF) + (pairs >> 16)
    else:
        arguments = [word, 0x01010101, start]
        total = tl.inline_asm_elementwise("dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1)
    return total


@triton.jit
def funnel(low, high, shift):
    """32 bits of (high, low), from bit `shift` % 32 up."""
    if is_hip():
        both = (high.to(tl.int64) << 32) | low.to(tl.uint32, bitcast=True).to(tl.int64)
        bits = (both >> (shift & 31)).to(tl.int32)
    else:
        arguments = [low, high, shift]
        bits = tl.inline_asm_elementwise("shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1)
    return bits


@triton.jit
def fetch(constants, index):
    """Words of the table. Unlike `tl.load`, it leaves each in the thread that asks, bypassing shared memory."""
    code: tl.constexpr = "{ .reg .b64 at; mad.wide.u32 at, $2, 4, $1; ld.global.nc.b32 $0, [at]; }"
    if is_hip():
        words = tl.load(_table_address(constants).to(tl.pointer_type(tl.int32)) + index)
    else:
        words = tl.inline_asm_elementwise(code, "=r,l,r", [_table_address(constants), index], tl.int32, True, 1)
    return words


@triton.jit
def fetch_among_32(constants, index):
    """`fetch` in one instruction: each thread of a warp loads one word, once, and hands it to those that ask."""
    code: tl.constexpr = (
        "{ .reg .b32 lane, own; .reg .b64 at; mov.u32 lane, %laneid; mad.wide.u32 at, lane, 4, $1;"
        " ld.global.nc.b32 own, [at]; shfl.sync.idx.b32 $0, own, $2, 31, 0xffffffff; }"
    )
    if is_hip():
        words = fetch(constants, index & 31)
    else:
        words = tl.inline_asm_elementwise(code, "=r,l,r", [_table_address(constants), index], tl.int32, True, 1)
    return words


@triton.jit
def _table_address(constants):
    return tl.load(constants.to(tl.pointer_type(tl.int64)) + NUMBERS // 2 + tl.arange(0, 1))[:, None]


@triton.jit
def loaded(constants, numbers):
    """The same numbers, below NUMBERS, but read from memory.

    Triton decodes a tile in the registers that the tensor cores read only if it derives from loads and literals alone.
    One `arange` or run-time scalar among its sources sends every decoded weight through shared memory.
    """
    return tl.load(constants + numbers)


@triton.jit
def as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def to_float(small_integers):
    return as_float(small_integers | BIAS_BITS) - BIAS


@triton.jit
def low_half(bits):
    """The float16 in the low 16 bits."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def alternate(a, b):
    """The columns of two tiles in turn."""
    return tl.reshape(tl.join(a, b), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def alternate_runs(a, b, RUN: tl.constexpr):
    """Runs of RUN columns from two tiles in turn."""
    pairs = tl.reshape(tl.join(a, b), (a.shape[0], a.shape[1] // RUN, RUN, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def repeat(tile, TIMES: tl.constexpr):
    """Each column TIMES over."""
    copies = tl.broadcast_to(tile[:, :, None], (tile.shape[0], tile.shape[1], TIMES))
    return tl.reshape(copies, (tile.shape[0], tile.shape[1] * TIMES))


@triton.jit
def spread_bytes(constants, quads, BYTE: tl.constexpr, FILLER: tl.constexpr):
    """A column for each byte of each quad: FILLER, with that byte in place of its byte number BYTE."""
    # An instruction has room for one literal, and the selectors are four.
    filler = (loaded(constants, tl.arange(0, 1)) | FILLER)[:, None]
    STEP: tl.constexpr = 1 << (4 * BYTE)
    FIRST: tl.constexpr = 0x7654 - (4 + BYTE) * STEP
    even = alternate(permute_bytes(quads, filler, FIRST), permute_bytes(quads, filler, FIRST + 2 * STEP))
    odd = alternate(permute_bytes(quads, filler, FIRST + STEP), permute_bytes(quads, filler, FIRST + 3 * STEP))
    return alternate(even, odd)
