"""AWQ's channel scales: multiply them into the layers that read a signal, and divide them out of what makes it.

No architecture is described here. Candidates come from watching a block run, and each must prove, with random scales,
that it leaves the block's results as they were.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quant_methods.quantize.awq import search_scales
from quant_methods.quantize.hessian import Hessian
from quant_methods.quantize.schemes import Scheme
from qx.quantizing.calibration import Call, watching
from qx.quantizing.skeleton import Layers, Skeleton, matrix
from qx.transformers.experts import SplitExperts

TOLERANCE = 1e-4  # trial scales are powers of two, so a true fold changes next to nothing


@dataclass
class Fold:
    """Input k of each reader is channel `sources[k]` of the maker's last outputs, times what no scale affects."""

    maker: Any
    readers: list[nn.Module]
    sources: Tensor
    offset: float = 0.0  # some norms multiply by weight + 1

    def apply(self, scales: Tensor) -> None:
        channels = matrix(self.maker)[-len(scales) :]
        channels.copy_((channels + self.offset) / scales.view(-1, *[1] * (channels.dim() - 1)) - self.offset)
        if getattr(self.maker, "bias", None) is not None:
            self.maker.bias[-len(scales) :] /= scales
        for reader in self.readers:
            matrix(reader).mul_(scales[self.sources])


def fold_scales(
    skeleton: Skeleton, block: nn.Module, call: Call, layers: Layers, hessians: dict[str, Hessian], scheme: Scheme
) -> dict[str, Tensor]:
    """Rescale the block and its Hessians in place. Returns the tensors that changed and are to stay dense."""
    names = {layer: name for name, layer in layers.items()}
    changed = {}
    for fold in list(find_folds(block, call)):
        if not all(map(skeleton.may_change, (fold.maker, *fold.readers))):
            continue
        seen = [(matrix(reader), hessians[names[reader]]) for reader in fold.readers if names.get(reader) in hessians]
        if not seen:
            continue
        scales = search_scales(seen, fold.sources, scheme.bits, scheme.group_size, scheme.sym)
        if fold.maker.weight.dim() == 1:  # take the nearby scales that the norm's stored type can undo exactly
            stored = _as_stored(
                skeleton, fold.maker, "weight", (fold.maker.weight + fold.offset) / scales - fold.offset
            )
            exact = (fold.maker.weight + fold.offset) / (stored.float() + fold.offset)
            scales = torch.where(exact.isfinite() & (exact > 0), exact, 1)
        fold.apply(scales)
        for hessian in {hessian for _, hessian in seen}:
            hessian.divide_inputs(scales[fold.sources])
        slots = [(fold.maker, "weight"), (fold.maker, "bias"), *((reader, "weight") for reader in fold.readers)]
        for module, name in slots:
            values = getattr(module, name, None)
            if values is not None and (module not in names or name == "bias"):
                changed[skeleton.key(module, name)] = stored = _as_stored(skeleton, module, name, values)
                values.copy_(stored)
    return changed


def _as_stored(skeleton: Skeleton, module: nn.Module, name: str, values: Tensor) -> Tensor:
    return values.to(getattr(torch, skeleton.tensors[skeleton.key(module, name)].dtype), copy=True)


def find_folds(block: nn.Module, call: Call) -> Iterator[Fold]:
    mixtures = [module for module in block.modules() if isinstance(module, SplitExperts)]
    routed = {layer for mixture in mixtures for layer in mixture.modules()}
    weighted = [m for m in block.modules() if m not in routed and isinstance(getattr(m, "weight", None), nn.Parameter)]
    calls: dict[Any, tuple[Any, Any]] = {}  # in the order of running
    with watching({m: m for m in weighted + mixtures}, lambda module, x, y: calls.update({module: (x, y)})):
        before = call.probe()

    linear = [module for module in calls if module in weighted and module.weight.dim() == 2]
    device = before[0].device

    def holds(fold: Fold) -> bool:
        generator = torch.Generator().manual_seed(0)
        scales = 2.0 ** torch.randint(-2, 3, (int(fold.sources.max()) + 1,), generator=generator).to(device)
        kept, latest = fold.maker.weight.clone(), {}
        fold.apply(scales)
        # A layer that only ranks tokens can change and leave this row's results as they were.
        with watching({m: m for m in linear if m is not fold.maker}, lambda m, x, y: latest.update({m: y})):
            pairs = list(zip(before, call.probe(), strict=True))
        fold.apply(1 / scales)
        fold.maker.weight.copy_(kept)
        pairs += [(tree_leaves(calls[module][1])[0], tree_leaves(y)[0]) for module, y in latest.items()]
        return all(_is_close(new, old) for old, new in pairs)

    unfed = set(linear)
    for norm in (module for module in calls if module in weighted and module.weight.dim() == 1):
        fed = [module for module, (x, _) in calls.items() if _is_view(x, calls[norm][1])]
        readers = [module for module in fed if module in linear]
        unfed -= {*readers}
        readers += [
            layer for module in fed if module in mixtures for layers in _experts(module) for layer in layers[:-1]
        ]
        if readers and all(matrix(reader).shape[1] == len(norm.weight) for reader in readers):
            channels = torch.arange(len(norm.weight), device=device)
            yield from _first(filter(holds, (Fold(norm, readers, channels, offset) for offset in (0, 1))))

    for position, reader in enumerate(linear):
        if reader in unfed:
            options = (
                Fold(maker, [reader], sources.to(device))
                for maker in linear[max(0, position - 2) : position][::-1]
                for sources in _source_maps(matrix(reader).shape[1], _head_shapes(block))
                if sources.max() < len(matrix(maker))
            )
            yield from _first(filter(holds, options))

    # A trial would prove nothing about an expert that its row does not reach, so only the usual gate is folded.
    for *_, up, down in (layers for mixture in mixtures if mixture.activation for layers in _experts(mixture)):
        yield Fold(up, [down], torch.arange(down.in_features, device=device))


def _first(folds: Iterator[Fold]) -> list[Fold]:
    return list(islice(folds, 1))


def _experts(mixture: SplitExperts) -> list[list[Any]]:
    return [list(mixture.get_submodule(str(index)).children()) for index in range(mixture.count)]


def _is_view(x: Any, of: Any) -> bool:
    return torch.is_tensor(x) and torch.is_tensor(of) and x.data_ptr() == of.data_ptr()


def _is_close(new: Tensor, old: Tensor) -> bool:
    if new.shape != old.shape or not old.is_floating_point():
        return torch.equal(new, old)
    new, old = (tensor.masked_fill(old.isinf() & (new == old), 0) for tensor in (new, old))  # a mask
    return bool(((new - old).norm(dim=-1) <= TOLERANCE * old.norm(dim=-1)).all())


def _head_shapes(block: nn.Module) -> set[tuple[int, int]]:
    """The size of a value head, and the query heads that share it. Blocks of one model may differ in both."""
    shapes = set()
    for module in block.modules():
        size = getattr(module, "v_head_dim", None) or getattr(module, "head_dim", None)
        sharers = getattr(module, "num_key_value_groups", None)
        if type(size) is type(sharers) is int and sharers > 1:
            shapes.add((size, sharers))
    return shapes


def _source_maps(width: int, head_shapes: set[tuple[int, int]]) -> Iterator[Tensor]:
    """Each input from a channel of its own, or from the value head that its group of query heads shares."""
    yield torch.arange(width)
    for size, sharers in sorted(head_shapes):
        if width % (size * sharers) == 0:
            yield torch.arange(width // sharers).view(-1, 1, size).expand(-1, sharers, -1).flatten()
