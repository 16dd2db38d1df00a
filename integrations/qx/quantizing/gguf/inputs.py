"""What each layer of the dense model sees on the calibration text, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from quant_methods.quantize.hessian import Hessian
from qx.quantizing.calibration import Call, Result, Walk, gather_hessians, input_hessian
from qx.quantizing.gguf.layout import Layout

LOUDEST_TOKEN = 5.0  # times the median
SINK_SHARE = 0.1  # the first token counts as much as this share of all tokens

Hessians = dict[nn.Module | None, Hessian]


class SinkHessian(Hessian):
    """Gives attention sinks their due.

    A sink can be a thousand times as loud as other tokens, and matters nothing like that much more. But all tokens read
    its value, so it matters far more than any one of them. It is the first token, and much the same in every row.
    """

    def add(self, inputs: Tensor) -> None:
        norms = inputs.norm(dim=-1, keepdim=True)
        usual = norms.median()
        if 0 < LOUDEST_TOKEN * usual < norms.max():
            inputs = inputs * (LOUDEST_TOKEN * usual / norms).clamp(max=1)
        if inputs.dim() != 3:  # the tokens of an expert
            return super().add(inputs)
        sink = inputs[:, 0].mean(0, keepdim=True)
        sink *= (usual / sink.norm()).nan_to_num(1, 1).clamp(min=1) * (SINK_SHARE * norms.numel()) ** 0.5
        super().add(torch.cat([inputs.flatten(0, 1), sink]))
        self.tokens -= 1


@dataclass
class _RecordedCall(Call):
    recorded: list[Result] = field(default_factory=list)

    def results(self) -> Iterator[Result]:
        for result in super().results():
            self.recorded.append(result)
            yield result


def observe(walk: Walk, position: int, layout: Layout) -> tuple[Call, Hessians]:
    """Runs a filled block once, and leaves its results for the next."""
    tensors = layout.stages.get(walk.visits[position], [])
    readers = (layer for tensor in tensors for layer in layout.readers(tensor) if layer)
    return observe_layers(walk, position, {layout.names[layer]: layer for layer in readers}, layout.head)


def observe_layers(
    walk: Walk, position: int, layers: dict[str, nn.Module], head: nn.Module | None, kind: type[Hessian] = SinkHessian
) -> tuple[Call, Hessians]:
    root, call = walk.visits[position], walk.call(position)
    if root is head:
        return call, {root: input_hessian(call)}
    recording = _RecordedCall(call.forward, call.batches)
    hessians = gather_hessians(layers, recording, kind)
    walk.results.append(recording.recorded)
    return call, {layers[name]: hessian for name, hessian in hessians.items()}
