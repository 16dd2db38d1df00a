"""Chooses each tensor's type for a file of a given size, by what a trial in each type does to the model's output."""

from __future__ import annotations

import io
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from quant_methods.checkpoint.gguf.header import DEFAULT_ALIGNMENT
from quant_methods.checkpoint.gguf.writing.container import write_container
from quant_methods.checkpoint.gguf.writing.model import Plan
from quant_methods.checkpoint.gguf.writing.planned import Planned
from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.dense.views import row_runs
from quant_methods.errors import CheckpointError
from quant_methods.quantize.ggml.blocks import FORMATS
from quant_methods.quantize.ggml.budget import Option, choices, spend
from quant_methods.quantize.ggml.encoding import decode, encode
from quant_methods.quantize.ggml.mixes import EMBEDDING
from quant_methods.quantize.recipe import Progress
from quant_methods.weights.matrices import round_up
from qx.quantizing.calibration import Walk
from qx.quantizing.gguf.inputs import observe
from qx.quantizing.gguf.layout import LINEAR, Layout
from qx.quantizing.gguf.sensitivity import row_sensitivities
from qx.quantizing.gguf.tensors import Encoder, squared_outputs
from qx.quantizing.skeleton import Skeleton

TRIED_ROWS = 64  # of a tensor, and at least 8 of each expert


def file_size(plan: Plan, types: Mapping[str, str]) -> int:
    header = io.BytesIO()
    write_container(header, plan.metadata, plan.outgoing(lambda tensor: tensor.encoded(types[tensor.name], ())))
    return header.tell() + sum(_nbytes(tensor, types[tensor.name]) for tensor in plan.tensors)


def _nbytes(tensor: Planned, type_name: str) -> int:
    return round_up(tensor.encoded(type_name, ()).info.nbytes, DEFAULT_ALIGNMENT)


class Sizer:
    """`widest` has the types of a Q8_0 file. A matrix whose effect cannot be measured keeps that type."""

    def __init__(self, layout: Layout, widest: dict[str, str], size: int) -> None:
        self._layout, self._widest = layout, widest
        self._free = {
            tensor.name: tensor
            for root, tensors in layout.stages.items()
            for tensor in tensors
            if widest[tensor.name] in FORMATS
            and layout.is_observable(tensor)
            and (root or tensor.name.endswith(EMBEDDING))
        }
        narrowest = {name: choices(tensor.shape[-1])[0] for name, tensor in self._free.items()}
        smallest = file_size(layout.plan, widest | narrowest)
        if size < smallest:
            raise ValueError(
                f"the smallest GGUF file of this model has {smallest:,} bytes, which is more than {size:,}"
            )
        self._budget = size - smallest + sum(_nbytes(self._free[name], it) for name, it in narrowest.items())

    def choose(self, skeleton: Skeleton, rows: Tensor, seed: int, progress: Progress) -> dict[str, str]:
        layout, walk = self._layout, Walk(skeleton, rows)
        options: dict[str, dict[str, Option]] = {}
        layers = {it for block in skeleton.blocks for it in block.modules() if isinstance(it, LINEAR)}
        tensors = (it for it in layout.plan.tensors if it.name.endswith(EMBEDDING))  # gradients flow back to these
        modules = layers | {layout.head, *(table for tensor in tensors for table in layout.tables(tensor))}
        with walk.started():
            progress("measuring", 0, len(walk.visits), None)
            sensitivities = row_sensitivities(skeleton, walk, rows, filter(None, modules), seed)
            for position, root in enumerate(walk.visits):
                with skeleton.filled(root):
                    encoder = Encoder(layout, observe(walk, position, layout)[1], {})
                    options |= self._try_stage(root, encoder, sensitivities)
                progress("measuring", position + 1, len(walk.visits), None)
        options |= self._try_stage(None, Encoder(layout, {}, {}), sensitivities)
        unmeasured = [tensor for name, tensor in self._free.items() if name not in options]  # text never reached them
        options |= {it.name: {t: Option(_nbytes(it, t), 0) for t in choices(it.shape[-1])[:1]} for it in unmeasured}
        return self._widest | spend(options, self._budget)

    def _try_stage(
        self, root: nn.Module | None, encoder: Encoder, sensitivities: dict[nn.Module, Tensor]
    ) -> dict[str, dict[str, Option]]:
        options = {}
        for tensor in self._layout.stages.get(root, []):
            if tensor.name in self._free:
                losses = sum(self._losses(tensor, index, encoder, sensitivities) for index in range(len(tensor.values)))
                if not torch.as_tensor(losses).isfinite().all():
                    raise CheckpointError(f"the gradients of {tensor.name} are not finite: name a type, not a size")
                tried = zip(choices(tensor.shape[-1]), torch.as_tensor(losses).tolist(), strict=True)
                options[tensor.name] = {name: Option(_nbytes(tensor, name), loss) for name, loss in tried}
        return options

    def _losses(self, tensor: Planned, index: int, encoder: Encoder, sensitivities: dict[nn.Module, Tensor]) -> Tensor:
        """The KL divergence that one matrix would cause in each of its choices."""
        layout, stored = self._layout, tensor.values[index].tensor
        reader, tables, types = layout.readers(tensor)[index], layout.tables(tensor), choices(tensor.shape[-1])
        uses = []  # each row's sensitivity, and whether it multiplies inputs or is looked up
        if tables:
            uses.append((torch.stack([sensitivities[table] for table in tables]).sum(0), False))
        if reader and reader is layout.head:
            uses.append((sensitivities[reader], True))
        elif reader:
            with layout.showing(sensitivities):
                uses.append((torch.cat([stored.read(rows)[:, 0] for rows in row_runs(stored)]), True))
        losses = torch.zeros(len(types), dtype=torch.float64)
        for by_row, multiplies in uses:
            weight = _drawn_rows(stored, by_row.cpu(), max(8, TRIED_ROWS // len(tensor.values)))
            for position, type_name in enumerate(types):
                inputs = encoder.inputs(tensor, index, type_name)
                blocks = encode(
                    weight, type_name, importance=inputs.importance, hessian=inputs.feedback, name=tensor.name
                )
                errors = squared_outputs(decode(blocks, type_name) - weight, inputs.hessian if multiplies else None)
                losses[position] += by_row.sum().item() * errors.mean() / 2
        return losses


def _drawn_rows(stored: StoredTensor, chances: Tensor, count: int) -> Tensor:
    totals = chances.double().cumsum(0)
    drawn = torch.searchsorted(totals, (torch.arange(count) + 0.5) / count * totals[-1]).clamp(max=len(totals) - 1)
    runs = ((rows, drawn[(rows.start <= drawn) & (drawn < rows.stop)]) for rows in row_runs(stored))
    return torch.cat([stored.read(rows)[inside - rows.start] for rows, inside in runs if len(inside)]).float()
