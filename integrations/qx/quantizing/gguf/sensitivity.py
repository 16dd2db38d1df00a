"""How much the model's output moves with each output of each layer, from gradients, with one block in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from qx.quantizing.calibration import Walk
from qx.quantizing.skeleton import Skeleton, matrix

TOKENS = 2048
BATCH_TOKENS = 512


def row_sensitivities(
    skeleton: Skeleton, walk: Walk, rows: Tensor, modules: Iterable[nn.Module], seed: int
) -> dict[nn.Module, Tensor]:
    """For each row of each weight, the mean over tokens of the squared gradient of its output.

    The loss is that of labels drawn from the model itself, so half of this, times the mean square of an error in the
    output, estimates the KL divergence that the error causes. A row of an embedding has the mean over its columns.
    """
    sums = {module: torch.zeros(len(matrix(module)), device=skeleton.device) for module in modules}
    generator = torch.Generator(skeleton.device).manual_seed(seed)

    def add(module: nn.Module, gradient: Tensor) -> None:
        sums[module] += gradient.reshape(-1, len(sums[module])).square().sum(0)  # a grouped layer has an axis more

    def add_by_token(module: nn.Module, ids: Tensor, gains: Tensor, gradient: Tensor) -> None:
        sums[module].index_add_(0, ids.flatten(), (gradient.square().mean(-1) * gains.square()).flatten())

    def watch(module: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
        if isinstance(module, nn.Embedding):
            gains = (output.norm(dim=-1) / module.weight[args[0]].norm(dim=-1)).nan_to_num(1)  # some scale their rows
            output.requires_grad_().register_hook(partial(add_by_token, module, args[0], gains))
            return output.clone()  # which the model may change in place
        if isinstance(output, Tensor) and output.requires_grad:  # a router may give more
            output.register_hook(partial(add, module))
        return output

    def run_filled(module: nn.Module, call: Callable[[], Any]) -> Any:
        with skeleton.filled(module):
            return call()

    def around(module: nn.Module, call: Callable[[], Any]) -> Any:
        last[:] = [checkpoint(run_filled, module, call, use_reentrant=False)]  # fills it again on the way back
        return last[0]

    last: list[Any] = []
    rows = rows[: max(1, TOKENS // rows.shape[1])]
    with torch.enable_grad(), set_checkpoint_early_stop(False), ExitStack() as hooks:
        for module in sums:
            hooks.callback(module.register_forward_hook(watch).remove)
        for batch in rows.split(max(1, BATCH_TOKENS // rows.shape[1])):
            walk.run(batch, around)
            output = tree_leaves(last.pop())[0]
            output.backward(_probe(output.detach(), walk.visits[-1] is skeleton.head, generator))
    return {module: total / rows.numel() for module, total in sums.items()}


def _probe(output: Tensor, is_logits: bool, generator: torch.Generator) -> Tensor:
    """The gradient at the output. Without logits, all directions of the last hidden states count alike."""
    if not is_logits:
        return torch.randn(output.shape, generator=generator, device=output.device) / output.norm(dim=-1, keepdim=True)
    shares = output.softmax(-1)
    totals = shares.cumsum(-1)
    points = torch.rand(*shares.shape[:-1], 1, generator=generator, device=output.device) * totals[..., -1:]
    labels = torch.searchsorted(totals, points)
    return shares.scatter_add_(-1, labels, -torch.ones_like(points))
