"""From any checkpoint to a GGUF file, block by block, each calibrated on the inputs that it has in the dense model."""

from __future__ import annotations

import math
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quant_methods.checkpoint.gguf import Header, open_header
from quant_methods.checkpoint.gguf.metadata import StringArray
from quant_methods.checkpoint.gguf.writing.container import Outgoing
from quant_methods.checkpoint.gguf.writing.files import gguf_paths
from quant_methods.checkpoint.gguf.writing.model import Plan, write_plan
from quant_methods.checkpoint.gguf.writing.planned import Planned
from quant_methods.quantize.ggml.blocks import FORMATS
from quant_methods.quantize.ggml.imatrix import read_imatrix
from quant_methods.quantize.ggml.mixes import MIXES, tensor_types
from quant_methods.quantize.recipe import LayerReport, Progress, Recipe
from qx.quantizing.calibration import Walk
from qx.quantizing.gguf.folding import fold_scales
from qx.quantizing.gguf.inputs import Hessians, observe
from qx.quantizing.gguf.layout import Layout
from qx.quantizing.gguf.sizing import Sizer, file_size
from qx.quantizing.gguf.staging import Staging, check_output
from qx.quantizing.gguf.tensors import Encoder, float_chunks
from qx.quantizing.gguf_source import plan_mmproj
from qx.quantizing.source import Calibration, Source, save_whole


@torch.no_grad()
def quantize_gguf(
    source: Source,
    out: Path,
    recipe: Recipe,
    text: str | Path | Tensor | None,
    imatrix: Path | None,
    force: bool,
    progress: Progress,
) -> list[LayerReport]:
    header = open_header(source.location, source.gguf_file) if source.gguf_file else None
    like = header.tensors if header else None
    layout = Layout(source.skeleton, source.tokenizer, source.stored.generation_config, like)
    if header:
        layout.plan.metadata |= _credits(header, layout.plan)
    projector = plan_mmproj(source.skeleton, layout.plan, source.location)
    paths = gguf_paths(source.stored.config, out)
    for path in paths:
        check_output(path, force)
    entries = read_imatrix(imatrix, layout.shapes) if imatrix else {}
    importance = {name: torch.tensor(values) for name, values in entries.items()}
    calibrates = recipe.is_packed and imatrix is None and recipe.method != "rtn"
    layout.plan.metadata["general.file_type"] = MIXES[recipe.type or "Q8_0"].number
    types = _named_types(source, layout, recipe.type or "Q8_0", calibrates or bool(importance))
    sizer = Sizer(layout, types, recipe.size) if recipe.size else None
    widest = max((layout.shapes[name][-1] for name in types if types[name] in FORMATS), default=1)
    calibration = Calibration(source, recipe, text, widest) if calibrates else None

    job = {"qx": version("qx-quant"), "text": calibration and calibration.digest, "imatrix": str(imatrix)}
    job |= {"file": source.gguf_file, **asdict(recipe)}
    staging = Staging(out, [*source.files(), *filter(None, [imatrix])], job)
    with staging.claimed():
        staging.check_space(min(file_size(layout.plan, types), recipe.size or 2**63))
        rows = None
        if calibration:
            source.check_weights()
            rows = calibration.rows(staging.folder, progress)
        if sizer and rows is not None:
            chosen = staging.folder / "types.pt"
            if not chosen.exists():
                save_whole(sizer.choose(source.skeleton, rows, recipe.seed, progress), chosen)
            types = torch.load(chosen)
            layout.plan.metadata["general.file_type"] = _nearest_mix(source, layout, types)
        run = _Run(source, layout, types, importance, staging, progress)
        if rows is not None:
            run.calibrated(rows, folds=recipe.method is None)
        run.remaining(calibrates)
        staging.assemble(layout.plan, types, out)
        if projector:
            _assemble_projector(projector, "F32" if recipe.type == "F32" else "F16", staging, paths[1])
        staging.move_into_place(paths)
    return run.reports


def _credits(source: Header, plan: Plan) -> dict[str, Any]:
    """The name, author, licence and the like of a GGUF source."""
    credits: dict[str, Any] = {}
    for key, value in source.metadata.items():
        if not key.startswith("general.") or key in plan.metadata or key == "general.quantized_by":
            continue
        if isinstance(value, StringArray):
            credits[key] = list(value)
        elif isinstance(value, str) or key.endswith(".count"):
            credits[key] = value
    return credits


def _named_types(source: Source, layout: Layout, mix: str, has_importance: bool) -> dict[str, str]:
    config = source.stored.config
    dense_type = "float16" if config.get("dtype", config.get("torch_dtype")) == "float16" else "bfloat16"
    return tensor_types(mix, layout.shapes, layout.plan.metadata, has_importance=has_importance, dense_type=dense_type)


def _nearest_mix(source: Source, layout: Layout, types: dict[str, str]) -> int:
    """Programs show the file's type, and have no name for a mix of its own."""

    def nbytes(mixed: dict[str, str]) -> int:
        return sum(tensor.encoded(mixed[tensor.name], ()).info.nbytes for tensor in layout.plan.tensors)

    named = (name for name in MIXES if "_K" in name or name == "Q8_0")
    gaps = {name: abs(nbytes(_named_types(source, layout, name, True)) - nbytes(types)) for name in named}
    return MIXES[min(gaps, key=gaps.__getitem__)].number


def _assemble_projector(plan: Plan, mix: str, staging: Staging, out: Path) -> None:
    """Text says nothing about a tower's inputs, so it is not quantized. Its convolutions stay in float32."""
    plan.metadata["general.file_type"] = MIXES[mix].number
    matrices = {tensor.name: tensor.shape for tensor in plan.tensors if len(tensor.shape) == 2}
    types = tensor_types(mix, matrices, plan.metadata, has_importance=False, dense_type="float32")

    def as_floats(tensor: Planned) -> Outgoing:
        dtype = types.get(tensor.name, "float32")
        return tensor.encoded(dtype, float_chunks(tensor, dtype))

    write_plan(plan, staging.folder / out.name, as_floats)


class _Run:
    def __init__(
        self,
        source: Source,
        layout: Layout,
        types: dict[str, str],
        importance: dict[str, Tensor],
        staging: Staging,
        progress: Progress,
    ) -> None:
        self._skeleton, self._layout, self._types, self._importance = source.skeleton, layout, types, importance
        self._staging, self._progress = staging, progress
        self._sizes = {name: math.prod(shape) for name, shape in layout.shapes.items() if types[name] in FORMATS}
        self._saved = staging.folder / "state.pt"
        state = torch.load(self._saved, map_location=self._skeleton.device) if self._saved.exists() else {}
        self._written: set[str] = set(state.get("written", []))
        self._results = state.get("results", [])  # of the blocks that text has been through
        self.reports = [LayerReport(*fields) for fields in state.get("reports", [])]
        self._report(None)

    def calibrated(self, rows: Tensor, folds: bool) -> None:
        walk = Walk(self._skeleton, rows)
        walk.results = self._results
        with walk.started():
            for position in range(len(walk.results), len(walk.visits)):
                root = walk.visits[position]
                if root is self._layout.head and self._is_written(root):
                    break
                with self._skeleton.filled(root):
                    call, hessians = observe(walk, position, self._layout)
                    if folds and root is not self._layout.head:
                        fold_scales(self._skeleton, root, call, hessians, self._layer_types(root))
                    del call
                    self._write(root, hessians)

    def remaining(self, calibrates: bool) -> None:
        for root in self._layout.stages:
            if not self._is_written(root):
                self._write(root, {} if calibrates else None)

    def _is_written(self, root: nn.Module | None) -> bool:
        return all(tensor.name in self._written for tensor in self._layout.stages.get(root, []))

    def _layer_types(self, block: nn.Module) -> dict[nn.Module | None, str]:
        tensors = self._layout.stages.get(block, [])
        return {layer: self._types[tensor.name] for tensor in tensors for layer in self._layout.readers(tensor)}

    def _write(self, root: nn.Module | None, hessians: Hessians | None) -> None:
        encoder = Encoder(self._layout, hessians, self._importance)
        for tensor in self._layout.stages.get(root, []):
            with self._staging.open(tensor.name) as file:
                report = encoder.write(tensor, self._types[tensor.name], file)
            self._written.add(tensor.name)
            if report:
                self.reports.append(report)
                self._report(report)
        reports = [tuple(report) for report in self.reports]
        save_whole({"written": sorted(self._written), "results": self._results, "reports": reports}, self._saved)

    def _report(self, layer: LayerReport | None) -> None:
        done = sum(self._sizes[report.name] for report in self.reports)
        self._progress("quantizing", done, sum(self._sizes.values()) or 1, layer)
