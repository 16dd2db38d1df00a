"""Makes an EXL3, GPTQ or AWQ checkpoint. Each block is calibrated on the outputs of the quantized ones before it."""

from __future__ import annotations

import copy
import logging
import math
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quant_methods.checkpoint.writing.writer import CheckpointWriter
from quant_methods.dense.dequantizing import write_tensors
from quant_methods.families.names import HEAD
from quant_methods.quantize.layer import exl3_config, quantize_layer
from quant_methods.quantize.layouts import dense_layers, publish, quantization_config
from quant_methods.quantize.recipe import LayerReport, Progress, Recipe
from quant_methods.quantize.rtn import require_finite
from qx.exporting import save_side_files
from qx.quantizing.calibration import Call, Walk, gather_hessians, input_hessian
from qx.quantizing.folding import fold_scales
from qx.quantizing.skeleton import Layers, Skeleton, matrix
from qx.quantizing.source import Calibration, Source, save_whole

logger = logging.getLogger(__name__)


@torch.no_grad()
def quantize_folder(
    source: Source,
    out: Path,
    recipe: Recipe,
    calibration: str | Path | Tensor | None,
    force: bool,
    max_shard_size: int,
    progress: Progress,
) -> list[LayerReport]:
    job = _Job(source.skeleton, recipe, progress)
    calibrates = recipe.algorithm != "rtn" and job.skeleton.reads_text
    if recipe.algorithm != "rtn" and not calibrates:
        logger.warning("qx: warning: the model does not read text, so its layers are rounded without calibration")
    widest = max(width for _, width in job.shapes.values())
    text = Calibration(source, recipe, calibration if calibrates else None, widest)
    location, gguf_file, lora = source.location, source.gguf_file, source.lora
    settings = {"command": "quantize", "qx": version("qx-quant"), "file": gguf_file, "text": text.digest}
    with CheckpointWriter(
        out,
        sources=[location.require(gguf_file or "config.json").parent, *([lora.source] if lora else [])],
        job=settings | {"mmproj": source.mmproj_file} | asdict(recipe),
        nbytes=job.estimate_size(),
        force=force,
        max_shard_size=max_shard_size,
    ) as writer:
        if writer.is_finished:  # an earlier run was stopped as it tidied up
            return [LayerReport(*fields) for fields in writer.result]
        save_side_files(writer, source.stored, location, gguf_file, lora)
        source.check_weights()
        job.run(text.rows(writer.work_folder, progress) if calibrates else None, writer)
        job.commit(source.dense.config, writer)
    return job.reports


class _Job:
    def __init__(self, skeleton: Skeleton, recipe: Recipe, progress: Progress) -> None:
        self.skeleton, self.recipe, self.progress = skeleton, recipe, progress
        self.reports: list[LayerReport] = []
        self._keys: list[str] = []  # written so far
        self.stages = self._layers_of_blocks()
        shapes = [{name: _shape(layer) for name, layer in layers.items()} for layers in self.stages.values()]
        self.schemes = recipe.schemes(shapes, _shape(skeleton.head) if skeleton.head else None, skeleton.is_tied)
        replaced = {f"{name}.weight" for name in self.schemes}
        if skeleton.head and HEAD in self.schemes:
            self.stages[skeleton.head] = {HEAD: skeleton.head}
            replaced |= set() if skeleton.is_tied else {skeleton.key(skeleton.head)}
        self.shapes = {name: _shape(layer) for layers in self.stages.values() for name, layer in layers.items()}
        self.sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        self.kept = {key: tensor for key, tensor in skeleton.tensors.items() if key not in replaced}

    def _layers_of_blocks(self) -> dict[nn.Module, Layers]:
        found = {block: self.skeleton.layers(block) for block in self.skeleton.blocks}
        shapes = {name: _shape(layer) for layers in found.values() for name, layer in layers.items()}
        if not shapes:
            raise ValueError(f"{type(self.skeleton.model).__name__} has no linear layer that qx can quantize")
        odd = {name for name, shape in shapes.items() if not self.recipe.holds(shape)}
        if not odd or len(odd) == len(shapes):  # `schemes` then says why none fits
            return found
        message = "qx: warning: %d layers stay dense, as %s has no room for their shapes, such as %s %s"
        logger.warning(message, len(odd), self.recipe.format, min(odd), list(shapes[min(odd)]))
        return {block: {n: layer for n, layer in layers.items() if n not in odd} for block, layers in found.items()}

    def estimate_size(self) -> int:
        packed = sum(size * (2 * self.schemes[name].bits + 1) // 16 for name, size in self.sizes.items())
        return packed + sum(tensor.nbytes for tensor in self.kept.values())

    def run(self, rows: Tensor | None, writer: CheckpointWriter) -> None:
        if rows is None:
            self._run_stages(None, writer)
            return
        walk = Walk(self.skeleton, rows)
        with walk.started():
            self._run_stages(walk, writer)

    def _run_stages(self, walk: Walk | None, writer: CheckpointWriter) -> None:
        visits = [root for root in walk.visits if root in self.stages] if walk else []
        roots = [*visits, *(root for root in self.stages if root not in visits)]  # text never reaches the others
        saved, finished, results = writer.work_folder / "state.pt", 0, walk.results if walk else []
        if saved.exists():
            state = torch.load(saved, map_location=self.skeleton.device)
            if all(key in writer for key in state["keys"]):
                finished, results[:], self._keys = state["finished"], state["results"], state["keys"]
                self.reports = [LayerReport(*fields) for fields in state["reports"]]
        self._report(None)

        for position, root in list(enumerate(roots))[finished:]:
            call = walk.call(position) if walk and position < len(visits) else None
            with self.skeleton.filled(root):
                is_first_visit = root not in roots[:position]
                tensors = self._quantize(root, self.stages[root], call) if is_first_visit else {}
                if call and position + 1 < len(visits):
                    results.append(list(call.results()))
            del call
            writer.add({key: tensor for key, tensor in tensors.items() if key not in writer})
            self._keys = [*self._keys, *tensors]
            reports = [tuple(report) for report in self.reports]
            save_whole({"finished": position + 1, "results": results, "keys": self._keys, "reports": reports}, saved)

    def _quantize(self, root: nn.Module, layers: Layers, call: Call | None) -> dict[str, Tensor]:
        """Leaves the layers holding their quantized weights, and returns the tensors to write."""
        hessians = {}
        if call:
            hessians = {HEAD: input_hessian(call)} if root is self.skeleton.head else gather_hessians(layers, call)
        tensors = {}
        if call and layers and self.recipe.algorithm == "awq":
            tensors = fold_scales(self.skeleton, root, call, layers, hessians, self.schemes[next(iter(layers))])
        for key, tensor in tensors.items():
            require_finite(tensor, f"{key}, with AWQ's scales folded in,")
        for name, layer in layers.items():
            result = quantize_layer(name, matrix(layer), hessians.pop(name, None), self.schemes[name], self.recipe)
            matrix(layer).copy_(result.weight)
            tensors |= result.tensors
            bias = self.kept.get(f"{name}.bias")
            if self.recipe.format == "exl3" and bias:  # added before cropping
                tensors[f"{name}.bias"] = nn.functional.pad(bias.read(), (0, -bias.shape[0] % 128))
            self.reports.append(result.report)
            self._report(result.report)
        return tensors

    def _report(self, layer: LayerReport | None) -> None:
        self.progress("quantizing", sum(self.sizes[r.name] for r in self.reports), sum(self.sizes.values()), layer)

    def commit(self, dense_config: dict[str, Any], writer: CheckpointWriter) -> None:
        write_tensors(self.kept, writer, lambda done, total: None)
        config = copy.deepcopy(dense_config)
        if HEAD in self.schemes:
            config["tie_word_embeddings"] = (config.get("text_config") or config)["tie_word_embeddings"] = False
        if self.recipe.format == "exl3":
            settings = exl3_config(self.recipe, self.schemes, self.shapes)
        else:
            settings = quantization_config(self.recipe.format, self.schemes, dense_layers(self.kept))
        writer.result = [list(report) for report in self.reports]
        publish(writer, config, settings)


def _shape(layer: nn.Module) -> tuple[int, int]:
    rows, columns = matrix(layer).shape
    return rows, columns
