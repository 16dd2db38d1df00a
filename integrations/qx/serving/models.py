"""What the engines need to know about a model type, and which of them computes it as transformers does.

A GGUF file's config is qx's work, and an engine that misreads it gives wrong numbers without a word. So an engine gets
such a model only if `make test-servers-sweep` has compared it there. A safetensors checkpoint brings its own config.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from quant_methods.checkpoint.contents import QX_FORMAT, Checkpoint
from quant_methods.errors import CheckpointError
from qx.serving import configs
from qx.serving.configs import Config, text_section

VLLM, SGLANG = "vLLM", "SGLang"
BOTH = (VLLM, SGLANG)


@dataclass(frozen=True)
class Served:
    engines: tuple[str, ...] = BOTH  # those that take it from GGUF
    # What the published configs state and the engines read, but transformers takes for granted.
    implied: Callable[[Config], Config] = lambda config: {}
    names: Mapping[str, str] = field(default_factory=dict)  # parts of transformers' names, and the published ones
    tower: Mapping[str, Any] = field(default_factory=dict)  # as `implied`, for the config of the vision tower
    inputs_first: bool = False  # the published stacks of experts are [experts, in, out], and transformers' are not


_EVERYWHERE = (
    *("arcee", "cohere", "cohere2", "dots1", "ernie4_5", "gemma", "gemma2", "gemma3_text", "glm4"),
    *("glm4_moe", "gpt2", "gpt_bigcode", "gpt_neox", "granite", "jais2", "llama", "mellum", "minicpm3", "mistral"),
    *("mixtral", "olmo2", "olmo3", "olmoe", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "seed_oss"),
    *("smollm3", "starcoder2"),
)
_IN_VLLM = (
    *("bloom", "exaone", "exaone4", "falcon", "falcon_h1", "glm", "hunyuan_v1_dense", "hunyuan_v1_moe", "llama4_text"),
    *("mamba2", "mistral4", "nemotron", "olmo", "phi", "stablelm"),
)
_GRANITE = {
    "moe.experts.gate_up_proj": "moe.input_linear.weight",
    "moe.experts.down_proj": "moe.output_linear.weight",
    "moe.router.weight": "moe.router.layer.weight",
}
_NUMBERED = {".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."}
_LAGUNA = {"shared_experts.": "shared_expert.", "gate.e_score_correction_bias": "experts.e_score_correction_bias"}
_HY_V3 = {"mlp.e_score_correction_bias": "mlp.expert_bias", "shared_experts.": "shared_mlp."}

# By the language model's type. An image model needs an entry for its own type too.
SERVED = {
    **dict.fromkeys(_EVERYWHERE, Served()),
    **dict.fromkeys(_IN_VLLM, Served((VLLM,))),
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid"), Served(names=_GRANITE)),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), Served(implied=configs.delta_hybrid)),
    "afmoe": Served((VLLM,), configs.afmoe),
    "cohere2_moe": Served((VLLM,)),
    "deepseek_v2": Served(implied=lambda config: {"moe_layer_freq": 1, "scoring_func": "softmax"}),
    "deepseek_v3": Served(implied=configs.deepseek_v3),
    "deepseek_v32": Served((), configs.deepseek_v3),
    "ernie4_5_moe": Served(names={"gate.moe_statics.": "moe_statics."}),
    "exaone_moe": Served((VLLM,), names={"mlp.gate.e_score_correction_bias": "mlp.e_score_correction_bias"}),
    "gemma4_text": Served(tower={"default_output_length": 280}),
    "glm_moe_dsa": Served((), configs.deepseek_v3),
    "gpt_oss": Served(implied=configs.gpt_oss),
    "hy_v3": Served(implied=configs.hy_v3, names=_HY_V3),
    "laguna": Served((SGLANG,), names=_LAGUNA),
    "lfm2": Served(implied=configs.lfm2),
    "lfm2_moe": Served(names=_NUMBERED),
    "minimax_m2": Served(implied=configs.minimax_m2),
    "ministral3": Served(implied=configs.ministral3),
    "nemotron_h": Served(implied=configs.nemotron_h),
    "qwen3_vl_moe_text": Served((), inputs_first=True),
    # Encoders.
    "bert": Served(implied=lambda config: {"position_embedding_type": "absolute"}),
    **dict.fromkeys(("eurobert", "modernbert"), Served((VLLM,))),
    # Image models.
    **dict.fromkeys(("idefics3", "mistral3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Served()),
    **dict.fromkeys(("gemma3", "gemma4", "qwen2_vl", "qwen2_5_vl"), Served((VLLM,))),
}


def served(config: Config) -> Served:
    """The entry of a config's language model."""
    return SERVED.get(text_section(config).get("model_type", ""), Served(()))


def engine_config(checkpoint: Checkpoint) -> Config:
    """The config that the engines are shown."""
    config, entry = configs.dense_config(checkpoint), served(checkpoint.config)
    text = text_section(config)
    with suppress(KeyError):  # a published config may spell these sizes otherwise, and then lacks nothing
        text.update(entry.implied(text) | text)
    if entry.tower and config.get("vision_config"):
        config["vision_config"] = {**entry.tower, **config["vision_config"]}
    return config


def is_from_gguf(checkpoint: Checkpoint) -> bool:
    """Also after it has been saved as safetensors."""
    return checkpoint.quantization == QX_FORMAT


def check_served(engine: str, model: str, checkpoint: Checkpoint) -> None:
    config: dict[str, Any] = checkpoint.config
    model_type = config.get("model_type", "")
    if is_from_gguf(checkpoint) and engine not in SERVED.get(model_type, Served(())).engines:
        advice = ". For text alone, pass --model-loader-extra-config '{\"mmproj_file\": false}'"
        raise CheckpointError(
            f"{model} is a {model_type} model from GGUF, which qx does not serve in {engine}"
            + (advice if "vision_config" in config else "")
        )
    if engine == SGLANG:
        _check_in_sglang(model, checkpoint)


def _check_in_sglang(model: str, checkpoint: Checkpoint) -> None:
    text = text_section(checkpoint.config)
    if is_from_gguf(checkpoint) and text.get("use_bidirectional_attention") is True:
        raise CheckpointError(f"{model} is an EmbeddingGemma from GGUF, which qx does not serve in SGLang")
    if is_from_gguf(checkpoint) and checkpoint.config.get("model_type") == "mistral3":
        is_usual = checkpoint.config["vision_config"].get("hidden_act") == "silu"
        if not is_usual or checkpoint.config.get("multimodal_projector_bias"):
            raise CheckpointError(f"{model}: SGLang takes Mistral's tower only with SiLU, and no bias in the projector")
    kinds = text.get("layer_types")
    if kinds and served(checkpoint.config).implied is configs.delta_hybrid:
        full = [index + 1 for index, kind in enumerate(kinds) if kind == "full_attention"]
        if not full or full != list(range(full[0], len(kinds) + 1, full[0])):
            raise CheckpointError(f"{model}: SGLang needs the layer_types to have full attention at one interval")
