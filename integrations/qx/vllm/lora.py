"""Has vLLM apply an adapter whole, or not at all."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from vllm.config import VllmConfig
from vllm.config.lora import LoRAConfig
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.models.utils import is_pp_missing_parameter
from vllm.model_executor.utils import get_packed_modules_mapping

from quant_methods.checkpoint.handover import ADAPTER_CONFIG, checked_adapter_folder
from qx.seams import engine_seams, wrap
from qx.serving.adapters import peft_folder, refuse_changed_copy
from qx.serving.support import refuse_expert_adapters, refuse_features
from qx.vllm.expert_adapters import complete_experts, open_experts
from qx.vllm.methods import may_wait_for_device


def _open_fused_attention(model: Any) -> None:
    """The Transformers backend leaves out a projection that the architecture itself fuses, such as Phi-3's."""
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, QKVParallelLinear)}
    model.packed_modules_mapping = {name: [name] for name in names} | get_packed_modules_mapping(model)


def prepare(model: Any, vllm_config: VllmConfig) -> None:
    check_adapters()
    _open_fused_attention(model)
    experts = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    if not experts:
        return
    model.qx_expert_obstacle = _expert_obstacle(experts, vllm_config)
    if model.qx_expert_obstacle:
        _keep_adapters_off_experts(model, vllm_config.lora_config)
    else:
        open_experts(model)


def _expert_obstacle(experts: list[Any], vllm_config: VllmConfig) -> str | None:
    """Why these experts cannot be adapted."""
    lora, methods = vllm_config.lora_config, [layer.quant_method for layer in experts]
    obstacles = {
        "of this architecture": not all(method.takes_adapters for method in methods),
        "without --enforce-eager": not may_wait_for_device(vllm_config),
        "that run on vLLM's own kernels": not all(layer.qx_down for layer in experts),
        "under data parallelism": vllm_config.parallel_config.data_parallel_size > 1,
        "with sharded or shared factors": lora.fully_sharded_loras or lora.enable_moe_shared_loras,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def _keep_adapters_off_experts(model: Any, config: LoRAConfig) -> None:
    """Have vLLM wrap every other layer."""
    if config.target_modules is None:
        targets = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, LinearBase)}
        config.target_modules = sorted(
            {*targets, *(model.embedding_modules if config.enable_embedding_modules else ())}
        )
    refuse_expert_adapters("--lora-target-modules", config.target_modules, model.qx_expert_obstacle)


@cache
def check_adapters() -> None:
    wrap(WorkerLoRAManager, "_load_adapter", _check_adapter)


def _check_adapter(load: Callable[..., Any], worker: WorkerLoRAManager, request: Any) -> Any:
    with engine_seams("vllm"):
        manager = worker._adapter_manager
        folder = getattr(manager.model, "qx_folder", None)
    if folder:
        request = _with_checked_config(request, folder)
    adapter = load(worker, request)
    with engine_seams("vllm"):
        if folder:
            origin = f"the adapter {request.lora_path}"
            _refuse_unplaced(origin, adapter, manager)
            complete_experts(adapter, manager)
            if any(name.endswith(("embed_tokens", "lm_head")) for name in adapter.loras):
                for name, tensor in _saved_tensors(request.lora_path).items():
                    refuse_changed_copy(origin, name, tensor, folder)
    return adapter


def _with_checked_config(request: Any, model_folder: str) -> Any:
    folder = Path(peft_folder(request.lora_path, model_folder)).expanduser()
    if not (folder / ADAPTER_CONFIG).is_file():  # it is on the Hub, or the request holds its tensors
        return request
    checked = copy.copy(request)
    checked.lora_path = str(checked_adapter_folder(folder))
    return checked


def _saved_tensors(path: str) -> dict[str, Tensor]:
    file = Path(get_adapter_absolute_path(path), "adapter_model.safetensors")
    refuse_features("vLLM", {f"a pickled adapter on an embedding or head ({path})": not file.is_file()})
    return load_file(file)


def _refuse_unplaced(origin: str, adapter: Any, manager: Any) -> None:
    """vLLM passes over the parts of an adapter whose layers it has not wrapped."""
    if obstacle := getattr(manager.model, "qx_expert_obstacle", None):
        refuse_expert_adapters(origin, adapter.loras, obstacle)
    wrapped = chain(manager.modules, *manager.packed_modules.values())
    placed = {id(manager._get_lora_layer_weights(adapter, name)) for name in wrapped}
    for name, weights in adapter.loras.items():
        if id(weights) not in placed and not is_pp_missing_parameter(f"{name}.", manager.model):
            raise ValueError(
                f"{origin} targets {name}, where vLLM would not apply it. "
                "See --lora-target-modules and, for an embedding or head, --enable-lora-embedding-modules"
            )
