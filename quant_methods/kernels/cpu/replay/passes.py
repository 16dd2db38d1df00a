"""Rewrites of a recording that keep its results."""

from __future__ import annotations

from collections import Counter, defaultdict
from math import prod

import torch

from quant_methods.kernels.cpu.replay.products import EITHER
from quant_methods.kernels.cpu.replay.steps import FLOATS, FUNCTIONS, Buffer, Kind, Step, View

ALIGNMENT = 64


def is_intermediate(buffer: Buffer) -> bool:
    return buffer.slot is None and buffer.fixed is None


def optimize(steps: list[Step]) -> list[Step]:
    for rewrite in drop_unused, update_states_in_place, fold_into_products, merge_products:
        steps = rewrite(steps)
    return steps


def drop_unused(steps: list[Step]) -> list[Step]:
    needed: set[Buffer] = set()
    kept = []
    for step in reversed(steps):
        if any(buffer in needed or not is_intermediate(buffer) for buffer in step.written):
            needed.update(step.buffers)
            kept.append(step)
    return kept[::-1]


def fold_into_products(steps: list[Step]) -> list[Step]:
    """A float32 product takes over the scaling, the sum and the cast that follow it, as they do an adapter's."""
    uses = Counter(buffer for step in steps for buffer in step.buffers)
    folded: list[Step] = []
    for step in steps:
        product = folded[-1] if folded and folded[-1].kind is Kind.PRODUCTS else None
        if product is None or step.kind is not Kind.MAP or not _fold(product, step, uses):
            folded.append(step)
    return folded


def _fold(product: Step, step: Step, uses: Counter[Buffer]) -> bool:
    out, bias = product.operands[0], product.operands[2]
    result, *inputs = step.operands
    assert isinstance(out, View) and isinstance(result, View)
    if out.dtype is not torch.float32 or not is_intermediate(out.buffer) or uses[out.buffer] != 2:
        return False
    whole = out.reshaped(prod(out.shape))
    views = [each for each in step.operands if isinstance(each, View)]
    are_alike = all(view.dtype in FLOATS and view.shape == whole.shape and view.is_contiguous for view in views)
    # Written in place, the result might be an input of the product.
    if whole not in inputs or not are_alike or result.buffer.writes > 1:
        return False
    inputs.remove(whole)
    function = FUNCTIONS[int(step.numbers[0])]
    if function == "multiply" and isinstance(inputs[0], float) and bias is None:
        product.numbers[2] *= inputs[0]
    elif function == "add" and isinstance(inputs[0], View) and bias is None and out.shape[0] == 1:
        product.operands[2] = inputs[0]
    elif function != "copy":
        return False
    product.operands[0] = result.reshaped(*out.shape)
    return True


def merge_products(steps: list[Step]) -> list[Step]:
    """Each product joins the first one that starts after its inputs are ready, so that Q, K and V are one job."""
    merged: list[Step] = []
    products: list[int] = []
    last_write: dict[Buffer, int] = {}
    for step in steps:
        position = len(merged)
        if step.kind is Kind.PRODUCTS:
            ready = max(last_write.get(buffer, -1) for buffer in step.buffers)
            if not all(map(is_intermediate, step.written)):  # an earlier step may still read a state
                ready = position
            position = next((at for at in products if at > ready and _can_share(merged[at], step)), position)
        last_write.update(dict.fromkeys(step.written, position))
        if position == len(merged):
            merged.append(step)
            products += [position] if step.kind is Kind.PRODUCTS else []
            continue
        group = merged[position]
        group.operands += step.operands
        group.weights += step.weights
        group.numbers[0] = max(group.numbers[0], step.numbers[0])
        group.numbers += step.numbers[1:]
    return merged


def _can_share(group: Step, step: Step) -> bool:
    ours, theirs = step.operands[1], group.operands[1]
    assert isinstance(ours, View) and isinstance(theirs, View)
    return ours.dtype is theirs.dtype and len({group.numbers[0], step.numbers[0]} - {EITHER}) <= 1


def update_states_in_place(steps: list[Step]) -> list[Step]:
    """transformers copies a recurrent state up to three times around its update. None of the copies is needed."""
    users: dict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for buffer in dict.fromkeys(step.buffers):
            users[buffer].append(step)
    dropped: set[Step] = set()
    for update in steps:
        if update.kind is not Kind.RECUR:
            continue
        state = update.operands[2]
        assert isinstance(state, View)
        chain = _chain_around(update, state, users)
        if chain:
            home = chain[0].operands[2 if chain[0] is update else 1]
            assert isinstance(home, View)
            update.operands[1:3] = [home.reshaped(*state.shape)] * 2
            dropped.update(step for step in chain if step is not update)
    return [step for step in steps if step not in dropped]


def _chain_around(update: Step, state: View, users: dict[Buffer, list[Step]]) -> list[Step]:
    """The update and its copies, if they lead from an input back to it and nothing else sees the state on the way."""
    nbytes = prod(state.shape) * state.dtype.itemsize
    chain = [update]
    home = state.buffer
    if is_intermediate(home):
        chain.insert(0, users[home][0])
        home = chain[0].buffers[-1]
    holder = update.buffers[1]
    while holder is not home:
        later = users[holder][users[holder].index(chain[-1]) + 1 :]
        if not later:
            return []
        chain.append(later[0])
        holder = later[0].buffers[0]
    copies = [step for step in chain if step is not update]
    touched = {state.buffer, update.buffers[1], *(buffer for step in copies for buffer in step.buffers)}
    is_private = all(step in chain for buffer in touched for step in users[buffer])
    return chain if is_private and all(_copies_whole(step, state, nbytes) for step in copies) else []


def _copies_whole(step: Step, like: View, nbytes: int) -> bool:
    if step.kind is not Kind.MAP or FUNCTIONS[int(step.numbers[0])] != "copy":
        return False
    return all(
        isinstance(view, View)
        and view.dtype is like.dtype
        and view.offset == 0
        and view.is_contiguous
        and prod(view.shape) * view.dtype.itemsize == nbytes
        for view in step.operands
    )


def place_intermediates(steps: list[Step]) -> int:
    """Gives each a place in the scratch memory, and returns its size. Places are reused, being in the cache."""
    uses = [[buffer for buffer in dict.fromkeys(step.buffers) if is_intermediate(buffer)] for step in steps]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    free: dict[int, list[int]] = defaultdict(list)
    placed: set[Buffer] = set()
    size = 0
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in placed:
                continue
            placed.add(buffer)
            if free[buffer.nbytes]:
                buffer.place = free[buffer.nbytes].pop()
            else:
                buffer.place = size
                size += buffer.nbytes + -buffer.nbytes % ALIGNMENT
        for buffer in buffers:
            if last_use[buffer] == index:
                free[buffer.nbytes].append(buffer.place)
    return size
