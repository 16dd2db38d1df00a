"""Where vLLM builds a model otherwise than its config says, and one setting puts that right."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


def _stated_epsilon(module: Any, config: Any) -> None:
    if isinstance(module, RMSNorm):
        module.variance_epsilon = config.rms_norm_eps


def _embedding_as_head(module: Any, config: Any) -> None:
    """The model takes an embedding without a `weight` for an adapter's wrapper, and looks inside."""
    if isinstance(module, VocabParallelEmbedding):
        vars(module)["base_layer"] = module


REPAIRS: dict[str, Callable[[Any, Any], None]] = {
    "cohere": _embedding_as_head,
    "cohere2": _embedding_as_head,
    "cohere2_moe": _embedding_as_head,
    "gpt_oss": _stated_epsilon,
}


def repair(model: Any, text_config: Any) -> None:
    if change := REPAIRS.get(text_config.model_type):
        for module in model.modules():
            change(module, text_config)
