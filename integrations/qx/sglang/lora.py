"""Hooks that keep SGLang from applying an adapter wrongly or in part. Each wraps the method that it is handed."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import load_adapter_config
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.runtime_context import get_lora, get_server_args

from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.handover import ADAPTER_CONFIG
from qx.fusions import FUSIONS
from qx.seams import engine_seams
from qx.serving.adapters import peft_folder, refuse_changed_copy
from qx.serving.support import refuse_features
from qx.sglang import expert_adapters

# What an adapter's config may ask of PEFT, and SGLang would pass over.
IGNORED_OPTIONS = (
    "rank_pattern",
    "alpha_pattern",
    "target_parameters",
    "alora_invocation_tokens",
    "layer_replication",
    "use_dora",
    "use_bdlora",
    "use_qalora",
)
BASE_REWRITING_INITS = ("pissa", "olora", "corda", "loftq")
# PEFT saves a copy of an adapted embedding or head too.
KNOWN_TENSORS = re.compile(r"\.(lora_[AB]\.weight|lora_embedding_[AB]|(embed_tokens|lm_head)\.base_layer\.weight)$")


def adapted_modules(arguments: Any) -> set[str]:
    """Whether the embedding and the head are open to adapters, by the flag or by the adapters given at the start."""
    targets = list(arguments.lora_target_modules or ())
    if not targets:
        for adapter in get_lora().lora_paths or ():
            stated = (
                load_adapter_config(peft_folder(adapter.lora_path, arguments.model_path)).get("target_modules") or ()
            )
            targets += [stated] if isinstance(stated, str) else stated
    names = {target.rpartition(".")[2] for target in targets}
    return {"embed_tokens", "lm_head"} if "all" in names else names


def convert_gguf(
    initialize: Callable[..., None], config: Any, path: str | None = None, *args: Any, **kwargs: Any
) -> None:
    initialize(config, path and peft_folder(path, get_server_args().model_path), *args, **kwargs)


def read_config(load: Callable[[str], dict[str, Any]], path: str) -> dict[str, Any]:
    file = Path(path, ADAPTER_CONFIG)
    return read_json(file) if file.is_file() else load(path)


@engine_seams("sglang")
def follow_config(initialize: Callable[..., None], adapter: LoRAAdapter, *args: Any, **kwargs: Any) -> None:
    """SGLang takes every adapter for a plain LoRA with one scale, alpha / r."""
    initialize(adapter, *args, **kwargs)
    config, path = adapter.config.hf_config, adapter.config.path
    adapter.qx_experts = {}
    asked = {key: config.get(key) for key in IGNORED_OPTIONS}
    init = config.get("init_lora_weights")
    asked[f"init_lora_weights={init}"] = str(init).lower().startswith(BASE_REWRITING_INITS)
    refuse_features("SGLang", {f"an adapter's {key} ({path})": value for key, value in asked.items()})
    if config.get("use_rslora"):
        adapter.scaling = adapter.config.lora_alpha / math.sqrt(adapter.config.r)


@engine_seams("sglang")
def check_tensor(process: Callable[..., None], adapter: LoRAAdapter, name: str, tensor: Any, *args: Any) -> None:
    """SGLang drops the tensors that it has no place for."""
    if "experts" in name.split("."):
        expert_adapters.keep_factor(adapter, name, tensor)
        return
    refuse_features("SGLang", {f"the tensor {name} of {adapter.config.path}": not KNOWN_TENSORS.search(name)})
    refuse_changed_copy(f"the adapter {adapter.config.path}", name, tensor, adapter.base_model.qx_folder)
    process(adapter, name, tensor, *args)
    is_kept = name in adapter.embedding_layers or any(name in layer.weights for layer in adapter.layers)
    if ".lora_" in name and not is_kept:
        model = type(adapter.base_model).__name__
        raise ValueError(f"the adapter {adapter.config.path} has {name}, which SGLang does not apply in {model}")


@engine_seams("sglang")
def complete_fused_layers(stack: Callable[[LoRAAdapter], None], adapter: LoRAAdapter) -> None:
    """Add zeros for the parts that an adapter leaves alone. SGLang drops the others if it finds no query or gate."""
    expert_adapters.check_pairs(adapter)
    config = adapter.base_hf_config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    heads = {"q_proj": config.num_attention_heads, "k_proj": key_heads, "v_proj": key_heads}
    fused = {tuple(name.split(".")[-2:]) for name, _ in adapter.base_model.named_modules()}
    for layer in adapter.layers:
        for name, tensor in list(layer.weights.items()):
            *path, parent, leaf, factor, suffix = name.split(".")
            parts = next((parts for whole, parts in FUSIONS if leaf in parts and (parent, whole) in fused), ())
            for part in parts:
                rows = heads[part] * head_dim if part in heads and factor == "lora_B" else len(tensor)
                key = ".".join([*path, parent, part, factor, suffix])
                layer.weights.setdefault(key, tensor.new_zeros(rows, tensor.shape[1]))
    stack(adapter)


@engine_seams("sglang")
def wrap_layers(wrap: Callable[[LoRAManager], None], manager: LoRAManager) -> None:
    model = manager.base_model
    modules = dict(model.named_modules(remove_duplicate=False))
    packed = {name.rpartition(".")[2] for name, module in modules.items() if hasattr(module, "qweight")}
    config = model.config
    refuse_features(
        "SGLang",
        {
            **{f"adapters on a packed {n}": n in packed & manager.target_modules for n in ("embed_tokens", "lm_head")},
            "adapters at a tensor-parallel size that pads the attention heads": (
                getattr(config, "original_num_attention_heads", config.num_attention_heads)
                != config.num_attention_heads
            ),
        },
    )
    wanted = getattr(model, "should_apply_lora", lambda name: True)
    model.should_apply_lora = lambda name: not isinstance(modules.get(name), FusedMoE) and wanted(name)
    wrap(manager)
