"""GPT-2 and gpt-oss."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, Fused, Tensor
from quant_methods.families.transforms import ByGroup, Conv1D, Transpose


def inner_width(config: Config) -> int:
    return config.get("intermediate_size") or 4 * config["hidden_size"]


def _gpt2_layer(config: Config, index: int) -> Entries:
    width, inner = config["hidden_size"], inner_width(config)
    return [
        *parts.norms(config, {"attn_norm": "ln_1", "ffn_norm": "ln_2"}, bias=True),
        *parts.weight("attn_qkv", "attn.c_attn", (3 * width, width), True, [Conv1D()]),
        *parts.weight("attn_output", "attn.c_proj", (width, width), True, [Conv1D()]),
        *parts.weight("ffn_up", "mlp.c_fc", (inner, width), True, [Conv1D()]),
        *parts.weight("ffn_down", "mlp.c_proj", (width, inner), True, [Conv1D()]),
    ]


GPT2_TENSORS = parts.Decoder(
    _gpt2_layer,
    norm_bias=True,
    embedding="transformer.wte",
    layers="transformer.h",
    norm="transformer.ln_f",
    extra=lambda config: parts.positions(config, "transformer.wpe"),
)
GPT2 = Family(
    "gpt2",
    "gpt2",
    "GPT2LMHeadModel",
    keys=[
        *keys.SIZES,
        keys.EvenHeads(),
        Key("feed_forward_length", "intermediate_size", default=inner_width, writes_default=True),
        Key("attention.layer_norm_epsilon", "layer_norm_epsilon", float),
        Fixed("activation_function", "gelu_new"),
    ],
    tensors=GPT2_TENSORS,
    renames={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    },
    checks_safetensors_with=(),
)


def _alternating_experts(config: Config) -> Entries:
    """transformers alternates the outputs of gate and up, and keeps all experts' biases together."""
    count, inner, width = config["num_experts"], config["intermediate_size"], config["hidden_size"]
    alternating, kinds = ByGroup(inner, (1, 1)), ("gate", "up")
    matrices = [Tensor(f"ffn_{kind}_exps.weight", f"{{}}.{kind}_proj.weight", (count, inner, width)) for kind in kinds]
    biases = [Tensor(f"ffn_{kind}_exps.bias", "", (count, inner), [Transpose()]) for kind in kinds]
    entries: Entries = [
        Fused(matrices, name="{}.gate_up_proj.weight", in_model=True, order=alternating),
        Fused(biases, name="gate_up_proj_bias", in_model=True, order=alternating, via=[Transpose()]),
        Tensor("ffn_down_exps.weight", "{}.down_proj.weight", (count, width, inner)),
        Tensor("ffn_down_exps.bias", "down_proj_bias", (count, width)),
    ]
    return [entry.within("", "mlp.experts.") for entry in entries]


def _gpt_oss_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS_AS_NAMED),
        *parts.attention(config),
        Tensor("attn_sinks.weight", "self_attn.sinks", (config["num_attention_heads"],)),
        *parts.router(config, "mlp.router", bias=True),
        *_alternating_experts(config),
    ]


GPT_OSS = Family(
    "gpt-oss",
    "gpt_oss",
    "GptOssForCausalLM",
    keys=[
        *(*keys.DECODER, keys.ATTENTION_BIAS, keys.SlidingLayers(2), keys.EXPERTS),
        Rope(truncates=False),  # as in the published models, whose files are older than the key
        keys.EXPERTS_AS_WIDE_AS_MLP,
        *(Fixed("swiglu_alpha", 1.702), Fixed("swiglu_limit", 7.0)),
    ],
    tensors=parts.Decoder(_gpt_oss_layer),
    renames={"num_experts": "num_local_experts"},
)
