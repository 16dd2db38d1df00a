"""Any checkpoint as the dense one that stock transformers would read, computed tensor by tensor as it is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.tensors import FLOAT_DTYPES, StoredTensor, transposed
from quant_methods.checkpoint.writing.writer import Blocks, CheckpointWriter
from quant_methods.dense import views
from quant_methods.dense.adapter import Adapter, read_adapter
from quant_methods.dense.blueprint import Blueprint
from quant_methods.dense.merging import merge
from quant_methods.errors import CheckpointError
from quant_methods.formats import StoredWeight, find_weights
from quant_methods.formats.reader import ACTIVATION_SCALES
from quant_methods.inspection.architecture import config_sections, model_dtype, without_quantization
from quant_methods.inspection.completeness import faults, spare_biases

__all__ = ["check_device", "dense_checkpoint", "read_adapter", "unquantized_tensors", "write_tensors"]


def dense_checkpoint(
    checkpoint: Checkpoint,
    dtype: str | None = None,
    adapter: Adapter | None = None,
    device: str = "cpu",
    blueprint: Blueprint | None = None,
) -> Checkpoint:
    """A checkpoint with no quantization, and `adapter` merged. Nothing is read until a tensor's `read` is called.

    With a `dtype`, floats are converted to it. Without, quantized and merged tensors take the config's, and the others
    stay as they are. `device` dequantizes; the results are on the CPU. The default `blueprint` knows only the config.
    """
    check_device(device)
    blueprint = blueprint or Blueprint(checkpoint.config)
    target = dtype or model_dtype(checkpoint.config)
    weights = find_weights(checkpoint)
    fault = next(faults(checkpoint, weights), None)
    if fault:  # transformers would fill a gap with random values
        raise CheckpointError(fault)
    # A merge starts from exact values, so that the sum is rounded only once.
    dequantized = views.Dequantizer("float32" if adapter else target, torch.device(device))
    tensors = unquantized_tensors(checkpoint, weights)
    for name, weight in weights.items():
        shape = blueprint.shape_of(weight)
        tensor = dequantized(weight, shape)
        tensors[f"{name}.weight"] = transposed(tensor) if blueprint.is_conv1d(name) else tensor
        bias = tensors.get(f"{name}.bias")
        if bias and bias.shape != shape[:1]:
            if bias.shape != weight.shape[:1]:
                raise CheckpointError(f"{bias} has the wrong shape: {name} has {shape[0]} outputs")
            tensors[f"{name}.bias"] = views.narrowed(bias, 0, shape[0])
    tensors = blueprint.arranged(tensors, weights.values())
    if adapter:
        tensors = merge(tensors, blueprint, adapter)

    stored = set(map(id, checkpoint.tensors.values()))  # under any name
    config = blueprint.config_for(tensors, {key for key, tensor in tensors.items() if id(tensor) not in stored})
    config = _dense_config(config, target)
    tensors = blueprint.finished(tensors, config, weights.keys())
    # In a 16-bit model, float32 is kept for a reason, as for a router's bias. In GGUF it is just the custom.
    keeps_float32 = model_dtype(checkpoint.config) != "float32" and checkpoint.quantization.get("quant_method") != "qx"
    for key, tensor in tensors.items():
        is_float32_vector = keeps_float32 and len(tensor.shape) < 2
        kept = dtype is None or (tensor.dtype == "float32" and (is_float32_vector or blueprint.stays_float32(key)))
        changed = id(tensor) not in stored
        if tensor.dtype in FLOAT_DTYPES and (changed or (not kept and tensor.dtype != target)):
            tensors[key] = views.converted(tensor, target, computed=changed)
    return Checkpoint(config, {}, dict(sorted(tensors.items())), checkpoint.generation_config)


def check_device(device: str) -> None:
    try:
        torch.ones(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for some absent device
        raise ValueError(f"the device {device} cannot be used: {str(error).splitlines()[0]}") from error


def unquantized_tensors(checkpoint: Checkpoint, weights: dict[str, StoredWeight]) -> dict[str, StoredTensor]:
    """The tensors that are neither packed nor a quantizer's leavings."""
    dropped = {key for weight in weights.values() for key in weight.tensors}
    for key in spare_biases(checkpoint, weights):
        if checkpoint.tensors[key].read().any():
            raise CheckpointError(f"{key} is not zero, but the config gives its module no bias")
        dropped.add(key)
    if checkpoint.quantization:  # outside a packed module, a `v_bias` is some vision model's own
        scales = tuple(f".{suffix}" for suffix in ACTIVATION_SCALES if not suffix.endswith("bias"))
        dropped |= {key for key in checkpoint.tensors if key.endswith(scales)}
    return {key: tensor for key, tensor in checkpoint.tensors.items() if key not in dropped}


def _dense_config(source: dict[str, Any], dtype: str) -> dict[str, Any]:
    config = without_quantization(source)
    for section in config_sections(config):
        section.update({key: dtype for key in ("dtype", "torch_dtype") if key in section})
    config["dtype"] = dtype
    return config


def write_tensors(
    tensors: dict[str, StoredTensor], writer: CheckpointWriter, report: Callable[[int, int], None]
) -> None:
    """Stream those that the writer lacks. `report` is told the bytes done, and their total."""
    total = sum(tensor.nbytes for tensor in tensors.values())
    done = sum(tensor.nbytes for name, tensor in tensors.items() if name in writer)

    def blocks(tensor: StoredTensor) -> Iterator[torch.Tensor]:
        nonlocal done
        for rows in views.row_runs(tensor):
            block = tensor.read(rows)
            yield block
            done += block.nbytes
            report(done, total)

    report(done, total)
    for name, tensor in tensors.items():
        if name not in writer:
            writer.add({name: Blocks(tensor.dtype, tensor.shape, blocks(tensor))})
