"""Where adapters cannot go: vLLM adapts experts inside its own kernels only, and embeddings only if dense."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vllm.config.lora import LoRAConfig
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from qx.seams import engine_seams, wrap
from qx.serving.support import refuse_expert_adapters, refuse_features


def refuse_packed_embedding_adapters(model: Any, config: LoRAConfig) -> None:
    enabled = config.target_modules or (model.embedding_modules if config.enable_embedding_modules else ())
    packed = {
        name.rpartition(".")[2]
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, VocabParallelEmbedding) and hasattr(module, "qweight")
    }
    refuse_features("vLLM", {f"adapters on a packed {name}": name in enabled for name in sorted(packed)})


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


def _check_adapter(load: Callable[..., Any], manager: WorkerLoRAManager, request: Any) -> Any:
    adapter = load(manager, request)
    with engine_seams("vllm"):
        if getattr(manager._adapter_manager.model, "has_qx_experts", False):
            refuse_expert_adapters(f"the adapter {request.lora_path}", adapter.loras)
    return adapter


wrap(WorkerLoRAManager, "_load_adapter", _check_adapter)
