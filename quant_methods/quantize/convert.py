"""Repack a quantized checkpoint in another format, with every weight as it was."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from quant_methods.checkpoint import Checkpoint, find_checkpoint, open_checkpoint
from quant_methods.checkpoint.gguf.writing.files import gguf_paths, write_gguf
from quant_methods.checkpoint.handover import fetch_adapter
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.opening import preview_checkpoint, read_config
from quant_methods.checkpoint.staging import refuse_full_disk
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.checkpoint.writing.side_files import (
    ADAPTER_FILES,
    adapter_beside,
    copy_side_files,
    leave_adapter_out,
)
from quant_methods.checkpoint.writing.writer import MAX_SHARD_SIZE, CheckpointWriter, check_output
from quant_methods.dense.dequantizing import dense_checkpoint, unquantized_tensors, write_tensors
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EMBEDDINGS, HEADS, leaf
from quant_methods.formats import find_weights
from quant_methods.formats.activation_scales import without_activation_scales
from quant_methods.formats.stored import StoredWeight
from quant_methods.quantize import layouts
from quant_methods.quantize.gguf_adapter import write_gguf_adapter
from quant_methods.quantize.mlx import MlxCheckpoint
from quant_methods.quantize.rtn import Rounded
from quant_methods.quantize.schemes import (
    AWQ_VERSIONS,
    CONVERTED_FORMATS,
    Scheme,
    unsupported_reason,
)
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import Grouped

ROUNDED_OFFSETS = (
    "GEMV_FAST stores scale x zero point rounded, so weights would move slightly (--round-offsets allows it)"
)


def convert(
    model: str | Path,
    out: str | Path,
    format: str,
    *,
    round_offsets: bool = False,
    base: str | Path | None = None,
    gguf_file: str | None = None,
    revision: str | None = None,
    force: bool = False,
    max_shard_size: int = MAX_SHARD_SIZE,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """Repack a quantized checkpoint in another format. A conversion that would change a weight is refused.

    Example:
        ```python
        convert("some-awq-model", "as-gptq", "gptq")
        convert("my-lora", "my-lora.gguf", "gguf")  # for llama.cpp's --lora
        ```

    Args:
        model: a folder or a Hub id. For "gguf" it is a PEFT adapter, or a saved model that came from GGUF.
        out: the folder to write, or for "gguf" the file.
        format: "gptq", "gptq-v2", "awq", "awq-gemv", "awq-gemv-fast", "compressed-tensors", "mlx" or "gguf".
        round_offsets: accept offsets that are rounded to 16 bits, in MLX and in AWQ's GEMV_FAST.
        base: an adapter's base, if it is not the one that its config names.
        gguf_file: which GGUF file, where `model` holds several.
        revision: a branch, tag or commit on the Hub.
        force: replace what is in `out`.
        max_shard_size: the most bytes of one safetensors file.
        progress: is called with the number of layers done, and their total.
    """
    if format not in CONVERTED_FORMATS:
        raise ValueError(f"the format is one of {', '.join(CONVERTED_FORMATS)}, not {format!r}")
    location, gguf_file = find_checkpoint(model, gguf_file, revision=revision)
    is_adapter = not gguf_file and not location.find("config.json") and location.find("adapter_config.json")
    if is_adapter and format == "gguf":
        with _gguf_output([Path(out)], force):
            return write_gguf_adapter(fetch_adapter(location), Path(out), base)
    if is_adapter:
        raise ValueError(f"{model} is an adapter, which converts only to gguf. `qx quantize` merges it into its base")
    if base is not None:
        raise ValueError("base applies only to an adapter that is converted to gguf")
    _refuse_early(model, preview_checkpoint(location, gguf_file), gguf_file, format)
    if format == "gguf":
        return _to_gguf(location, Path(out), force)
    check_output(out, force)
    source = open_checkpoint(location)
    weights = find_weights(source)
    if format in AWQ_VERSIONS:  # their readers apply act.scales, which are then kept as they are
        weights = without_activation_scales(weights)

    config, kept = dense_checkpoint(source).config, unquantized_tensors(source, weights)
    mlx = MlxCheckpoint(config, weights, kept) if format == "mlx" else None
    schemes = {} if mlx else _schemes(weights, format)
    with CheckpointWriter(
        out,
        sources=[location.require("config.json").parent],
        job={"command": "convert", "qx": version("qx-quant"), "format": format, "round_offsets": round_offsets},
        nbytes=sum(tensor.nbytes for tensor in source.tensors.values()),
        force=force,
        max_shard_size=max_shard_size,
    ) as writer:
        if writer.is_finished:
            return
        copy_side_files(location, writer.side_folder)
        if adapter_beside(location, gguf_file):  # it fits the result too, whose weights are the same
            copy_side_files(location, writer.side_folder, ADAPTER_FILES)
        if mlx:
            return mlx.write(writer, round_offsets, progress)
        for done, (name, weight) in enumerate(weights.items()):
            progress(done, len(weights))
            if f"{name}.qweight" not in writer and f"{name}.weight_packed" not in writer:
                tensors = layouts.module_tensors(format, *_unpack(weight, format, round_offsets), schemes[name])
                writer.add({f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()})
        write_tensors(kept, writer, lambda done, total: None)
        settings = layouts.quantization_config(format, schemes, layouts.dense_layers(kept))
        layouts.publish(writer, config, settings)
        progress(len(weights), len(weights))


def _refuse_early(model: str | Path, preview: Checkpoint, gguf_file: str | None, format: str) -> None:
    if not find_weights(preview):
        raise _refusal(format, f"{model} is not quantized")
    if gguf_file:
        raise _refusal(format, f"{gguf_file} is a GGUF file, and only safetensors are converted")
    if format == "gguf" and preview.quantization.get("quant_method") != "qx":
        raise _refusal(format, f"{model} did not come from a GGUF file")


@contextmanager
def _gguf_output(paths: Sequence[Path], force: bool) -> Iterator[None]:
    for path in paths:
        if path.is_dir() or (path.exists() and not (force and path.suffix == ".gguf")):
            raise FileExistsError(f"{path} exists: name another file, or pass --force to replace a .gguf file")
    try:
        yield
    except OSError as error:
        refuse_full_disk(error, f"while writing {paths[0]}")
        raise


def _to_gguf(location: Location, out: Path, force: bool) -> None:
    with _gguf_output(gguf_paths(read_config(location), out), force):
        if location.find("adapter_config.json"):
            leave_adapter_out(location, "a GGUF file holds none, and merging it would change the weights")
        write_gguf(open_checkpoint(location), out, location)


def _refusal(format: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"cannot convert to {format} without changing a weight: {reason}. `qx quantize` quantizes a model afresh"
    )


def _plain_matrix(weight: StoredWeight, format: str) -> Grouped:
    part = weight.layout.parts[0]
    matrix, name = part.matrix, f"{weight.name} ({weight.format})"
    if not isinstance(matrix, Grouped) or matrix.table is not None:
        raise _refusal(format, f"{name} has no evenly spaced grid")
    if matrix.subscale_bits or matrix.scale_span > 1 or matrix.scale_dtype not in FLOAT_DTYPES:
        raise _refusal(format, f"{name} has no plain scale for each group")
    if part != Part(matrix, permuted=part.permuted):
        raise _refusal(format, f"{name} transforms its inputs or outputs")
    if matrix.ragged_groups:
        raise _refusal(format, f"{name} has groups of unequal sizes")
    if leaf(weight.name) in EMBEDDINGS or (leaf(weight.name) in HEADS and format in AWQ_VERSIONS):
        raise _refusal(format, f"{name} is quantized, and the format's readers expect it dense")
    return matrix


def _schemes(weights: Mapping[str, StoredWeight], format: str) -> dict[str, Scheme]:
    matrices = {name: _plain_matrix(weight, format) for name, weight in weights.items()}
    sym = all(matrix.zero == 1 << matrix.bits - 1 for matrix in matrices.values())
    act_order = any(weight.layout.parts[0].permuted for weight in weights.values())
    sizes = Counter(matrix.group_size for matrix in matrices.values() if matrix.groups > 1)
    schemes = {}
    for name, matrix in matrices.items():
        size = matrix.group_size if matrix.group_size in sizes else -1
        schemes[name] = Scheme(matrix.bits, size, sym, act_order and size > 0)
        problem = unsupported_reason(format, weights[name].shape, schemes[name])
        if problem:
            raise _refusal(format, f"{name}: {problem}")
    if format in AWQ_VERSIONS and len({scheme.group_size for scheme in schemes.values()}) > 1:
        raise _refusal(format, "the layers differ in group size, and AWQ's config holds one")
    return schemes


def _unpack(weight: StoredWeight, format: str, round_offsets: bool) -> tuple[Rounded, Tensor]:
    """The codes and grids in the order of the layer's inputs, and each input's group."""
    matrix, fields = _plain_matrix(weight, format), weight.load().read()
    codes, scales, groups = fields["codes"], fields["scales"], torch.arange(matrix.columns) // matrix.group_size
    if "order" in fields:
        original = fields["order"].argsort()
        codes, groups = codes[:, original], groups[original]
    zeros = fields["zeros"] if matrix.zero is None else torch.full(scales.shape, matrix.zero, dtype=torch.uint8)
    if matrix.has_minimum:
        zeros = (fields["minimums"].float() / scales.float()).nan_to_num().round().clamp(0, 2**matrix.bits - 1).byte()
    offsets = scales.double() * zeros
    if matrix.has_minimum and not torch.equal(offsets.to(scales.dtype), fields["minimums"]):
        raise _refusal(format, f"{weight.name} ({weight.format}) has offsets that are no whole zero points")
    is_rounded = matrix.has_minimum != (format == "awq-gemv-fast")
    if is_rounded and not round_offsets and not torch.equal(offsets.to(scales.dtype).double(), offsets):
        raise _refusal(format, f"{weight.name}: {ROUNDED_OFFSETS}")
    return Rounded(codes, scales, zeros), groups
