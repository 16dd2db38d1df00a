"""The quantization methods' engine-neutral halves: building a layer from its pieces, and running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from quant_methods.errors import CheckpointError
from quant_methods.kernels import ops, reference
from quant_methods.kernels.reference.experts import CLAMPED_SWIGLU, GATES
from quant_methods.weights.merging import merged_parts
from quant_methods.weights.packed import PackedWeight
from qx.serving.comparing import ROW_COUNTS, random_inputs, random_routing
from qx.serving.handover import Handover
from qx.serving.support import FLAG_NEEDED, NAME
from qx.serving.tracing import RecordedCopy, Target


def add_placeholder(layer: nn.Module, name: str, shape: Sequence[int], dtype: torch.dtype, **attributes: Any) -> None:
    """Register a parameter that has a dense weight's shape and takes no memory."""
    parameter = nn.Parameter(torch.empty((), dtype=dtype).expand(*shape), requires_grad=False)
    vars(parameter).update(attributes)
    layer.register_parameter(name, parameter)


class PackedConfig:
    """Takes every layer, since the tensors that reach one decide whether it is packed."""

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> NoReturn:
        raise ValueError(FLAG_NEEDED)  # a staged model has no `quantization_config`, so it never comes this way


class PackedLinearMethod:
    """Linear layers, embeddings and heads.

    A packed layer holds its bytes in `qweight`, a name that vLLM's LoRA knows, and has no `weight` to be misread.
    If the engine's kernels run it, `qx_executors` hold its only copy and `qweight` is empty.
    A dense layer keeps `weight`.
    """

    traced_parameters = ("weight",)

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = (sum(output_partition_sizes), input_size_per_partition)
        add_placeholder(layer, "weight", shape, params_dtype, input_dim=1, output_dim=0, **attributes)

    def build(
        self, layer: Any, device: torch.device, built: dict[Target, Any], handover: Handover | None = None
    ) -> None:
        """Replace the layer's traced weight by a real one. Tied layers find each other's in `built`."""
        target, dtype = layer.weight.owner, layer.weight.dtype
        executors = None
        if target not in built:
            pieces = list(target.pieces.values())
            target.pieces.clear()
            weight = None
            if not all(isinstance(piece.value, torch.Tensor) for piece in pieces):
                weight = _merged(_join(pieces, range(target.size[0]), target, dtype), handover)
            if handover and not target.is_tied and not handover.engine.is_embedding(layer):
                executors = handover.linear(weight, [piece.source for piece in pieces])
            if weight is None:
                data, layout, table = _fill(pieces, target.size, dtype, device), None, None
            else:
                data, layout = weight.data if executors is None else weight.data.new_empty(0), weight.layout
                # No token selects the rows that pad a vocabulary, and one part is looked up faster than several.
                table = weight.parts[0].layout if len(pieces) == 1 else layout
            built[target] = nn.Parameter(data.to(device), requires_grad=False), layout, table
        del layer.weight
        parameter, layer.qx_layout, layer.qx_table = built[target]
        layer.qx_dtype, layer.qx_executors = dtype, executors
        layer.register_parameter("weight" if layer.qx_layout is None else "qweight", parameter)
        if layer.qx_layout is None:
            return
        # vLLM's DeepSeek takes the placeholder for a dense weight, and chooses a kernel that would read it.
        if hasattr(layer, "_use_min_latency_gemm"):
            layer._use_min_latency_gemm = False
        if handover and executors is None:
            looks_up = handover.engine.is_embedding(layer)
            handover.keep((layer.qx_layout.key, looks_up), partial(self._rehearse, layer, looks_up))

    def _rehearse(self, layer: Any, looks_up: bool) -> None:
        device = layer.qweight.device
        if looks_up:
            self.embedding(layer, torch.zeros(1, dtype=torch.int64, device=device))
            return
        for x in random_inputs(layer.qx_layout.in_features, layer.qx_dtype, device).split(ROW_COUNTS):
            self.apply(layer, x)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        layout = layer.qx_layout
        if layout is None:
            return ops.dense_linear(x.to(layer.weight.dtype), layer.weight, bias)
        if x.shape[-1] > layout.in_features:  # the engine padded the layer, and the further inputs meet zeros
            x = x[..., : layout.in_features]
        if layer.qx_executors is None:
            return ops.linear(x, layer.qweight, layout, bias)
        outputs = [executor(x) for executor in layer.qx_executors]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        return y if bias is None else y + bias.to(y.dtype)

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        if layer.qx_layout is None:
            return nn.functional.embedding(ids, layer.weight)
        return ops.lookup(ids, layer.qweight[: layer.qx_table.nbytes], layer.qx_table, layer.qx_dtype)


class PackedExpertsMethod:
    """A layer's routed experts, as one op. Those with gpt-oss's gate have biases, which stay dense."""

    traced_parameters = ("w13_weight", "w2_weight")
    is_clamped = False  # SGLang creates the weights before it says which gate they have

    def configure(self, name: str, activation: str, unsupported: dict[str, object]) -> None:
        unsupported = {f"the activation {activation}": activation not in GATES, **unsupported}
        if features := [feature for feature, present in unsupported.items() if present]:
            raise CheckpointError(f"{name}: qx does not serve experts with {' or '.join(features)}")
        self.activation, self.is_clamped = activation, activation == CLAMPED_SWIGLU

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        width = intermediate_size_per_partition
        vars(layer)["qx_executor"] = None
        add_placeholder(layer, "w13_weight", (num_experts, 2 * width, hidden_size), params_dtype, **attributes)
        add_placeholder(layer, "w2_weight", (num_experts, hidden_size, width), params_dtype, **attributes)
        if self.is_clamped:
            for name, length in ("w13_bias", 2 * width), ("w2_bias", hidden_size):
                bias = nn.Parameter(torch.empty(num_experts, length, dtype=params_dtype), requires_grad=False)
                vars(bias).update(attributes)
                layer.register_parameter(name, bias)

    def build(
        self, layer: Any, device: torch.device, built: dict[Target, Any], handover: Handover | None = None
    ) -> None:
        experts, hidden, width = layer.w2_weight.shape
        dtype, gate_up, down = layer.w2_weight.dtype, layer.w13_weight.owner, layer.w2_weight.owner
        gate_up_pieces, down_pieces = _by_expert(gate_up, experts), _by_expert(down, experts)
        gate_up.pieces.clear()
        down.pieces.clear()
        modules = _sources(gate_up_pieces), _sources(down_pieces)
        layer.qx_gate_up, layer.qx_down = [], []
        for expert in range(experts):
            projection = _join(down_pieces[expert], range(expert * hidden, (expert + 1) * hidden), down, dtype)
            used = projection.layout.in_features  # less than `width` where the engine padded it
            first = 2 * expert * width
            runs = [(first, 2 * used)] if self.is_clamped else [(first, used), (first + width, used)]
            parts = [_join(gate_up_pieces[expert], range(at, at + rows), gate_up, dtype) for at, rows in runs]
            layer.qx_gate_up.append(_merged(PackedWeight.concatenate(parts), handover))
            layer.qx_down.append(projection)
            gate_up_pieces[expert].clear()  # or the device would hold the layer twice

        weights, layer.qx_executor = (layer.qx_gate_up, layer.qx_down), None
        if handover:
            oracle = partial(self._compute, reference.experts, layer)
            layer.qx_executor = handover.experts(layer, weights, modules, oracle)
        del layer.w13_weight, layer.w2_weight
        if layer.qx_executor is not None:
            layer.qx_gate_up.clear()
            layer.qx_down.clear()
        elif handover:
            layouts = frozenset(weight.layout.key for stack in weights for weight in stack)
            handover.keep(layouts, partial(self._rehearse, layer, dtype))

    def _rehearse(self, layer: Any, dtype: torch.dtype) -> None:
        down = layer.qx_down[0]
        x = random_inputs(down.layout.out_features, dtype, down.data.device)
        ids, weights = random_routing(len(layer.qx_down), 2, x.device)
        for arguments in zip(*(each.split(ROW_COUNTS) for each in (x, ids, weights)), strict=True):
            self.run(layer, *arguments)

    def run(self, layer: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if layer.qx_executor is not None:
            return layer.qx_executor(x, ids, weights)
        return self._compute(ops.experts, layer, x, ids, weights)

    def _compute(
        self, kernel: Callable[..., torch.Tensor], layer: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        bias = layer.w13_bias if self.is_clamped else None
        out = kernel(x, ids, weights, layer.qx_gate_up, layer.qx_down, self.activation, False, bias)
        if not self.is_clamped:
            return out
        shares = weights.where(ids >= 0, 0)  # another rank's experts have the id -1
        return out + (layer.w2_bias[ids] * shares[..., None]).sum(1).to(out.dtype)


def _merged(weight: PackedWeight, handover: Handover | None) -> PackedWeight:
    """A GPU launches a kernel for each part. The CPU's kernels take all parts in one call."""
    if weight.data.is_cpu and not (handover and handover.is_on):
        return weight
    return PackedWeight.concatenate(merged_parts(weight))


def _sources(experts: list[list[RecordedCopy]]) -> list[list[str | None]]:
    return [[piece.source for piece in pieces] for pieces in experts]


def _by_expert(target: Target, experts: int) -> list[list[RecordedCopy]]:
    groups: list[list[RecordedCopy]] = [[] for _ in range(experts)]
    for piece in target.pieces.values():
        groups[piece.region.rows.start // (target.size[0] // experts)].append(piece)
    return groups


def _fill(pieces: list[RecordedCopy], size: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    matrix = torch.zeros(size, dtype=dtype, device=device)
    for (rows, columns), value, _ in pieces:
        assert isinstance(value, torch.Tensor)
        matrix[rows.start : rows.stop, columns.start : columns.stop] = value
    return matrix


def _join(pieces: list[RecordedCopy], rows: range, target: Target, dtype: torch.dtype) -> PackedWeight:
    """Some rows of a target as one weight. Rows of padding become zeros, and columns of padding are left out."""
    pieces = [piece for piece in pieces if piece.region.rows.start < rows.stop and rows.start < piece.region.rows.stop]
    pieces.sort(key=lambda piece: piece.region.rows.start)
    columns = pieces[0].region.columns if pieces else range(target.size[1])
    parts, position = [], rows.start

    def pad_to(row: int) -> None:
        if position < row:
            zeros = torch.zeros(row - position, len(columns), dtype=dtype, device=target.device)
            parts.append(PackedWeight.from_dense(zeros))

    for region, value, _ in pieces:
        if region.columns != range(len(columns)) or (parts and region.rows.start < position):
            raise CheckpointError(f"the engine fills {target.name} from pieces that do not stack as rows")
        weight = value if isinstance(value, PackedWeight) else PackedWeight.from_dense(value)
        start, stop = max(region.rows.start, rows.start), min(region.rows.stop, rows.stop)
        if stop - start < len(region.rows):
            weight = weight.cut_rows(start - region.rows.start, stop - region.rows.start)
        pad_to(start)
        parts.append(weight)
        position = stop
    pad_to(rows.stop)
    return PackedWeight.concatenate(parts)
