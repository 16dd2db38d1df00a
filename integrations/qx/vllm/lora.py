"""Where adapters cannot go: vLLM adapts experts inside its own kernels only, and embeddings only if dense."""

from __future__ import annotations

import copy
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from vllm.config.lora import LoRAConfig
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import is_pp_missing_parameter
from vllm.model_executor.utils import get_packed_modules_mapping

from quant_methods.checkpoint.handover import ADAPTER_CONFIG, checked_adapter_folder
from qx.seams import engine_seams, wrap
from qx.serving.adapters import refuse_changed_copy
from qx.serving.support import refuse_expert_adapters, refuse_features


def refuse_packed_embedding_adapters(model: Any, config: LoRAConfig) -> None:
    enabled = config.target_modules or (model.embedding_modules if config.enable_embedding_modules else ())
    packed = {
        name.rpartition(".")[2]
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, VocabParallelEmbedding) and hasattr(module, "qweight")
    }
    refuse_features("vLLM", {f"adapters on a packed {name}": name in enabled for name in sorted(packed)})


def open_fused_attention(model: Any) -> None:
    """The Transformers backend leaves out a projection that the architecture itself fuses, such as Phi-3's."""
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, QKVParallelLinear)}
    model.packed_modules_mapping = {name: [name] for name in names} | get_packed_modules_mapping(model)


def keep_adapters_off_experts(model: Any, config: LoRAConfig) -> None:
    """Have vLLM wrap every other layer."""
    if not any(isinstance(module, RoutedExperts) for module in model.modules()):
        return
    if config.target_modules is None:
        targets = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, LinearBase)}
        config.target_modules = sorted(
            {*targets, *(model.embedding_modules if config.enable_embedding_modules else ())}
        )
    refuse_expert_adapters("--lora-target-modules", config.target_modules)


def _check_adapter(load: Callable[..., Any], worker: WorkerLoRAManager, request: Any) -> Any:
    with engine_seams("vllm"):
        manager = worker._adapter_manager
        folder = getattr(manager.model, "qx_folder", None)
    adapter = load(worker, _with_checked_config(request) if folder else request)
    with engine_seams("vllm"):
        if folder:
            origin = f"the adapter {request.lora_path}"
            _refuse_unplaced(origin, adapter, manager)
            if any(name.endswith(("embed_tokens", "lm_head")) for name in adapter.loras):
                for name, tensor in _saved_tensors(request.lora_path).items():
                    refuse_changed_copy(origin, name, tensor, folder)
    return adapter


def _with_checked_config(request: Any) -> Any:
    folder = Path(request.lora_path).expanduser()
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
    refuse_expert_adapters(origin, adapter.loras)
    wrapped = chain(manager.modules, *manager.packed_modules.values())
    placed = {id(manager._get_lora_layer_weights(adapter, name)) for name in wrapped}
    for name, weights in adapter.loras.items():
        if id(weights) not in placed and not is_pp_missing_parameter(f"{name}.", manager.model):
            raise ValueError(
                f"{origin} targets {name}, where vLLM would not apply it. "
                "See --lora-target-modules and, for a dense embedding or head, --enable-lora-embedding-modules"
            )


wrap(WorkerLoRAManager, "_load_adapter", _check_adapter)
