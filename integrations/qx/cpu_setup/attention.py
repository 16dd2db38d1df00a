"""One request's attention, whichever way an engine keeps its cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from quant_methods.kernels import reference
from quant_methods.kernels.backends import backend


@dataclass(frozen=True)
class Attention:
    """A layer's settings."""

    scale: float
    causal: bool = True
    window: int = 0  # a query sees the keys that are nearer than this; all of them if it is not positive
    softcap: float = 0
    sinks: Tensor | None = None  # a score for each head, which takes its share of the attention and has no value
    slopes: Tensor | None = None  # ALiBi's, for each head

    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        spans: Sequence[tuple[int, int]] = (),
        tree: Tensor | None = None,
    ) -> Tensor:
        """The queries, [count, heads, width], are those of the last positions of [key heads, length, width].

        Within each of `spans`, a first and a last position, tokens also see those after them, as an image's do.
        `tree` is [count, count], and says which of the last positions each query sees.
        """
        count, length = len(query), keys.shape[1]
        is_plain = not spans and tree is None and not 0 < self.window < length
        is_triangle = is_plain and self.causal and 1 < count == length
        sees_all = is_plain and (count == 1 or not self.causal)
        if self.softcap or self.sinks is not None or self.slopes is not None:
            mask = None if sees_all else self._mask(count, length, spans, tree)
            return self._by_definition(query, keys, values, mask)
        mask = None if sees_all or is_triangle else self._mask(count, length, spans, tree)[None, None]
        operands = query.transpose(0, 1)[None], keys[None], values[None]
        if query.dtype != torch.float32 and backend("cpu") is not reference:
            from quant_methods.kernels.cpu import layers

            if layers.attention_is_faster(count):
                return layers.attention(*operands, mask, is_triangle, self.scale)[0]
        mixed = scaled_dot_product_attention(*operands, mask, is_causal=is_triangle, scale=self.scale, enable_gqa=True)
        return mixed[0].transpose(0, 1)

    def _mask(self, count: int, length: int, spans: Sequence[tuple[int, int]], tree: Tensor | None) -> Tensor:
        first = length - count
        ages = _ages(count, length)
        if tree is not None:  # a node's position is its depth
            depths = tree.sum(1) - 1
            positions = torch.cat([torch.arange(first), first + depths])
            ages = positions[first:, None] - positions
        if not self.causal:
            ages = ages.abs()
        mask = ages >= 0
        for start, last in spans:
            mask[max(start - first, 0) : max(last + 1 - first, 0), start : last + 1] = True
        if tree is not None:
            mask[:, first:] = tree
        return mask & (ages < self.window) if self.window > 0 else mask

    def _by_definition(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        (count, heads, width), (key_heads, length, _) = query.shape, keys.shape
        # The query heads that share a key head become further rows of one product.
        queries = query.transpose(0, 1).reshape(key_heads, -1, width).float()
        scores = (queries @ keys.float().mT * self.scale).view(heads, count, length)
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if self.slopes is not None:
            scores = scores - self.slopes[:, None, None] * _ages(count, length).abs()
        if mask is not None:
            scores = scores.where(mask, -torch.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.float()[:, None, None].expand(-1, count, 1)], -1)
        shares = scores.softmax(-1)[..., :length].reshape(key_heads, -1, length)
        return (shares @ values.float()).view(heads, count, -1).transpose(0, 1).to(query.dtype)


def _ages(count: int, length: int) -> Tensor:
    """How far each key lies behind each query."""
    return torch.arange(length - count, length)[:, None] - torch.arange(length)
