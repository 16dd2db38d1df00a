"""Integer checkpoints as mlx-lm loads them: weight = scales * code + biases. `formats/mlx.py` has the layout."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quant_methods.checkpoint.tensors import FLOAT_DTYPES, StoredTensor, from_bits
from quant_methods.checkpoint.writing.writer import CheckpointWriter
from quant_methods.dense.dequantizing import write_tensors
from quant_methods.errors import CheckpointError
from quant_methods.families.mlx import STACKED_EXPERTS, mlx_config, mlx_model
from quant_methods.families.names import EMBEDDINGS, EXPERT_KEY, HEAD, MIXTRAL_NAMES, find_module
from quant_methods.formats.bits import pack_stream
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import Grouped

logger = logging.getLogger(__name__)

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (128, 64, 32)


class _Scheme(NamedTuple):
    group_size: int
    bits: int


class MlxCheckpoint:
    """Whatever can be refused is, before anything is written. `dense` has the tensors that are not quantized."""

    def __init__(
        self, config: dict[str, Any], weights: Mapping[str, StoredWeight], dense: Mapping[str, StoredTensor]
    ) -> None:
        self._config = mlx_config(config)
        self._modules = _modules(weights)
        self._schemes = {name: _common_scheme(name, members) for name, members in self._modules.items()}
        self._dense = {key: tensor for key, tensor in dense.items() if not key.endswith("rotary_emb.inv_freq")}
        odd = [key for key in self._dense if _stack_of(key) in self._modules]
        if odd:
            raise _refusal(f"{odd[0]} is not quantized, and MLX holds it in one tensor with experts that are")
        if _head_repeats_embedding(self._dense):
            del self._dense[f"{HEAD}.weight"]
        has_head = HEAD in weights or f"{HEAD}.weight" in self._dense
        if has_head and not mlx_model(config).may_have_head:
            raise _refusal(f"{HEAD} differs from the embedding, which mlx-lm uses in its place")
        self._config["tie_word_embeddings"] = not has_head

    def write(self, writer: CheckpointWriter, round_offsets: bool, progress: Callable[[int, int], None]) -> None:
        widened = 0
        for done, (name, members) in enumerate(self._modules.items()):
            progress(done, len(self._modules))
            if f"{name}.weight" in writer:
                continue
            parts = zip(*(_repacked(weight, self._schemes[name]) for weight in members), strict=True)
            codes, scales, biases = (torch.stack(part) if STACKED_EXPERTS in name else part[0] for part in parts)
            if not round_offsets and not torch.equal(biases.to(scales.dtype).double(), biases):
                if not torch.equal(biases.float().double(), biases):
                    raise _refusal(f"{name}: float32 does not hold scale x zero point (--round-offsets rounds it)")
                scales, widened = scales.float(), widened + 1
            writer.add({f"{name}.weight": codes, f"{name}.scales": scales, f"{name}.biases": biases.to(scales.dtype)})
        if widened:
            logger.warning(
                "qx: warning: %d layers need float32 scales to stay exact, so MLX will compute in float32. "
                "--round-offsets keeps 16 bits, and moves weights slightly",
                widened,
            )
        write_tensors(self._dense, writer, lambda done, total: None)
        usual = Counter(self._schemes.values()).most_common(1)[0][0]
        settings = {**usual._asdict(), "mode": "affine"}
        settings |= {name: scheme._asdict() for name, scheme in self._schemes.items() if scheme != usual}
        writer.commit({**self._config, "quantization": settings, "quantization_config": settings})
        progress(len(self._modules), len(self._modules))


def _refusal(reason: str) -> CheckpointError:
    return CheckpointError(f"cannot convert to mlx without changing a weight: {reason}")


def _stack_of(key: str) -> str | None:
    """The module that holds this weight of an expert."""
    match = EXPERT_KEY.fullmatch(key)
    if not match:
        return None
    projection = MIXTRAL_NAMES.get(match["projection"], match["projection"])
    return f"{match['experts'].removesuffix('experts')}{STACKED_EXPERTS}.{projection}"


def _modules(weights: Mapping[str, StoredWeight]) -> dict[str, list[StoredWeight]]:
    """By MLX's names: one weight, or all of a layer's experts in order."""
    modules: dict[str, list[StoredWeight]] = {}
    for name in sorted(weights, key=lambda name: (len(name), name)):
        modules.setdefault(_stack_of(f"{name}.weight") or name, []).append(weights[name])
    return modules


def _head_repeats_embedding(dense: dict[str, StoredTensor]) -> bool:
    embedding, head = find_module(dense, EMBEDDINGS), dense.get(f"{HEAD}.weight")
    return bool(embedding and head and torch.equal(head.read(), dense[embedding].read()))


def _matrix(weight: StoredWeight) -> Grouped:
    part = weight.layout.parts[0]
    matrix, name = part.matrix, f"{weight.name} ({weight.format})"
    if not isinstance(matrix, Grouped) or matrix.table is not None:
        raise _refusal(f"{name} has no evenly spaced grid")
    if len(weight.layout.parts) > 1 or matrix.subscale_bits or matrix.scale_span > 1:
        raise _refusal(f"{name} has no plain scale for each group")
    if part.permuted or matrix.ragged_groups:
        raise _refusal(f"{name} has the shuffled groups of act-order")
    if part != Part(matrix) or matrix.scale_dtype not in FLOAT_DTYPES:
        raise _refusal(f"{name} transforms its inputs or outputs")
    return matrix


def _common_scheme(name: str, members: list[StoredWeight]) -> _Scheme:
    """A larger group is repeated, and narrower codes are widened."""
    matrices = [_matrix(weight) for weight in members]
    widths = {width for matrix in matrices for width in (matrix.group_size, matrix.columns)}
    sizes = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]
    if not sizes:
        found = f"groups of {min(matrix.group_size for matrix in matrices)} in {matrices[0].columns} inputs"
        raise _refusal(f"{name} has {found}, and MLX needs both to be multiples of 32")
    return _Scheme(sizes[0], min(bits for bits in BITS if bits >= max(matrix.bits for matrix in matrices)))


def _repacked(weight: StoredWeight, scheme: _Scheme) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scales, and the biases in float64."""
    matrix, fields = _matrix(weight), weight.load().read()
    scales = fields["scales"]
    biases = -scales.double() * (fields["zeros"] if matrix.zero is None else matrix.zero)
    if matrix.has_minimum:
        biases -= fields["minimums"].double()
    groups = torch.arange(0, matrix.columns, scheme.group_size) // matrix.group_size
    codes = from_bits(pack_stream(fields["codes"].contiguous().numpy(), scheme.bits, 4), "uint32")
    return codes, scales[:, groups], biases[:, groups]
