"""Routing, and the steps of a mixture of experts between its products."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=["count", "last_block"])
def route(expert_ids, count, ids, slots, last_block, TOKENS: tl.constexpr):
    expert, chosen = tl.program_id(0), 0
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        chosen += tl.sum((tl.load(expert_ids + index, index < count, -1) == expert).to(tl.int32))
    # Experts claim their blocks in any order, which changes no result.
    place = (tl.atomic_add(last_block, tl.cdiv(chosen, TOKENS)) + 1) * TOKENS
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        mine = tl.load(expert_ids + index, index < count, -1) == expert
        tl.store(ids + index, expert, mine)
        tl.store(slots + place + tl.cumsum(mine.to(tl.int32)) - 1, index, mine)
        place += tl.sum(mine.to(tl.int32))


@triton.jit
def expert_address(addresses, ids, slot):
    """0 if the slot is empty or skipped."""
    expert = tl.load(ids + slot, slot >= 0, -1)
    return tl.load(addresses + expert, expert >= 0, 0)


@triton.jit
def as_bytes(address):
    return tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16)


@triton.jit
def activate(projected, hidden, ids, width, ACTIVATION: tl.constexpr):
    slot = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (columns < width) & (tl.load(ids + slot) >= 0)
    gate = tl.load(projected + slot * 2 * width + columns, inside, 0.0).to(tl.float32)
    up = tl.load(projected + (slot * 2 + 1) * width + columns, inside, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        share = tl.sigmoid(gate)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.5**0.5)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        share = tl.sigmoid(
            1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
        )  # (1 + tanh(u)) / 2 = sigmoid(2u)
    tl.store(hidden + slot * width + columns, gate * share * up, inside)


@triton.jit
def combine(outputs, out, ids, shares, width, TOP_K: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        used = tl.load(ids + slot) >= 0
        values = tl.load(outputs + slot * width + columns, used & (columns < width), 0.0)
        total += values.to(tl.float32) * tl.load(shares + slot, used, 0.0).to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)
