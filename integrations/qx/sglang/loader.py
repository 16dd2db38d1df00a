"""The model loader that `--quantization qx` selects."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.pooler import Pooler, PoolingType
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.model_loader.loader import BaseModelLoader, DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_lora, get_parallel, get_server_args

from quant_methods.checkpoint.documents import read_json
from quant_methods.errors import CheckpointError
from qx.seams import engine_seams
from qx.serving.loading import Share, load_model, reload_model
from qx.serving.pooling import read_pooling
from qx.serving.support import NAME, refuse_features
from qx.sglang.executors import SglangEngine
from qx.sglang.lora import adapted_modules
from qx.sglang.methods import QxLinearMethod
from qx.sglang.repairs import repair, repair_config

logger = logging.getLogger(__name__)
POOLING_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}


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
        staged = read_json(Path(model_config.model_path, "config.json"))
        repair_config(model_config.hf_text_config, staged, model_config.dtype)
        model = stock.construct_model(model_config=model_config, device_config=device_config)
        algorithm = str(get_server_args().speculative_algorithm).upper()
        lends_embeddings = algorithm not in ("NONE", "NGRAM", "STANDALONE")  # the draft takes the target's weights
        dense = _dense_embeddings(model, lends_embeddings)
        for module in model.modules():
            if isinstance(module, VocabParallelEmbedding) and module.weight not in dense:
                module.quant_method = QxLinearMethod()
        repair(model, staged, model_config.hf_text_config)
        is_whole = get_parallel().pp_group.world_size == get_parallel().moe_ep_size == 1
        share = Share(is_whole, not model_config.is_generation, model_config.is_draft_model and lends_embeddings)
        if share.pools:
            _follow_pooling(model, model_config.model_path)
        with set_default_torch_dtype(model_config.dtype):
            load_model(model, model_config.model_path, model_config.dtype, device, logger, share, SglangEngine())
            stock.postprocess_weights(model, device)
        for module in model.modules():
            if all(getattr(module, name, None) is not None for name in ("logits_processor", "lm_head", "model")):
                module.logits_processor.register_forward_pre_hook(partial(_pass_own_head, module))
        return model.eval()


@engine_seams("sglang")
def reload(
    stock: Callable[..., Any],
    updater: Any,
    model_path: str,
    load_format: Any,
    weight_name_filter: Any = None,
    **kwargs: Any,
) -> Any:
    """SGLang's `update_weights_from_disk`, which gives whether it succeeded, and a message."""
    model, config = updater.get_model(), updater.model_config
    if not hasattr(model, "qx_folder"):
        return stock(updater, model_path, load_format, weight_name_filter, **kwargs)
    try:
        unsupported = {"reloading with adapters": get_lora().enable_lora, "reloading some weights": weight_name_filter}
        refuse_features("SGLang", unsupported)
        with set_default_torch_dtype(config.dtype):
            reload_model(model, model_path)
            DefaultModelLoader.postprocess_weights(model, torch.device(updater.device))
    except (CheckpointError, ValueError) as error:
        return False, str(error)
    config.model_path = model.qx_folder
    return True, f"qx has loaded {model_path}"


def _dense_embeddings(model: Any, are_lent: bool) -> set[torch.Tensor]:
    """The weights of the embeddings and heads that SGLang reads itself: for a draft model, or to adapt them."""
    adapted = () if are_lent else adapted_modules(get_server_args())
    return {
        module.weight
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, VocabParallelEmbedding) and (are_lent or name.rpartition(".")[2] in adapted)
    }


def _follow_pooling(model: Any, folder: str) -> None:
    """SGLang fixes one way to pool for each architecture, whatever the model was trained with."""
    pooling = read_pooling(Path(folder))
    if pooling is None:
        return
    pooler = getattr(model, "pooler", None)
    refuse_features(
        "SGLang",
        {
            f"sentence-transformers' pooling in {type(model).__name__}": not isinstance(pooler, Pooler),
            "sentence-transformers' dense layers": pooling.projects,
        },
    )
    model.pooler.pooling_type = POOLING_TYPES[pooling.mode]
    model.pooler.normalize = pooling.normalizes


def _pass_own_head(owner: Any, _: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gemma 3 builds an untied head, and then computes its logits with the embedding."""
    embedding = getattr(owner.model, "embed_tokens", None)
    return args if embedding is None else tuple(owner.lm_head if value is embedding else value for value in args)
