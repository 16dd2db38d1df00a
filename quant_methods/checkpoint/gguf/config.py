"""A GGUF model's metadata as the config.json of the same model in transformers."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

from quant_methods.checkpoint.contents import MAX_EXPERTS, MAX_LAYERS
from quant_methods.checkpoint.gguf.header import Header
from quant_methods.checkpoint.gguf.rope import rope_base, rope_parameters
from quant_methods.errors import CheckpointError

Config = dict[str, Any]

MODEL_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
# Keys under the architecture's name that change no logit: whatever their value, or at the values listed.
IRRELEVANT_KEYS = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "attention.layer_norm_epsilon")
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_norm": (True,),
    "rope.scaling.yarn_ext_factor": (1,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
# llama.cpp rotates activations to match the weights of a file that has these.
ROTATION_PREFIX = "prism."


def model_config(header: Header) -> Config:
    """Everything but the token ids. A key that bears on the numbers and is not understood is refused."""
    model = _Model(header, read_architecture(header))
    config = _BUILDERS[model.architecture](model)
    model.refuse_unread_keys()
    return {
        "architectures": [MODEL_CLASSES[config["model_type"]]],
        "dtype": "bfloat16",
        "vocab_size": model.vocab_size(),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **config,
    }


def read_architecture(header: Header, kind: str = "model") -> str:
    """llama.cpp's name for the architecture of a file of this `general.type`."""
    architecture = header.metadata.text("general.architecture")
    found = header.metadata.text("general.type", "model")
    if architecture == "clip" or found in ("mmproj", "clip-vision", "projector"):
        raise CheckpointError(f"{header.path} is a multimodal projector; qx runs the language model's GGUF file only")
    if found != kind:
        raise CheckpointError(f"{header.path} is not a GGUF {kind}: its general.type is {found[:80]!r}")
    if architecture not in _BUILDERS:
        raise CheckpointError(
            f"{header.path} has the architecture {architecture[:80]!r}, which qx has not been tested on. "
            f"It reads GGUF files of {', '.join(_BUILDERS)}"
        )
    return architecture


class _Model:
    """The header, with keys relative to the architecture's name."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.header = header
        self.metadata = header.metadata
        self.architecture = architecture
        self.layers = self.integer("block_count", maximum=MAX_LAYERS)

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def integer(self, name: str, default: int | None = None, **bounds: int) -> int:
        return self.metadata.integer(self.key(name), default, **bounds)

    def number(self, name: str, default: float | None = None) -> float:
        return self.metadata.number(self.key(name), default)

    def require(self, name: str, value: int, reason: str) -> None:
        if self.integer(name, value) != value:
            raise self.metadata.error(self.key(name), f"must be {value}, {reason}")

    def window(self, default: int = 0) -> int | None:
        return self.integer("attention.sliding_window", default, minimum=0) or None

    def has_bias(self, *stems: str) -> bool:
        return any(f"blk.0.{stem}.bias" in self.header.tensors for stem in stems)

    def vocab_size(self) -> int:
        if (embedding := self.header.tensors.get("token_embd.weight")) is None:
            raise CheckpointError(f"{self.header.path} has no tensor token_embd.weight")
        return embedding.shape[0]

    def refuse_unread_keys(self) -> None:
        for key, value in self.metadata.items():
            if key in self.metadata.consulted or not key.startswith((self.key(""), ROTATION_PREFIX)):
                continue
            name = key.removeprefix(self.key(""))
            if name not in IRRELEVANT_KEYS and value not in NEUTRAL_VALUES.get(name, ()):
                raise self.metadata.error(key, "qx does not apply this setting, and it may change the model's output")


def _decoder(model: _Model, model_type: str) -> Config:
    """What all the architectures but GPT-2 share."""
    width = model.integer("embedding_length")
    heads = model.integer("attention.head_count", maximum=width)
    kv_heads = model.integer("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise model.metadata.error(model.key("attention.head_count_kv"), f"must divide the {heads} heads")
    head_dim = model.integer("attention.key_length", width // heads)
    model.require("attention.value_length", head_dim, "the length of a key")
    if model_type != "phi3":
        model.require("rope.dimension_count", head_dim, "the length of a key")
    rotary_dim = model.integer("rope.dimension_count", head_dim, maximum=head_dim)
    if rotary_dim % 2:
        raise CheckpointError(f"{model.header.path}: heads of {rotary_dim} rotary channels cannot be rotated in pairs")
    context = model.integer("context_length")
    return {
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": model.integer("feed_forward_length"),
        "num_hidden_layers": model.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": context,
        "rms_norm_eps": model.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(model.header, model.architecture, rotary_dim, context),
    }


def _attention_bias(model: _Model) -> Config:
    return {"attention_bias": model.has_bias("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output")}


def _routing(model: _Model, count_key: str) -> Config:
    experts = model.integer("expert_count", maximum=MAX_EXPERTS // model.layers)
    return {count_key: experts, "num_experts_per_tok": model.integer("expert_used_count", maximum=experts)}


def _llama(model: _Model) -> Config:
    """llama.cpp files Mistral and Mixtral under Llama."""
    window = {"sliding_window": model.window()}
    if model.integer("expert_count", 0, minimum=0):
        return _decoder(model, "mixtral") | _routing(model, "num_local_experts") | window
    if model.window():
        return _decoder(model, "mistral") | window
    mlp_bias = model.has_bias("ffn_gate", "ffn_up", "ffn_down")
    return _decoder(model, "llama") | _attention_bias(model) | {"mlp_bias": mlp_bias}


def _qwen2(model: _Model) -> Config:
    return _decoder(model, "qwen2")


def _qwen3(model: _Model) -> Config:
    return _decoder(model, "qwen3") | _attention_bias(model)


def _qwen3_moe(model: _Model) -> Config:
    config = _decoder(model, "qwen3_moe") | _attention_bias(model) | _routing(model, "num_experts")
    width = model.integer("expert_feed_forward_length", config["intermediate_size"] // config["num_experts_per_tok"])
    return config | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _gemma(model: _Model, model_type: str, layers_of_27b: int, window: int | None, period: int) -> Config:
    config = _decoder(model, model_type)
    del config["hidden_act"]
    # The file does not hold the query scale. Only the 27B models depart from the head size, so llama.cpp counts layers.
    is_27b = model.layers == layers_of_27b
    query_scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    pattern = "attention.sliding_window_pattern"
    if isinstance(model.metadata.get(model.key(pattern)), array):
        slides = list(model.metadata.numbers(model.key(pattern), model.layers))
    else:
        period = model.integer(pattern, period)
        slides = [(layer + 1) % period for layer in range(model.layers)]
    return config | {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": query_scalar,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and slide else "full_attention" for slide in slides],
    }


def _gemma2(model: _Model) -> Config:
    config = _gemma(model, "gemma2", layers_of_27b=46, window=model.window(4096), period=2)
    return config | {
        "attn_logit_softcapping": model.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": model.number("final_logit_softcapping", 30) or None,
    }


def _gemma3(model: _Model) -> Config:
    config = _gemma(model, "gemma3_text", layers_of_27b=62, window=model.window(), period=6)
    local = {"rope_type": "default", "rope_theta": rope_base(model.header, model.key("rope.freq_base_swa"), 10_000.0)}
    return config | {
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": model.number("final_logit_softcapping", 0) or None,
    }


def _phi3(model: _Model) -> Config:
    config = _decoder(model, "phi3")
    head_dim, context = config["head_dim"], config["max_position_embeddings"]
    rotary_dim = model.integer("rope.dimension_count", head_dim)
    fraction = rotary_dim / head_dim
    # transformers rounds `head_dim * fraction` down.
    fraction = fraction if int(head_dim * fraction) == rotary_dim else (rotary_dim + 0.5) / head_dim
    config["rope_parameters"]["partial_rotary_factor"] = fraction
    original_context = model.integer("rope.scaling.original_context_length", context, minimum=0) or context
    return config | {"original_max_position_embeddings": original_context, "sliding_window": model.window()}


def _gpt2(model: _Model) -> Config:
    width, heads = model.integer("embedding_length"), model.integer("attention.head_count")
    if width % heads:
        raise model.metadata.error(model.key("attention.head_count"), f"must divide the width of {width}")
    model.require("attention.head_count_kv", heads, "the number of heads")
    return {
        "model_type": "gpt2",
        "n_embd": width,
        "n_inner": model.integer("feed_forward_length", 4 * width),
        "n_layer": model.layers,
        "n_head": heads,
        "n_positions": model.integer("context_length"),
        "layer_norm_epsilon": model.number("attention.layer_norm_epsilon"),
        "activation_function": "gelu_new",
    }


_BUILDERS: dict[str, Callable[[_Model], Config]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
