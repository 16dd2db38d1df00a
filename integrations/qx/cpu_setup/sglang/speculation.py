"""The bookkeeping of speculative decoding.

A request's drafted tokens form a tree, whose root is its last token. A mask says which nodes each node descends from,
itself included. `table` has each request's slots in the cache.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "assign_draft_cache_locs_contiguous_cpu",
    "assign_extend_cache_locs_cpu",
    "assign_req_to_token_pool_cpu",
    "build_draft_decode_metadata_cpu",
    "build_tree_kernel_efficient_cpu",
    "copy_all_layer_kv_cache_cpu",
    "fill_accept_out_cache_loc_cpu",
    "fill_bonus_tokens_cpu",
    "reconstruct_indices_from_tree_mask",
    "verify_tree_greedy_cpu",
]


def _cells(rows: Tensor, starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of a run in each of these rows of the table."""
    runs = [torch.arange(start, stop) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    return rows.long().repeat_interleave((stops - starts).long()), torch.cat(runs)


def assign_req_to_token_pool_cpu(
    rows: Tensor, table: Tensor, starts: Tensor, stops: Tensor, slots: Tensor, _: int
) -> None:
    cells = _cells(rows, starts, stops)
    table[cells] = slots[: len(cells[0])].to(table.dtype)


def assign_extend_cache_locs_cpu(
    rows: Tensor, table: Tensor, starts: Tensor, stops: Tensor, out: Tensor, _: int
) -> None:
    slots = table[_cells(rows, starts, stops)]
    out[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(
    rows: Tensor, table: Tensor, lengths: Tensor, out: Tensor, width: int, branches: int, steps: int
) -> None:
    assign_extend_cache_locs_cpu(rows, table, lengths, lengths + branches * steps, out, width)


def build_draft_decode_metadata_cpu(
    table: Tensor, rows: Tensor, lengths: Tensor, branches: int, steps: int, width: int
) -> Tensor:
    """A row for each branch: the request's slots, and then the branch's own."""
    branched = table[rows].repeat_interleave(branches, 0)
    for index, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        own = table[row, length : length + branches * steps].view(branches, steps)
        branched[index * branches : (index + 1) * branches, length : length + steps] = own
    return branched


def copy_all_layer_kv_cache_cpu(addresses: Tensor, sizes: Tensor, targets: Tensor, sources: Tensor) -> None:
    """SGLang passes each cache as its address, and the bytes of a slot."""
    for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
        moved = [ctypes.string_at(address + slot * size, size) for slot in sources.tolist()]
        for slot, data in zip(targets.tolist(), moved, strict=True):
            ctypes.memmove(address + slot * size, data, size)


def build_tree_kernel_efficient_cpu(
    parents: Tensor,
    chosen: Tensor,
    lengths: Tensor,
    masks: Tensor,
    positions: Tensor,
    indices: Tensor,
    children: Tensor,
    siblings: Tensor,
    branches: int,
    steps: int,
    size: int,
    *_: Any,
) -> None:
    """`chosen` numbers the nodes among all candidates, which come in groups. `parents` has each group's parent."""
    trees = masks.flatten()[: len(lengths) * size * size].view(-1, size, size)
    trees.copy_(torch.eye(size, dtype=torch.bool))
    for tree, group_parents, candidates in zip(trees, parents.tolist(), chosen.tolist(), strict=True):
        for node, candidate in enumerate(candidates, 1):
            group = candidate // branches
            tree[node] |= tree[1 + candidates.index(group_parents[group]) if group else 0]
    reconstruct_indices_from_tree_mask(trees, lengths, positions, indices, children, siblings, len(lengths), size)


def reconstruct_indices_from_tree_mask(
    masks: Tensor,
    lengths: Tensor,
    positions: Tensor,
    indices: Tensor,
    children: Tensor,
    siblings: Tensor,
    count: int,
    size: int,
) -> None:
    """Each node's position, index in the batch, first child and next sibling. A parent precedes its children."""
    ancestors = masks.view(count, size, size).bool().tril(-1)
    positions.view(count, size).copy_(lengths[:, None] + ancestors.sum(-1))
    indices.view(-1).copy_(torch.arange(count * size))
    children, siblings = children.view(count, size).fill_(-1), siblings.view(count, size).fill_(-1)
    for request, parents in enumerate(torch.arange(size).where(ancestors, -1).amax(-1).tolist()):
        for node in reversed(range(size)):
            if parents[node] >= 0:
                siblings[request, node] = children[request, parents[node]]
                children[request, parents[node]] = node


def verify_tree_greedy_cpu(
    *,
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_predict: Tensor,
) -> None:
    """Descend while a child is the token that the model chose."""
    chosen = target_predict.flatten().tolist()
    trees = (each.tolist() for each in (candidates, retrive_index, retrive_next_token, retrive_next_sibling))
    for request, (tokens, indices, children, siblings) in enumerate(zip(*trees, strict=True)):
        node, depth = 0, 0
        while node >= 0 and depth < accept_index.shape[1]:
            index = indices[node]
            predicts[index] = chosen[index]
            accept_index[request, depth] = index
            node, depth = children[node], depth + 1
            while node >= 0 and tokens[node] != chosen[index]:
                node = siblings[node]
        accept_token_num[request] = depth - 1


def fill_bonus_tokens_cpu(accepted: Tensor, counts: Tensor, out: Tensor, stride: int) -> None:
    out.copy_(accepted.flatten()[torch.arange(len(counts)) * stride + counts - 1])


def fill_accept_out_cache_loc_cpu(accepted: Tensor, slots: Tensor, out: Tensor) -> None:
    kept = slots[accepted[accepted >= 0]]
    out[: len(kept)] = kept
