"""The transforms around a matrix. With `ids`, a program takes one row, whose expert supplies the fields."""

import triton
import triton.language as tl

from quant_methods.kernels.triton.device.experts import as_bytes, expert_address
from quant_methods.kernels.triton.device.fields import load_floats
from quant_methods.kernels.triton.device.instructions import as_float


@triton.jit(do_not_specialize=["count", "splits", "split_stride", "top_k"])
def step(
    data, ids, field, count, width,
    source, source_row_stride, source_stride, source_start, source_width, splits, split_stride, top_k,
    target, target_row_stride, target_stride, target_start, target_width, bias,
    SCALE_DTYPE: tl.constexpr, HADAMARD: tl.constexpr, PERMUTED: tl.constexpr, FORWARD: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add up the source's splits, apply a `Step` to rows of `width`, and add the bias.

    Source and target hold the windows of those rows that begin at their starts. `field` is the offset of the step's
    scales or order.
    """
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    if ids is not None:
        address = expert_address(data, ids, tl.program_id(0))
        if address == 0:
            return
        data = as_bytes(address)
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside, clamped = (rows < count) & (columns < width), tl.minimum(columns, width - 1)
    taken, given = columns, columns
    if PERMUTED:
        order = tl.load((data + field).to(tl.pointer_type(tl.int32)) + columns, columns < width, 0)
        if FORWARD:
            taken = order
        else:
            given = order
    taken, given = taken - source_start, given - target_start

    sources = source + (rows // top_k).to(tl.int64) * source_row_stride + taken.to(tl.int64) * source_stride
    values = tl.zeros((ROWS, BLOCK), tl.float32)
    for _ in range(splits):
        values += tl.load(sources, inside & (taken >= 0) & (taken < source_width), 0.0).to(tl.float32)
        sources += split_stride
    if SCALE_DTYPE is not None and FORWARD:
        values *= load_floats(data + field, clamped, SCALE_DTYPE)
    if HADAMARD > 1:
        values = _hadamard(values, HADAMARD) * HADAMARD**-0.5
    if SCALE_DTYPE is not None and not FORWARD:
        values *= load_floats(data + field, clamped, SCALE_DTYPE)

    kept = inside & (given >= 0) & (given < target_width)
    if bias is not None:
        values += tl.load(bias + given, (given >= 0) & (given < target_width), 0.0).to(tl.float32)
    tl.store(target + rows.to(tl.int64) * target_row_stride + given.to(tl.int64) * target_stride, values, kept)


@triton.jit
def _hadamard(values, WIDTH: tl.constexpr):
    for power in tl.static_range(20):
        if (1 << power) < WIDTH:
            values = _butterfly(values, 1 << power)
    return values


@triton.jit
def _butterfly(values, DISTANCE: tl.constexpr):
    pairs = tl.reshape(values, (values.shape[0] * values.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    # Integer sums wrap around, so this swaps each pair exactly. It compiles to a shuffle.
    bits = pairs.to(tl.int32, bitcast=True)
    partners = as_float(tl.sum(bits, 1, keep_dims=True) - bits)
    return tl.reshape(partners + tl.where(tl.arange(0, 2)[None, :, None] == 0, pairs, -pairs), values.shape)


@triton.jit
def rotate(
    data, ids, pairs, angles, width, x, rounds, span,
    ANGLE_DTYPE: tl.constexpr, FORWARD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Every round on one span, in place."""
    row = tl.program_id(0).to(tl.int64)
    if ids is not None:
        address = expert_address(data, ids, row)
        if address == 0:
            return
        data = as_bytes(address)
    start = tl.program_id(1) * span
    values = x + row * width + start
    inside = tl.arange(0, BLOCK) < span // 2
    places = start // 2 + tl.minimum(tl.arange(0, BLOCK), span // 2 - 1)
    for done in range(rounds):
        index = (done if FORWARD else rounds - 1 - done) * (width // 2) + places
        channels = tl.load((data + pairs).to(tl.pointer_type(tl.int32)) + index)
        first, second = values + (channels & 0xFFFF) % span, values + ((channels >> 16) & 0xFFFF) % span
        angle = load_floats(data + angles, index, ANGLE_DTYPE)
        cosine, sine = tl.cos(angle), tl.sin(angle if FORWARD else -angle)
        a, b = tl.load(first, inside, 0.0), tl.load(second, inside, 0.0)
        # Several threads may hold one pair, and a later round reads what other threads wrote.
        tl.debug_barrier()
        tl.store(first, a * cosine + b * sine, inside)
        tl.store(second, b * cosine - a * sine, inside)
        tl.debug_barrier()


@triton.jit
def mix(data, ids, signs, width, source, target, ORDER: tl.constexpr, FORWARD: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if ids is not None:
        address = expert_address(data, ids, row)
        if address == 0:
            return
        data = as_bytes(address)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, length = columns < width, width // ORDER
    total = tl.zeros((BLOCK,), tl.float32)
    for other in range(ORDER):
        index = columns // length * ORDER + other if FORWARD else other * ORDER + columns // length
        sign = tl.load((data + signs).to(tl.pointer_type(tl.int8)) + index, inside, 0).to(tl.float32)
        total += sign * tl.load(source + row * width + other * length + columns % length, inside, 0.0)
    tl.store(target + row * width + columns, total * ORDER**-0.5, inside)
