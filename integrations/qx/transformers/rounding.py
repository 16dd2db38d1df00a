"""A dense matrix that is rounded to nearest as it is read, and saved as GPTQ."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.names import is_multimodal, is_router
from quant_methods.formats.gptq import gptq_tensors
from quant_methods.formats.stored import StoredWeight
from quant_methods.quantize.layouts import quantization_config
from quant_methods.quantize.rtn import round_to_nearest
from quant_methods.quantize.schemes import Scheme, unsupported_reason
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import Grouped
from quant_methods.weights.packed import PackedWeight, row_blocks
from qx.transformers.config import QxConfig
from qx.transformers.modules import matrix_shape
from qx.transformers.names import Names
from qx.transformers.pieces import NamedTensor


class RoundedWeight(StoredWeight):
    def __init__(self, name: str, dense: StoredTensor, transposed: bool, scheme: Scheme) -> None:
        self.name, self.dense, self.transposed, self.bits = name, dense, transposed, scheme.bits
        self.tensors = {f"{name}.weight": dense}
        self.format = f"GPTQ {scheme.bits}-bit (rounded)"
        rows, columns = dense.shape
        self.shape = (columns, rows) if transposed else (rows, columns)
        self.group_size = self.shape[1] if scheme.group_size == -1 else min(scheme.group_size, self.shape[1])

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(Grouped(*self.shape, self.bits, self.group_size, zero=1 << self.bits - 1))

    def load(self) -> PackedWeight:
        weight = PackedWeight.empty(self.layout)
        whole = self.dense.read().T if self.transposed else None
        for rows in row_blocks(weight.part):
            block = self.dense.read(rows) if whole is None else whole[rows]
            codes, scales, _ = round_to_nearest(block, self.bits, self.group_size, name=self.dense.name)
            weight.write({"codes": codes, "scales": scales}, rows.start)
        return weight

    def save(self, weight: PackedWeight) -> dict[str, torch.Tensor]:
        fields = weight.read()
        zeros = torch.full(fields["scales"].shape, 1 << self.bits - 1, dtype=torch.uint8)
        groups = torch.arange(self.shape[1], dtype=torch.int32) // self.group_size
        tensors = gptq_tensors(fields["codes"], fields["scales"], zeros, groups, self.bits)
        return {f"{self.name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def round_matrices(
    model: Any, names: Names, dense: dict[str, NamedTensor], settings: QxConfig
) -> tuple[dict[str, StoredWeight], dict[str, Any]]:
    """Take the linear layers out of `dense`. Gives them by the model's names, and their `quantization_config`."""
    assert settings.bits is not None and settings.group_size is not None
    scheme = Scheme(settings.bits, settings.group_size, sym=True, act_order=False)
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    rounded: dict[str, StoredWeight] = {}
    left_dense = []
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | Conv1D) or module not in body or f"{name}.weight" not in dense:
            continue
        key, tensor = dense[f"{name}.weight"]
        shape = matrix_shape(module)
        fits = (
            shape is not None and tensor.shape == module.weight.shape and not unsupported_reason("gptq", shape, scheme)
        )
        if fits and not (is_router(name) or is_multimodal(name) or names.converted(f"{name}.weight")):
            del dense[f"{name}.weight"]
            rounded[name] = RoundedWeight(key.removesuffix(".weight"), tensor, isinstance(module, Conv1D), scheme)
        else:
            left_dense.append(key.removesuffix(".weight"))
    if not rounded:
        raise CheckpointError(f"{model.name_or_path} has no linear layer that GPTQ can hold at {scheme.bits} bits")
    return rounded, quantization_config("gptq", {weight.name: scheme for weight in rounded.values()}, left_dense)
