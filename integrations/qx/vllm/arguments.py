"""Pointing vLLM's arguments at a staged model."""

from __future__ import annotations

from vllm.engine.arg_utils import EngineArgs

import qx.vllm.loader  # noqa: F401  (raises here, in the open, if registering failed)
from qx.serving.staging import is_staged, stage
from qx.serving.support import NAME, refuse_features


def redirect(arguments: EngineArgs) -> None:
    if is_staged(arguments.model):
        return
    refuse_features(
        "vLLM",
        {
            "speculative decoding": arguments.speculative_config or arguments.spec_method or arguments.spec_model,
            "offloading weights (--cpu-offload-gb, --offload-group-size)": (
                arguments.cpu_offload_gb or arguments.offload_group_size
            ),
            "expert load balancing": arguments.enable_eplb,
            f"--load-format {arguments.load_format}": arguments.load_format not in ("auto", "safetensors", "gguf"),
            "online quantization": arguments.quantization_config,
        },
    )
    hub_options = {"revision": arguments.revision, "token": arguments.hf_token, "cache_dir": arguments.download_dir}
    own_tokenizer = arguments.tokenizer in (None, arguments.model)
    staged = stage(arguments.model, with_tokenizer=own_tokenizer and not arguments.skip_tokenizer_init, **hub_options)
    arguments.served_model_name = arguments.served_model_name or arguments.model
    if own_tokenizer:
        arguments.tokenizer = staged.tokenizer
    arguments.model, arguments.load_format = staged.folder, NAME
