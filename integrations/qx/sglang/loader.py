"""The model loader that `--quantization qx` selects."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.model_loader.loader import BaseModelLoader, DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_parallel

from qx.seams import engine_seams
from qx.serving.loading import load_model
from qx.serving.support import NAME
from qx.sglang.executors import SglangEngine
from qx.sglang.methods import QxLinearMethod

logger = logging.getLogger(__name__)


def choose_loader(stock: Callable[..., Any], load_config: LoadConfig, model_config: ModelConfig | None = None) -> Any:
    if model_config is not None and model_config.quantization == NAME:
        return QxModelLoader(load_config)
    return stock(load_config, model_config)


class QxModelLoader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        """Staging has done it."""

    @engine_seams("sglang")
    def load_model(self, *, model_config: ModelConfig, device_config: DeviceConfig) -> torch.nn.Module:
        stock, device = DefaultModelLoader(self.load_config), torch.device(device_config.device)
        model = stock.construct_model(model_config=model_config, device_config=device_config)
        for module in model.modules():
            if isinstance(module, VocabParallelEmbedding):  # many models build it without the quantization config
                module.quant_method = QxLinearMethod()
        is_whole = get_parallel().pp_group.world_size == get_parallel().moe_ep_size == 1
        with set_default_torch_dtype(model_config.dtype):
            load_model(
                model,
                model_config.model_path,
                model_config.dtype,
                device,
                logger,
                is_whole=is_whole,
                engine=SglangEngine(),
            )
            stock.postprocess_weights(model, device)
        for module in model.modules():
            if all(hasattr(module, name) for name in ("logits_processor", "lm_head", "model")):
                module.logits_processor.register_forward_pre_hook(partial(_pass_own_head, module))
        return model.eval()


def _pass_own_head(owner: Any, _: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gemma 3 builds an untied head, and then computes its logits with the embedding."""
    embedding = getattr(owner.model, "embed_tokens", None)
    return args if embedding is None else tuple(owner.lm_head if value is embedding else value for value in args)
