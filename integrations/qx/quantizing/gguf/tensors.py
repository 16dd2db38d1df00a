"""One tensor of the file, as bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from quant_methods.checkpoint.gguf.writing.planned import Planned
from quant_methods.dense.views import row_runs
from quant_methods.errors import CheckpointError
from quant_methods.quantize.ggml.blocks import FORMATS
from quant_methods.quantize.ggml.encoding import decode, encode
from quant_methods.quantize.ggml.feedback import Feedback, plan_feedback
from quant_methods.quantize.hessian import Hessian
from quant_methods.quantize.recipe import LayerReport
from qx.quantizing.gguf.inputs import Hessians
from qx.quantizing.gguf.layout import Layout

MEASURED_ROWS = 32  # of each run of rows, to report the error
LOOKUP_SHARE = 0.3  # a tied embedding's plain error counts this much beside the head's, by its median input


class Inputs(NamedTuple):
    """What is known of a matrix's inputs, in the file's order of columns."""

    hessian: Tensor | None = None
    feedback: Feedback | None = None
    importance: Tensor | None = None


class Encoder:
    """For the tensors of one stage. `importance` has a row for each matrix of a tensor."""

    def __init__(self, layout: Layout, hessians: Hessians | None, importance: dict[str, Tensor]) -> None:
        self._layout, self._hessians, self._importance = layout, hessians, importance
        self._last: tuple[object, Inputs] = None, Inputs()  # neighbours often share theirs

    def write(self, tensor: Planned, type_name: str, file: BinaryIO) -> LayerReport | None:
        if type_name not in FORMATS:
            file.writelines(float_chunks(tensor, type_name))
            return None
        sums = torch.zeros(2, dtype=torch.float64)
        for index, value in enumerate(tensor.values):
            inputs = self.inputs(tensor, index, type_name)
            for rows in row_runs(value.tensor):
                weight = value.tensor.read(rows).flatten(0, -2)
                blocks = encode(
                    weight, type_name, importance=inputs.importance, hessian=inputs.feedback, name=tensor.name
                )
                file.write(blocks.numpy().data)
                sample = slice(None, None, -(-len(weight) // MEASURED_ROWS))
                exact = weight[sample].float()
                parts = torch.stack([decode(blocks[sample], type_name) - exact, exact])
                sums += squared_outputs(parts, inputs.hessian).sum(1)
        error = (sums[0] / sums[1]).sqrt().item() if sums[1] else 0.0
        return LayerReport(tensor.name, FORMATS[type_name].bits, error, self._note(tensor))

    def inputs(self, tensor: Planned, index: int, type_name: str) -> Inputs:
        seen = self._seen(tensor)[index]
        if seen is None:
            known = self._importance.get(tensor.name)
            if known is not None:  # the heads of one matrix, which llama.cpp counts as experts, share their mean
                return Inputs(importance=known[index] if tensor.is_stack else known.mean(0))
            return Inputs(importance=None if self._hessians is None else torch.ones(tensor.shape[-1]))
        key = seen, tensor.columns, FORMATS[type_name].group, FORMATS[type_name].block
        if self._last[0] != key:
            hessian = self._layout.in_file_order(tensor, seen.mean())
            wanted = hessian
            if self._layout.tables(tensor):
                wanted = hessian + torch.eye(len(hessian)).to(hessian) * LOOKUP_SHARE * hessian.diagonal().median()
            self._last = key, Inputs(hessian.cpu(), plan_feedback(wanted, type_name))
        return self._last[1]

    def _seen(self, tensor: Planned) -> list[Hessian | None]:
        return [(self._hessians or {}).get(layer) for layer in self._layout.readers(tensor)]

    def _note(self, tensor: Planned) -> str:
        if self._hessians is None or not any(self._layout.readers(tensor)):
            return ""
        tokens, columns = [hessian.tokens if hessian else 0 for hessian in self._seen(tensor)], tensor.shape[-1]
        if tensor.is_stack and min(tokens) < columns:
            few = sum(count < columns for count in tokens)
            return f"has {few} experts that saw fewer tokens than they have inputs, and {tokens.count(0)} that saw none"
        if not tokens[0]:
            return "saw no tokens, so it was rounded without calibration"
        return f"saw only {tokens[0]} tokens for {columns} inputs" if tokens[0] < columns else ""


def squared_outputs(rows: Tensor, hessian: Tensor | None) -> Tensor:
    """The mean square of each row's output; without a Hessian, on inputs of independent unit normals."""
    return ((rows if hessian is None else rows @ hessian) * rows).sum(-1).abs()


def float_chunks(tensor: Planned, dtype: str) -> Iterator[bytes]:
    for exact in (value.tensor.read(rows) for value in tensor.values for rows in row_runs(value.tensor)):
        values = exact.to(getattr(torch, dtype))
        if values.numel() > 1 and not values.isfinite().all():  # a scalar may be an open bound
            problem = f"too large for {dtype}" if exact.isfinite().all() else "not finite"
            raise CheckpointError(f"{tensor.name} is {problem}")
        yield values.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
