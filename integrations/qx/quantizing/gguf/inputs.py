"""What each layer of the dense model sees on the calibration text, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from quant_methods.quantize.hessian import Hessian
from qx.quantizing.calibration import Call, Result, Walk, gather_hessians, input_hessian
from qx.quantizing.gguf.layout import Layout

LOUDEST_TOKEN = 5.0  # times the median

Hessians = dict[nn.Module | None, Hessian]


class _CappedHessian(Hessian):
    """An attention sink can be a thousand times as loud as other tokens, and matters nothing like that much more."""

    def add(self, inputs: Tensor) -> None:
        norms = inputs.norm(dim=-1, keepdim=True)
        limit = LOUDEST_TOKEN * norms.median()
        super().add(inputs * (limit / norms).clamp(max=1) if 0 < limit < norms.max() else inputs)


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
    walk: Walk, position: int, layers: dict[str, nn.Module], head: nn.Module | None
) -> tuple[Call, Hessians]:
    root, call = walk.visits[position], walk.call(position)
    if root is head:
        return call, {root: input_hessian(call)}
    recording = _RecordedCall(call.forward, call.batches)
    hessians = gather_hessians(layers, recording, _CappedHessian)
    walk.results.append(recording.recorded)
    return call, {layers[name]: hessian for name, hessian in hessians.items()}
