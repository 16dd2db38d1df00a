"""The model loader that `--quantization qx` selects."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.utils import weights_already_processed
from vllm.utils.torch_utils import set_default_torch_dtype

from quant_methods.families.names import leaf
from qx.seams import engine_seams
from qx.serving.loading import Share, load_model, reload_model
from qx.serving.support import NAME
from qx.vllm.executors import VllmEngine, key_compile_cache
from qx.vllm.methods import QxLinearMethod
from qx.vllm.repairs import repair

logger = init_logger("vllm.qx")  # vLLM shows only loggers under its own name


@register_model_loader(NAME)
class QxModelLoader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        """Staging has done it."""

    @engine_seams("vllm")
    def create_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> Any:
        self.vllm_config = vllm_config
        model = super().create_model(vllm_config, model_config, prefix)
        dense = _dense_embeddings(model, vllm_config, model_config)
        for module in model.modules():
            if isinstance(module, VocabParallelEmbedding) and module.weight not in dense:
                module.quant_method, module.use_fused_embedding = QxLinearMethod(), False
                vars(module).pop("process_weights_after_loading", None)
        repair(model, model_config.hf_text_config)
        return model

    @engine_seams("vllm")
    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        parallel = self.vllm_config.parallel_config
        device = torch.device(self.load_config.device or self.vllm_config.device_config.device)
        is_whole = parallel.pipeline_parallel_size == 1 and not parallel.enable_expert_parallel
        share = Share(is_whole, model_config.runner_type == "pooling", _is_drafter(self.vllm_config, model_config))
        kernels = load_model(model, model_config.model, model_config.dtype, device, logger, share, VllmEngine())
        key_compile_cache(self.vllm_config, kernels)
        if self.vllm_config.lora_config and model_config.runner_type != "draft":
            from qx.vllm import lora

            lora.prepare(model, self.vllm_config)

    @engine_seams("vllm")
    def reload_model(self, vllm_config: VllmConfig, model_config: ModelConfig, model: Any, **_: Any) -> None:
        """From disk, for an update or after a sleep of level 2. vLLM has put any new path in the config."""
        try:
            reload_model(model, model_config.model)
        finally:
            model_config.model = model.qx_folder
        with weights_already_processed(), set_default_torch_dtype(model_config.dtype):
            finalize_model_weights(model)


def _is_drafter(vllm_config: VllmConfig, model_config: ModelConfig) -> bool:
    """A draft that is a whole model gets a config of its own."""
    return model_config.runner_type == "draft" and vllm_config.model_config is not model_config


def _dense_embeddings(model: Any, vllm_config: VllmConfig, model_config: ModelConfig) -> set[torch.Tensor]:
    """The weights of the embeddings and heads that vLLM adapts, or is about to replace by the target model's."""
    layers = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, VocabParallelEmbedding)
    }
    if _is_drafter(vllm_config, model_config):
        return {layer.weight for layer in layers.values()}
    lora, adapted = vllm_config.lora_config, ()
    if lora and model_config.runner_type != "draft":
        adapted = lora.target_modules or (model.embedding_modules if lora.enable_embedding_modules else ())
    # One that is also torch's keeps transformers' own forward, which reads the weight.
    kept = [each for name, each in layers.items() if leaf(name) in adapted or isinstance(each, torch.nn.Embedding)]
    return {layer.weight for layer in kept}
