"""From any checkpoint to a quantized one, block by block, each calibrated on the outputs of the quantized ones."""

from __future__ import annotations

import copy
import hashlib
import logging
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
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.export.dense import read_adapter, write_tensors
from quant_methods.export.side_files import adapter_to_merge
from quant_methods.export.views import row_runs
from quant_methods.export.writer import MAX_SHARD_SIZE, CheckpointWriter
from quant_methods.families.names import HEAD
from quant_methods.quantize.layer import LayerReport, exl3_config, quantize_layer
from quant_methods.quantize.layouts import dense_layers, publish, quantization_config
from quant_methods.quantize.recipe import Recipe
from quant_methods.quantize.rtn import require_finite
from quant_methods.quantize.trellis import load_kernel
from qx.exporting import dense_checkpoint
from qx.quantizing.calibration import Call, Walk, gather_hessians, input_hessian
from qx.quantizing.folding import fold_scales
from qx.quantizing.skeleton import Layers, Skeleton, matrix
from qx.quantizing.text import rows_from_file, sample_rows
from qx.side_files import save_side_files
from qx.transformers import QxConfig
from qx.transformers.meta import config_class
from qx.transformers.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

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
    config = preview_checkpoint(location, gguf_file).config  # what can be refused is, before any download
    config_class(config)
    adapter = adapter_to_merge(location, gguf_file, adapter)
    lora = read_adapter(adapter, config) if adapter else None
    if isinstance(calibration, str | Path) and str(calibration) != "-":
        Path(calibration).stat()
    source = open_checkpoint(location, gguf_file)
    dense = dense_checkpoint(source, None, lora, device, keep_unused=True)
    job = _Job(Skeleton(dense, device), recipe, progress)
    tokenizer = cache(lambda: load_tokenizer(location, gguf_file=gguf_file))
    count, length = job.calibration_shape()
    calibrates = recipe.algorithm != "rtn" and job.skeleton.reads_text
    if recipe.algorithm != "rtn" and not calibrates:
        logger.warning("qx: warning: the model does not read text, so its layers are rounded without calibration")
        calibration = None
    if isinstance(calibration, str | Path):
        calibration = rows_from_file(Path(calibration), tokenizer(), count, length, recipe.seed)
    if calibration is not None:
        job.check_rows(calibration)
    digest = None if calibration is None else hashlib.sha256(repr(calibration.tolist()).encode()).hexdigest()

    def default_rows() -> Tensor:
        skeleton = job.skeleton
        if not skeleton.writes_text:
            logger.warning("qx: warning: the model writes no text, so random tokens are used: --calibration is better")
            vocabulary = min(len(tokenizer()), job.vocabulary)
            return torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(recipe.seed))
        dtype = torch.float32 if skeleton.model.num_parameters() < LARGEST_IN_FLOAT32 else "auto"
        options = {"quantization_config": QxConfig(), "gguf_file": gguf_file, "dtype": dtype, "device_map": device}
        author = type(skeleton.model).from_pretrained(location, **options)
        return sample_rows(author, tokenizer(), count, length, recipe.seed, on_token)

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
        if writer.is_finished:  # an earlier run was stopped as it tidied up
            return [LayerReport(*fields) for fields in writer.result]
        save_side_files(writer, source, location, gguf_file, lora)
        job.check_weights()
        if calibration is None and calibrates:
            if not (saved := writer.work_folder / "rows.pt").exists():
                _save(default_rows(), saved)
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
        self.vocabulary: int = skeleton.model.config.get_text_config(decoder=True).vocab_size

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

    def calibration_shape(self) -> tuple[int, int]:
        config, length = self.skeleton.model.config.get_text_config(decoder=True), self.recipe.row_length
        positions = getattr(config, "max_position_embeddings", None) or 0
        if positions > 0:  # some encoders count from past their padding token
            length = min(length, positions if self.skeleton.writes_text else max(positions - 2, 3))
        return self.recipe.rows or max(32, 8 * max(width for _, width in self.shapes.values()) // length), length

    def estimate_size(self) -> int:
        packed = sum(size * (2 * self.schemes[name].bits + 1) // 16 for name, size in self.sizes.items())
        return packed + sum(tensor.nbytes for tensor in self.kept.values())

    def check_rows(self, rows: Tensor) -> None:
        vocabulary = self.vocabulary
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
            _save({"finished": position + 1, "results": results, "keys": self._keys, "reports": reports}, saved)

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
            if self.recipe.format == "exl3" and (bias := self.kept.get(f"{name}.bias")):  # added before cropping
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
