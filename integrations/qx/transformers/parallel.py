"""Tensor parallelism. transformers' own styles do the communication; only the cutting of a packed weight is ours."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from transformers.distributed import tensor_parallel
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, ColwiseParallel, RowwiseParallel

from quant_methods.weights import cuts
from quant_methods.weights.matrices import ceil_div
from quant_methods.weights.packed import PackedWeight
from qx.seams import engine_seams
from qx.transformers.experts import SplitExperts
from qx.transformers.modules import PackedModule, placeholder

_OTHER_KINDS = {
    "fsdp_size": "FSDP",
    "dp_replicate_size": "FSDP",
    "pp_size": "pipeline parallelism",
    "ep_size": "expert parallelism",
    "enable_expert_parallel": "expert parallelism",
}


class Shard(NamedTuple):
    """This rank's share of a module."""

    of_outputs: bool
    start: int
    stop: int

    def cut(self, weight: PackedWeight) -> PackedWeight:
        return (weight.cut_rows if self.of_outputs else weight.cut_columns)(self.start, self.stop)


class ExpertsParallel(tensor_parallel.TensorParallelLayer):
    """Each rank holds a slice of every expert's width, and the ranks' outputs are summed once."""

    def install_forward(self, module: Any, mesh: Any, **options: Any) -> Any:
        for index in range(module.count):
            *firsts, down = module.get_submodule(str(index)).children()
            for layer in (*firsts, down):
                _shard(layer, mesh, of_outputs=layer is not down)
        return super().install_forward(module, mesh, **options)

    @engine_seams("transformers")
    def transform_inputs_pre_forward(self, module: Any, args: Any, kwargs: Any, mesh: Any) -> tuple[Any, Any]:
        summed = tensor_parallel._AllReduceBackward.apply
        return tuple(summed(x, mesh.get_group()) if x.is_floating_point() else x for x in args), kwargs

    @engine_seams("transformers")
    def transform_output_post_forward(self, module: Any, output: Any, mesh: Any, config: Any = None) -> Any:
        return tensor_parallel._AllReduceForward.apply(output, mesh.get_group())


def refuse_unsupported(distributed_config: Any) -> None:
    values = distributed_config if isinstance(distributed_config, dict) else getattr(distributed_config, "__dict__", {})
    for key, kind in _OTHER_KINDS.items():
        if values.get(key) is True or (values.get(key) or 1) > 1:
            raise NotImplementedError(f"qx does not support {kind} through {key}. See docs/transformers.md")


def refuse_if_sharded(model: nn.Module, action: str) -> None:
    if any(isinstance(module, PackedModule) and hasattr(module, "shard") for module in model.modules()):
        raise NotImplementedError(f"qx does not support {action} under transformers' tensor parallelism")


def adapt_plan(model: Any) -> None:
    """Packed embeddings, and a head tied to one, stay whole on every rank."""
    ALL_PARALLEL_STYLES.register("qx_experts", ExpertsParallel())  # type: ignore[arg-type]
    plan = dict(model.tp_plan or {})
    styles = tensor_parallel.TensorParallelLayer, ColwiseParallel, RowwiseParallel
    known = [style.shard_param for style in styles]
    tied = {name.rpartition(".")[0] for name in model.all_tied_weights_keys}
    for name, module in model.named_modules():
        pattern = re.sub(r"\.\d+(?=\.|$)", ".*", name)
        if isinstance(module, SplitExperts):
            if module.has_bias or module.has_post_expert_norm or not module.is_concatenated:
                raise NotImplementedError(
                    f"qx cannot cut {name} for tensor parallelism: it has biases, mixed rows or a norm"
                )
            plan = {key: style for key, style in plan.items() if not key.startswith(f"{pattern}.")}
            plan[pattern] = "qx_experts"
        elif isinstance(module, PackedModule) and pattern in plan:
            if isinstance(module, nn.Embedding) or name in tied:
                del plan[pattern]
            elif type(ALL_PARALLEL_STYLES[plan[pattern]]).shard_param not in known:
                raise NotImplementedError(f"qx cannot cut {name} in the tensor-parallel style {plan[pattern]!r}")
    model._tp_plan = plan


def shard_param(original: Callable[..., None], style: Any, module: Any, param: str, mesh: Any, **options: Any) -> None:
    if param != "packed" or not isinstance(module, PackedModule):
        return original(style, module, param, mesh, **options)
    _shard(module, mesh, of_outputs=isinstance(style, ColwiseParallel))
    module._hf_quantized_needs_local_tp = True


def _shard(module: Any, mesh: Any, of_outputs: bool) -> None:
    total = module.layout.out_features if of_outputs else module.layout.in_features
    step = ceil_div(total, mesh.size())  # as torch cuts the activations and the bias
    start = mesh.get_local_rank() * step
    module.shard = Shard(of_outputs, start, min(start + step, total))
    module.layout = (cuts.cut_rows if of_outputs else cuts.cut_columns)(module.layout, start, module.shard.stop)
    module.packed = placeholder(module.layout)
