"""The model loader that `--quantization qx` selects."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from qx.seams import engine_seams
from qx.serving.loading import load_model
from qx.serving.support import NAME
from qx.vllm.executors import VllmEngine, key_compile_cache
from qx.vllm.lora import keep_adapters_off_experts, open_fused_attention, refuse_packed_embedding_adapters
from qx.vllm.methods import QxLinearMethod

logger = init_logger("vllm.qx")  # vLLM shows only loggers under its own name


@register_model_loader(NAME)
class QxModelLoader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        """Staging has done it."""

    @engine_seams("vllm")
    def create_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> Any:
        self.vllm_config = vllm_config
        model = super().create_model(vllm_config, model_config, prefix)
        for module in model.modules():
            # Most models build their embedding without the quantization config.
            if isinstance(module, VocabParallelEmbedding) and not isinstance(module.quant_method, QxLinearMethod):
                module.quant_method, module.use_fused_embedding = QxLinearMethod(), False
                vars(module).pop("process_weights_after_loading", None)
        return model

    @engine_seams("vllm")
    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        parallel = self.vllm_config.parallel_config
        device = torch.device(self.load_config.device or self.vllm_config.device_config.device)
        is_whole = parallel.pipeline_parallel_size == 1 and not parallel.enable_expert_parallel
        kernels = load_model(
            model, model_config.model, model_config.dtype, device, logger, is_whole=is_whole, engine=VllmEngine()
        )
        key_compile_cache(self.vllm_config, kernels)
        if self.vllm_config.lora_config:
            refuse_packed_embedding_adapters(model, self.vllm_config.lora_config)
            open_fused_attention(model)
            keep_adapters_off_experts(model, self.vllm_config.lora_config)
