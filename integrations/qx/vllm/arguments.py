"""Pointing vLLM's arguments at a staged model."""

from __future__ import annotations

from typing import Any

from vllm.config import LoadConfig
from vllm.engine.arg_utils import EngineArgs

import qx.vllm.loader  # noqa: F401  (raises here, in the open, if registering failed)
from qx.serving.drafts import require_draft_block, stage_draft
from qx.serving.models import VLLM
from qx.serving.staging import is_staged, stage
from qx.serving.support import NAME, mmproj_option, refuse_features


def redirect(arguments: EngineArgs) -> None:
    if is_staged(arguments.model):
        return
    refuse_features(
        VLLM,
        {
            "offloading weights (--cpu-offload-gb, --offload-group-size)": (
                arguments.cpu_offload_gb or arguments.offload_group_size
            ),
            "expert load balancing": arguments.enable_eplb,
            f"--load-format {arguments.load_format}": arguments.load_format not in ("auto", "safetensors", "gguf"),
            "online quantization": arguments.quantization_config,
        },
    )
    hub_options = {"token": arguments.hf_token, "cache_dir": arguments.download_dir}
    own_tokenizer = arguments.tokenizer in (None, arguments.model)
    staged = stage(
        arguments.model,
        engine=VLLM,
        with_tokenizer=own_tokenizer and not arguments.skip_tokenizer_init,
        mmproj_file=False if arguments.language_model_only else mmproj_option(arguments.model_loader_extra_config),
        revision=arguments.revision,
        **hub_options,
    )
    _redirect_draft(arguments, staged.folder, hub_options)
    arguments.served_model_name = arguments.served_model_name or arguments.model
    if own_tokenizer:
        arguments.tokenizer = staged.tokenizer
    arguments.model, arguments.load_format = staged.folder, NAME


def _redirect_draft(arguments: EngineArgs, target: str, hub_options: dict[str, Any]) -> None:
    """A packed draft is staged too. A dense one, such as an EAGLE head, is vLLM's to load."""
    settings = {key.replace("-", "_"): value for key, value in (arguments.speculative_config or {}).items()}
    method, draft = arguments.spec_method or settings.get("method"), arguments.spec_model or settings.get("model")
    refuse_features(
        VLLM,
        {
            "a draft in a subfolder: name it as the draft's model": settings.get("subfolder"),
            "draft_lm_head_quantization": settings.get("draft_lm_head_quantization"),
        },
    )
    if draft in (None, arguments.model) and str(method).endswith("mtp"):
        require_draft_block(arguments.model, target)
        staged: str | None = target
    elif draft in (None, "ngram", "[ngram]"):
        return
    else:
        staged = stage_draft(draft, VLLM, revision=settings.get("revision"), **hub_options)
    if staged:
        settings |= {"model": staged, "quantization": NAME}
        arguments.spec_model = None
    else:
        settings.setdefault("draft_load_config", LoadConfig(download_dir=arguments.download_dir))
    arguments.speculative_config = settings
