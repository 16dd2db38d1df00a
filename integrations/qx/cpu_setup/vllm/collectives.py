"""What experts under data parallelism need, and vLLM's CPU communicator lacks. Rank r has `sizes[r]` of the rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed


def all_gatherv(group: Any, shares: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None) -> Any:
    if isinstance(shares, list):
        return [all_gatherv(group, share, dim, sizes) for share in shares]
    whole = []
    for rank, size in enumerate(sizes or [shares.shape[dim]] * group.world_size):
        shape = list(shares.shape)
        shape[dim] = size
        whole.append(shares.contiguous() if rank == group.rank_in_group else shares.new_empty(shape))
        distributed.broadcast(whole[-1], group.ranks[rank], group.device_group)
    return torch.cat(whole, dim)


def reduce_scatterv(group: Any, whole: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
    total = whole.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total, group=group.device_group)
    return total.split(sizes or whole.shape[dim] // group.world_size, dim)[group.rank_in_group]
