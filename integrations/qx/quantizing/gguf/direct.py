"""From a dense GGUF file to a quantized one without running the model, as llama-quantize does. This imports no torch.

The file keeps its metadata, and the order and names of its tensors.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy import ndarray as Array

from quant_methods.checkpoint.gguf import Header, TensorInfo, open_header
from quant_methods.checkpoint.gguf.header import DEFAULT_ALIGNMENT
from quant_methods.checkpoint.gguf.views import SIDECARS
from quant_methods.checkpoint.gguf.writing.container import Outgoing
from quant_methods.checkpoint.gguf.writing.copying import write_like
from quant_methods.checkpoint.gguf.writing.planned import TYPE_NUMBERS
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.errors import CheckpointError
from quant_methods.formats.bits import as_float32
from quant_methods.quantize.ggml.blocks import FORMATS
from quant_methods.quantize.ggml.imatrix import read_imatrix
from quant_methods.quantize.ggml.mixes import MIXES, tensor_types
from quant_methods.quantize.ggml.rounding import RowEncoder, check_finite, runs_for_threads
from quant_methods.quantize.recipe import LayerReport, Progress
from quant_methods.weights.matrices import round_up
from qx.quantizing.gguf.staging import Staging

MEASURED_ROWS = 16  # of a tensor, to report its error


def dense_header(location: Location, gguf_file: str) -> Header | None:
    """The file's header, if all its tensors are plain floats."""
    preview_checkpoint(location, gguf_file)  # refuses what is no model of a known family
    header = open_header(location, gguf_file)
    has_blocks = any(info.type_name not in FLOAT_DTYPES for info in header.tensors.values())
    has_scales = any(name.rpartition(".")[2] in SIDECARS for name in header.tensors)
    return None if has_blocks or has_scales else header


def quantize_directly(
    header: Header, out: Path, mix: str, imatrix: Path | None, progress: Progress
) -> list[LayerReport]:
    shapes = {name: info.shape for name, info in header.tensors.items()}
    importance = read_imatrix(imatrix, shapes) if imatrix else {}
    types = tensor_types(mix, shapes, header.metadata, has_importance=bool(importance), dense_type="float32")
    types = {name: header.tensors[name].type_name if kind == "float32" else kind for name, kind in types.items()}
    sources = [*{info.path for info in header.tensors.values()}, header.path, *([imatrix] if imatrix else [])]
    staging = Staging(out, [Path(str(path)) for path in sources], {"direct": mix})
    with staging.claimed():
        path = staging.folder / out.name
        results = [replace(info, type=TYPE_NUMBERS[types[name]], path=path) for name, info in header.tensors.items()]
        staging.check_space(sum(info.nbytes for info in results), copies=1)
        reports = _write(path, header, results, mix, importance, progress)
        staging.move_into_place([out])
    return reports


def _write(
    path: Path, header: Header, results: list[TensorInfo], mix: str, importance: dict[str, Array], progress: Progress
) -> list[LayerReport]:
    """The file only grows, so its length tells which tensors a killed run has finished."""
    start = io.BytesIO()
    keys = {"general.file_type": MIXES[mix].number, "general.quantization_version": 2}
    write_like(start, header, [Outgoing(info, ()) for info in results], keys)
    alignment = header.metadata.integer("general.alignment", DEFAULT_ALIGNMENT)
    placed = list(_placed(results, start.tell(), alignment))
    path.touch()
    length = path.stat().st_size
    finished = [info for info, end in placed if end <= length]
    total = sum(math.prod(info.shape) for info, _ in placed)
    done = sum(math.prod(info.shape) for info in finished)
    reports = [_report(header.tensors[info.name], info) for info in finished if info.is_packed]
    progress("quantizing", done, total, None)

    with path.open("r+b") as file, ThreadPoolExecutor(_thread_count()) as pool:
        file.write(start.getvalue())
        for info, end in placed[len(finished) :]:
            source = header.tensors[info.name]
            file.seek(info.offset)
            try:
                file.writelines(chunk.data for chunk in _chunks(source, info, importance.get(info.name), pool))
            except ArithmeticError as error:
                raise CheckpointError(f"{info.name} is {error}") from None
            file.write(bytes(end - file.tell()))
            file.flush()
            done += math.prod(info.shape)
            if info.is_packed:
                reports.append(_report(source, info))
                progress("quantizing", done, total, reports[-1])
    return reports


def _placed(tensors: list[TensorInfo], offset: int, alignment: int) -> Iterator[tuple[TensorInfo, int]]:
    """Each with its offset in the new file, and where its padding ends."""
    for info in tensors:
        end = offset + round_up(info.nbytes, alignment)
        yield replace(info, offset=offset), end
        offset = end


def _thread_count() -> int:
    """torch, which runs the other methods, obeys this variable too."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked)) if asked.isdecimal() else os.cpu_count() or 1


def _rows(info: TensorInfo, rows: slice) -> Array:
    """As they are stored. The rows of a stack of experts are counted through."""
    matrix = replace(info, shape=(math.prod(info.shape[:-1]), info.shape[-1]))
    return matrix.stored().read_bits(rows)


def _chunks(source: TensorInfo, result: TensorInfo, importance: Array | None, pool: Executor) -> Iterator[Array]:
    *experts, rows, columns = (1, *source.shape)
    for expert in range(math.prod(experts)):
        encoder = None
        if result.is_packed:
            own = None if importance is None else importance[expert]
            encoder = RowEncoder(FORMATS[result.type_name], columns, own)
        first = expert * rows
        runs = runs_for_threads(rows, columns, _thread_count())
        runs = [slice(first + run.start, first + min(run.stop, rows)) for run in runs]
        work = partial(_encoded, source, result, encoder)
        yield from pool.map(work, runs) if encoder else map(work, runs)


def _encoded(source: TensorInfo, result: TensorInfo, encoder: RowEncoder | None, rows: slice) -> Array:
    stored = _rows(source, rows)
    values = as_float32(stored, source.type_name)
    if encoder:
        return encoder.encode(values)
    if math.prod(source.shape) > 1:  # a scalar may be an open bound
        check_finite(values)
    if result.type == source.type:
        return stored
    if np.abs(values).max() > np.finfo(np.float16).max:
        raise OverflowError("too large for float16")
    return values.astype(np.float16)  # rows that fill no block


def _report(source: TensorInfo, result: TensorInfo) -> LayerReport:
    middle = math.prod(source.shape[:-1]) // 2
    sample = slice(middle, middle + MEASURED_ROWS)
    format = FORMATS[result.type_name]
    exact = as_float32(_rows(source, sample), source.type_name)
    difference = format.values(_rows(result, sample)) - exact
    size = np.square(exact).sum()
    error = math.sqrt(np.square(difference).sum() / size) if size else 0.0
    return LayerReport(result.name, format.bits, error)
