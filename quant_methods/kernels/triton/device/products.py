"""The fused kernels, which multiply each tile as it is decoded.

The weight is the left operand: tensor cores take that one from registers, and allow the other to be narrow.
"""

import triton
import triton.language as tl

from quant_methods.kernels.triton.device.decode import Weight, decode_tile
from quant_methods.kernels.triton.device.experts import as_bytes, expert_address


@triton.jit(do_not_specialize=["count", "top_k"])
def multiply(
    data, constants, shape, x, x_stride, count, out, out_stride, bias, span, ids, slots, top_k,
    CODING: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BY_QUADS: tl.constexpr,
):  # fmt: skip
    """out[split] = x @ matrix.T + bias, over the split's `span` columns.

    With `slots`, `data` holds each expert's address, or 0 to skip it. Every TOKENS slots then share an expert and are
    padded with -1, and slot s takes row s // top_k of x and gives row s of out.
    """
    # Programs that share a tile of the weight run side by side, so that it is read from memory once.
    blocks = tl.num_programs(0) // tl.cdiv(shape.rows, ROWS)
    block = tl.program_id(0) % blocks
    rows = tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)
    tokens = block * TOKENS + tl.arange(0, TOKENS)
    if slots is None:
        sources, present = tokens, tokens < count
    else:
        address = expert_address(data, ids, tl.load(slots + block * TOKENS))
        if address == 0:
            return
        data = as_bytes(address)
        tokens = tl.load(slots + tokens)
        sources, present = tokens // top_k, tokens >= 0

    # A thread feeds columns 2t, 2t + 1, 2t + 8 and 2t + 9 to the tensor cores. Both operands are reordered so that
    # those are one quad of codes, which the thread then loads and decodes alone.
    order = tl.arange(0, COLUMNS)
    if BY_QUADS:
        order = order // 16 * 16 + order // 2 % 4 * 4 + order // 8 % 2 * 2 + order % 2
    inputs = x + sources.to(tl.int64)[None, :] * x_stride
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    start = tl.program_id(1) * span
    for step in range(tl.cdiv(tl.minimum(span, shape.columns - start), COLUMNS)):
        first = (start // COLUMNS + step) * COLUMNS
        columns = (first + order)[:, None]
        mask = present[None, :] if CODING.whole_tiles else present[None, :] & (columns < shape.columns)
        activations = tl.load(inputs + columns, mask, 0.0)
        weights = decode_tile(
            Weight(data, constants, shape), rows, first, CODING, COLUMNS, x.dtype.element_ty == tl.float32
        )
        weights = weights.to(x.dtype.element_ty)
        if BY_QUADS:
            weights = tl.permute(tl.reshape(weights, (ROWS, COLUMNS // 16, 4, 2, 2)), (0, 1, 3, 2, 4))
        total = tl.dot(tl.reshape(weights, (ROWS, COLUMNS)), activations, total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + rows, rows < shape.rows, 0.0).to(tl.float32)[:, None]
    outputs = out + (tl.program_id(1) * count + tokens).to(tl.int64)[None, :] * out_stride
    tl.store(outputs + rows[:, None], total, present[None, :] & (rows < shape.rows)[:, None])


@triton.jit(do_not_specialize=["count"])
def multiply_transposed(
    data, constants, shape, y, y_stride, count, out, span,
    CODING: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out[split] = y @ matrix, over the split's `span` rows."""
    blocks = tl.cdiv(count, TOKENS)
    tokens = tl.program_id(0) % blocks * TOKENS + tl.arange(0, TOKENS)
    first = tl.program_id(0) // blocks * COLUMNS
    present = (tokens < count)[None, :]

    inputs = y + tokens.to(tl.int64)[None, :] * y_stride
    total = tl.zeros((COLUMNS, TOKENS), tl.float32)
    start = tl.program_id(1) * span
    for step in range(tl.cdiv(tl.minimum(span, shape.rows - start), ROWS)):
        rows = (start // ROWS + step) * ROWS + tl.arange(0, ROWS)
        gradients = tl.load(inputs + rows[:, None], present & (rows < shape.rows)[:, None], 0.0)
        weights = decode_tile(
            Weight(data, constants, shape), rows, first, CODING, COLUMNS, y.dtype.element_ty == tl.float32
        )
        weights = weights.to(y.dtype.element_ty)
        total = tl.dot(tl.trans(weights), gradients, total, input_precision="ieee")

    columns = (first + tl.arange(0, COLUMNS))[:, None]
    outputs = out + (tl.program_id(1) * count + tokens).to(tl.int64)[None, :] * shape.columns
    tl.store(outputs + columns, total, present & (columns < shape.columns))
