"""Connecting qx to SGLang, which has no registry for quantization methods or loaders."""

from __future__ import annotations

import json
import pkgutil
from functools import cache
from pathlib import Path
from typing import Any

from sglang.srt.layers.quantization import CPU_QUANTIZATION_METHODS, QUANTIZATION_METHODS
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.server_args import ServerArgs

from qx.serving.drafts import require_draft_block, stage_draft
from qx.serving.models import SGLANG
from qx.serving.pooling import needs_whole_prompts
from qx.serving.staging import is_staged, stage
from qx.serving.support import NAME, mmproj_option, refuse_features
from qx.sglang import expert_adapters, lora
from qx.sglang.loader import choose_loader, reload
from qx.sglang.methods import QxQuantizationConfig

HOOKS: dict[str, Any] = {
    "sglang.srt.model_loader.loader.get_model_loader": choose_loader,
    "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater.update_weights_from_disk": reload,
    "sglang.srt.lora.lora_config.LoRAConfig.__init__": lora.convert_gguf,
    "sglang.srt.lora.lora_config.load_adapter_config": lora.read_config,
    "sglang.srt.lora.lora.LoRAAdapter.__init__": lora.follow_config,
    "sglang.srt.lora.lora.LoRAAdapter._process_weight": lora.check_tensor,
    "sglang.srt.lora.lora.LoRAAdapter._normalize_weights": lora.complete_fused_layers,
    "sglang.srt.lora.lora_manager.LoRAManager.init_lora_modules": lora.wrap_layers,
    "sglang.srt.lora.lora_manager.LoRAManager.prepare_lora_batch": expert_adapters.prepare_batch,
}


@cache
def attach() -> None:
    QUANTIZATION_METHODS[NAME] = CPU_QUANTIZATION_METHODS[NAME] = QxQuantizationConfig
    for target, hook in HOOKS.items():
        pkgutil.resolve_name(target)  # the registry would only log that it is gone
        HookRegistry.register(target, hook, HookType.AROUND)
    HookRegistry.apply_hooks()


def redirect(arguments: ServerArgs) -> None:
    """Point the arguments at a staged model."""
    if is_staged(arguments.model_path):
        return
    refuse_features(
        SGLANG,
        {
            "offloading weights (--cpu-offload-gb, --offload-group-size)": (
                arguments.cpu_offload_gb > 0 or arguments.offload_group_size > 0
            ),
            "expert load balancing": arguments.enable_eplb,
            "data-parallel attention": arguments.attn_dp_size > 1 or arguments.dwdp_size > 1,
            "data-parallel experts": arguments.moe_dp_size > 1,
            f"--moe-a2a-backend {arguments.moe_a2a_backend}": arguments.moe_a2a_backend not in (None, "none"),
            f"--moe-runner-backend {arguments.moe_runner_backend}": arguments.moe_runner_backend != "auto",
            f"--load-format {arguments.load_format}": arguments.load_format not in ("auto", "safetensors", "gguf"),
        },
    )
    own_tokenizer = arguments.tokenizer_path in (None, arguments.model_path)
    extra = arguments.model_loader_extra_config or {}
    staged = stage(
        arguments.model_path,
        engine=SGLANG,
        mmproj_file=mmproj_option(json.loads(extra) if isinstance(extra, str) else extra),
        with_tokenizer=own_tokenizer and not arguments.skip_tokenizer_init,
        revision=arguments.revision,
        cache_dir=arguments.download_dir,
    )
    arguments.model_loader_extra_config = "{}"
    _redirect_draft(arguments, staged.folder)
    if needs_whole_prompts(Path(staged.folder)):  # SGLang would see only the tokens of the last step
        arguments.disable_radix_cache, arguments.chunked_prefill_size = True, -1
    # In a request, a colon names an adapter.
    arguments.served_model_name = arguments.served_model_name or arguments.model_path.replace(":", "/")
    if own_tokenizer:
        arguments.tokenizer_path = staged.tokenizer
    arguments.model_path, arguments.load_format = staged.folder, "auto"


def _redirect_draft(arguments: ServerArgs, target: str) -> None:
    """A packed draft is staged too. A dense one is SGLang's to load, and would else get the target's quantization."""
    algorithm, draft = str(arguments.speculative_algorithm).upper(), arguments.speculative_draft_model_path
    if algorithm in ("NEXTN", "EAGLE") and draft in (None, arguments.model_path):
        require_draft_block(arguments.model_path, target)
        arguments.speculative_draft_model_path = target
    elif draft:
        revision = arguments.speculative_draft_model_revision
        staged = stage_draft(draft, SGLANG, revision=revision, cache_dir=arguments.download_dir)
        arguments.speculative_draft_model_path = staged or draft
        arguments.speculative_draft_model_quantization = NAME if staged else "unquant"
