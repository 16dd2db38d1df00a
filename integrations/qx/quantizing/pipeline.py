"""From any checkpoint to a quantized one, block by block, each calibrated on the outputs of the quantized ones."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.export.dense import dense_checkpoint, read_adapter, write_tensors
from quant_methods.export.views import row_runs
from quant_methods.export.writer import MAX_SHARD_SIZE, CheckpointWriter
from quant_methods.quantize.hessian import Hessian
from quant_methods.quantize.layer import LayerReport, exl3_config, quantize_layer
from quant_methods.quantize.layouts import HEAD, dense_layers, publish, quantization_config
from quant_methods.quantize.recipe import Recipe
from quant_methods.quantize.rtn import require_finite
from quant_methods.quantize.trellis import load_kernel
from qx.quantizing.calibration import Call, gather_hessians, walk
from qx.quantizing.evaluation import load_model
from qx.quantizing.folding import fold_scales
from qx.quantizing.skeleton import Layers, Skeleton, matrix
from qx.quantizing.text import rows_from_file, sample_rows
from qx.side_files import save_side_files
from qx.transformers.tokenizer import load_tokenizer

LARGEST_IN_FLOAT32 = 2**30  # parameters of a model that writes its text so, as many CPUs are slow at 16 bits

Progress = Callable[[str, int, int, LayerReport | None], None]


@torch.no_grad()
def quantize(
    model: str | Path,
    out: str | Path,
    recipe: Recipe,
    *,
    calibration: str | Path | Tensor | None = None,
    adapter: str | Path | None = None,
    device: str = "cpu",
    gguf_file: str | None = None,
    revision: str | None = None,
    force: bool = False,
    max_shard_size: int = MAX_SHARD_SIZE,
    progress: Progress = lambda stage, done, total, layer: None,
) -> list[LayerReport]:
    """Write `model`, which may be quantized already, to the folder `out`. After a kill, the same call resumes.

    `calibration` is a text file or token ids [rows, length]; by default the model writes its own text. `adapter` is
    merged first. `progress` is told the stage, its work done and in all, and each layer as it is finished.
    """
    if recipe.algorithm == "rtn" and calibration is not None:
        raise ValueError("the method rtn takes no calibration text")
    if recipe.format == "exl3":
        load_kernel()
    location, gguf_file = find_checkpoint(model, gguf_file, revision=revision)
    where: dict[str, Any] = {"gguf_file": gguf_file, "revision": revision}
    source = open_checkpoint(location.root, **where)
    lora = read_adapter(adapter, source.config) if adapter else None
    dense = dense_checkpoint(source, None, lora, device)
    job = _Job(Skeleton(dense, device), recipe, progress)
    tokenizer = cache(lambda: load_tokenizer(location.root, **where))
    count, length = job.calibration_shape()
    if isinstance(calibration, str | Path):
        calibration = rows_from_file(Path(calibration), tokenizer(), count, length, recipe.seed)
    if calibration is not None:
        job.check_rows(calibration)
    digest = None if calibration is None else hashlib.sha256(repr(calibration.tolist()).encode()).hexdigest()

    def on_token(done: int, total: int) -> None:
        progress("writing calibration text", done, total, None)

    with CheckpointWriter(
        out,
        sources=[location.require(gguf_file or "config.json").parent, *([lora.source] if lora else [])],
        job={"command": "quantize", "qx": version("qx-quant"), "file": gguf_file, "text": digest, **asdict(recipe)},
        nbytes=job.estimate_size(),
        force=force,
        max_shard_size=max_shard_size,
    ) as writer:
        save_side_files(writer, source, location, gguf_file, lora)
        job.check_weights()
        if calibration is None and recipe.algorithm != "rtn":
            if not (saved := writer.work_folder / "rows.pt").exists():
                small = job.skeleton.model.num_parameters() < LARGEST_IN_FLOAT32
                author = load_model(location.root, torch.float32 if small else "auto", device, **where)
                _save(sample_rows(author, tokenizer(), count, length, recipe.seed, on_token), saved)
                del author
            calibration = torch.load(saved)
        job.run(calibration, writer)
        job.commit(dense.config, writer)
    return job.reports


def _save(value: Any, path: Path) -> None:
    with path.with_suffix(".new").open("wb") as file:
        torch.save(value, file)
    path.with_suffix(".new").replace(path)


class _Job:
    def __init__(self, skeleton: Skeleton, recipe: Recipe, progress: Progress) -> None:
        self.skeleton, self.recipe, self.progress = skeleton, recipe, progress
        self.reports: list[LayerReport] = []
        self._keys: list[str] = []  # written so far
        self.stages = [skeleton.layers(block) for block in skeleton.blocks]
        shapes = [{name: _shape(layer) for name, layer in layers.items()} for layers in self.stages]
        self.schemes = recipe.schemes(shapes, _shape(skeleton.head) if skeleton.head else None, skeleton.is_tied)
        self.roots = list(skeleton.blocks)
        if skeleton.head and HEAD in self.schemes:
            self.stages.append({HEAD: skeleton.head})
            self.roots.append(skeleton.head)
        self.shapes = {name: _shape(layer) for layers in self.stages for name, layer in layers.items()}
        self.sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        self.kept = {k: t for k, t in skeleton.tensors.items() if k.removesuffix(".weight") not in self.schemes}

    def calibration_shape(self) -> tuple[int, int]:
        config, length = self.skeleton.model.config.get_text_config(), self.recipe.row_length
        length = min(length, getattr(config, "max_position_embeddings", None) or length)
        return self.recipe.rows or max(32, 8 * max(width for _, width in self.shapes.values()) // length), length

    def estimate_size(self) -> int:
        packed = sum(size * (2 * self.schemes[name].bits + 1) // 16 for name, size in self.sizes.items())
        return packed + sum(tensor.nbytes for tensor in self.kept.values())

    def check_rows(self, rows: Tensor) -> None:
        vocabulary = self.skeleton.model.config.get_text_config().vocab_size
        if (
            rows.dim() != 2
            or rows.dtype != torch.int64
            or not rows.numel()
            or not 0 <= rows.min() <= rows.max() < vocabulary
        ):
            raise ValueError(f"calibration needs int64 [rows, length] of token ids below {vocabulary}")

    def check_weights(self) -> None:
        """First, so that a fault in the last block does not surface hours later."""
        for key, tensor in self.skeleton.tensors.items():
            if tensor.dtype in FLOAT_DTYPES:
                for rows in row_runs(tensor):
                    require_finite(tensor.read(rows), key)

    def run(self, rows: Tensor | None, writer: CheckpointWriter) -> None:
        saved, finished, output = writer.work_folder / "state.pt", 0, None
        if saved.exists():
            state = torch.load(saved, map_location=self.skeleton.device)
            if all(key in writer for key in state["keys"]):
                finished, output, self._keys = state["finished"], state["output"], state["keys"]
                self.reports = [LayerReport(*fields) for fields in state["reports"]]
        self._report(None)

        def stage(index: int, call: Call | None = None, seen: Hessian | None = None) -> Any:
            nonlocal output
            if index >= finished:  # the blocks before pass on the last one's saved output
                with self.skeleton.filled(self.roots[index]):
                    tensors = self._quantize(self.roots[index], self.stages[index], call, seen)
                    output = call.output() if call else output
                writer.add({key: tensor for key, tensor in tensors.items() if key not in writer})
                self._keys = [*self._keys, *tensors]
                reports = [tuple(report) for report in self.reports]
                _save({"finished": index + 1, "output": output, "keys": self._keys, "reports": reports}, saved)
            return output

        def on_head(hidden: Tensor) -> None:
            if HEAD in self.schemes:
                seen = Hessian(hidden.shape[-1], hidden.device)
                seen.add(hidden)
                stage(len(self.stages) - 1, seen=seen)

        if rows is None:
            for index in range(len(self.stages)):
                stage(index)
        else:
            walk(self.skeleton, rows, stage, on_head)

    def _quantize(self, root: nn.Module, layers: Layers, call: Call | None, seen: Hessian | None) -> dict[str, Tensor]:
        """Leaves the layers holding their quantized weights, and returns the tensors to write."""
        hessians = gather_hessians(layers, call) if call else {HEAD: seen} if seen else {}
        tensors = {}
        if call and layers and self.recipe.algorithm == "awq":
            tensors = fold_scales(self.skeleton, root, call, layers, hessians, self.schemes[next(iter(layers))])
        for key, tensor in tensors.items():
            require_finite(tensor, f"{key}, with AWQ's scales folded in,")
        for name, layer in layers.items():
            result = quantize_layer(name, matrix(layer), hessians.pop(name, None), self.schemes[name], self.recipe)
            matrix(layer).copy_(result.weight)
            tensors |= result.tensors
            if self.recipe.format == "exl3" and (bias := self.kept.get(f"{name}.bias")):  # added before cropping
                tensors[f"{name}.bias"] = nn.functional.pad(bias.read(), (0, -bias.shape[0] % 128))
            self.reports.append(result.report)
            self._report(result.report)
        return tensors

    def _report(self, layer: LayerReport | None) -> None:
        self.progress("quantizing", sum(self.sizes[r.name] for r in self.reports), sum(self.sizes.values()), layer)

    def commit(self, dense_config: dict[str, Any], writer: CheckpointWriter) -> None:
        if missed := self.schemes.keys() - {report.name for report in self.reports}:
            raise ValueError(f"the model never ran the block of {min(missed)}, so only the method rtn applies")
        write_tensors(self.kept, writer, lambda done, total: None)
        config = copy.deepcopy(dense_config)
        if HEAD in self.schemes:
            config["tie_word_embeddings"] = config.get("text_config", config)["tie_word_embeddings"] = False
        if self.recipe.format == "exl3":
            settings = exl3_config(self.recipe, self.schemes, self.shapes)
        else:
            settings = quantization_config(self.recipe.format, self.schemes, dense_layers(self.kept))
        publish(writer, config, settings)


def _shape(layer: nn.Module) -> tuple[int, int]:
    rows, columns = matrix(layer).shape
    return rows, columns
