"""Runs calibration rows through a model block by block, and gathers the Hessian of each layer's inputs.

The model's own `forward` runs once, on all rows, so masks, positions and whatever lies between blocks are its own.
Each block's call is intercepted, and may then be run in batches as often as the quantizer likes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from quant_methods.errors import CheckpointError
from quant_methods.quantize.hessian import Hessian
from qx.quantizing.skeleton import Layers, Skeleton, matrix

BATCH_TOKENS = 1024


class _ReachedHead(Exception):
    pass


@dataclass
class Call:
    """A module's `forward` with the arguments for all rows."""

    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: int
    row_length: int

    def on_rows(self, start: int, stop: int) -> Any:
        def cut(tensor: Tensor) -> Tensor:
            # Some, such as ALiBi's slopes, have several entries a row. Those without a batch axis are left whole.
            is_batched = tensor.dim() > 2 or tensor.shape == (self.rows, self.row_length)
            share, left_over = divmod(len(tensor), self.rows) if is_batched else (0, 1)
            return tensor if left_over else tensor[start * share : stop * share]

        args, kwargs = tree_map_only(Tensor, cut, (self.args, self.kwargs))
        return self.forward(*args, **kwargs)

    def batches(self) -> Iterator[Any]:
        step = max(1, BATCH_TOKENS // self.row_length)
        return (self.on_rows(start, start + step) for start in range(0, self.rows, step))

    def output(self) -> Any:
        return tree_map(lambda *parts: torch.cat(parts) if torch.is_tensor(parts[0]) else parts[0], *self.batches())

    def probe(self) -> Tensor:
        """The hidden states of one row."""
        return tree_leaves(self.on_rows(0, 1))[0]


def walk(
    skeleton: Skeleton, rows: Tensor, on_block: Callable[[int, Call], Any], on_head: Callable[[Tensor], None]
) -> None:
    """`on_block` returns the block's output, and `on_head` is given the head's input."""
    model, head = skeleton.model, skeleton.model.get_output_embeddings()
    if getattr(model.config.get_text_config(), "num_kv_shared_layers", 0):
        raise CheckpointError(f"blocks of {type(model).__name__} share keys and values, so only the method rtn applies")

    def intercept(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return on_block(index, Call(forward, args, kwargs, *rows.shape))

    def stop(hidden: Tensor) -> None:
        on_head(hidden)
        raise _ReachedHead

    for index, block in enumerate(skeleton.blocks):
        block.forward = partial(intercept, index, block.forward)
    head.forward = stop
    inner = {head, *(module for block in skeleton.blocks for module in block.modules())}
    with skeleton.filled(model, skip=inner.__contains__), suppress(_ReachedHead):
        model(input_ids=rows.to(skeleton.device), use_cache=False)


@contextmanager
def watching(modules: Mapping[Any, nn.Module], watch: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """Calls `watch(key, first input, output)` after each call of one of the modules."""

    def hook(key: Any, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        watch(key, args[0] if args else None, output)

    with ExitStack() as hooks:
        for key, module in modules.items():
            hooks.callback(module.register_forward_hook(partial(hook, key)).remove)
        yield


def gather_hessians(layers: Layers, call: Call) -> dict[str, Hessian]:
    """Layers that read the same tensor share one. A layer that no token reached has none."""
    hessians: dict[str, Hessian] = {}
    last_input, last_name = None, ""

    def watch(name: str, x: Tensor, output: Tensor) -> None:
        nonlocal last_input, last_name
        if not x.numel():
            return
        if name not in hessians:
            hessians[name] = (
                hessians[last_name] if x is last_input else Hessian(matrix(layers[name]).shape[1], x.device)
            )
        if x is not last_input or hessians[name] is not hessians[last_name]:
            hessians[name].add(x)
        last_input, last_name = x, name

    with watching(layers, watch):
        for _ in call.batches():
            pass
    for name, hessian in hessians.items():
        if not hessian.mean_magnitudes().square().isfinite().all():
            raise CheckpointError(f"the inputs of {name} are not finite on the calibration text")
    return {name: hessian for name, hessian in hessians.items() if hessian.mean_magnitudes().any()}
