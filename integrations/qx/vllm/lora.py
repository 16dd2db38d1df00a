"""Adapters on a model with packed experts. vLLM applies an expert's adapter inside its own MoE kernels only."""

from __future__ import annotations

from functools import wraps
from typing import Any

from vllm.config.lora import LoRAConfig
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from qx.serving.support import refuse_expert_adapters


def keep_adapters_off_experts(model: Any, config: LoRAConfig) -> None:
    """Have vLLM wrap every other layer, and refuse an adapter that it would then apply only in part."""
    if not any(isinstance(module, RoutedExperts) for module in model.modules()):
        return
    if config.target_modules is None:
        targets = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, LinearBase)}
        config.target_modules = sorted(
            {*targets, *(model.embedding_modules if config.enable_embedding_modules else ())}
        )
    refuse_expert_adapters("--lora-target-modules", config.target_modules)
    model.has_qx_experts = True


def _checking(load_adapter: Any) -> Any:
    @wraps(load_adapter)
    def checked(manager: WorkerLoRAManager, request: Any) -> Any:
        adapter = load_adapter(manager, request)
        if getattr(manager._adapter_manager.model, "has_qx_experts", False):
            refuse_expert_adapters(f"the adapter {request.lora_name}", adapter.loras)
        return adapter

    return checked


WorkerLoRAManager._load_adapter = _checking(WorkerLoRAManager._load_adapter)
