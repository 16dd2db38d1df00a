"""Gemma 1 to 3, and EmbeddingGemma."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule, SlidingLayers, Switch
from quant_methods.families.names import AFTER_POOLING
from quant_methods.families.rope import LocalRope, Rope
from quant_methods.families.spec import Config, Entries, Family, File, Keys, Tensor
from quant_methods.families.transforms import PLUS_ONE

GELU = Fixed("hidden_activation", "gelu_pytorch_tanh")
SOFT_CAP = Switch("final_logit_softcapping", "final_logit_softcapping", float)
SANDWICH_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA = (*keys.SIZES, keys.Heads(), keys.FEED_FORWARD, GELU)
GEMMA3_EPSILON = Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float, 1e-6)


def _query_scale(layers_of_27b: int) -> Fixed:
    """The file does not hold it. Only the 27B models depart from the head size, so llama.cpp counts layers."""

    def scalar(config: Config) -> int:
        is_27b = config["num_hidden_layers"] == layers_of_27b
        return config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]

    return Fixed("query_pre_attn_scalar", scalar)


def _gemma_layer(config: Config, index: int) -> Entries:
    return [*parts.norms(config, parts.PRE_NORMS, via=PLUS_ONE), *parts.attention(config), *parts.mlp(config)]


def _gemma2_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, SANDWICH_NORMS, via=PLUS_ONE),
        *parts.attention(config, stored_as="qkv_proj"),
        *parts.mlp(config),
    ]


def _gemma3_layer(config: Config, index: int) -> Entries:
    return [*_gemma2_layer(config, index), *parts.query_key_norms(config, via=PLUS_ONE)]


GEMMA1 = Family(
    "gemma",
    "gemma",
    "GemmaForCausalLM",
    keys=[*keys.SIZES, keys.Heads(), keys.FEED_FORWARD, keys.RMS_EPSILON, Rope(), Fixed("hidden_act", GELU.value)],
    tensors=parts.Decoder(_gemma_layer, via=PLUS_ONE),
)
GEMMA2 = Family(
    "gemma2",
    "gemma2",
    "Gemma2ForCausalLM",
    keys=[
        *(*GEMMA, keys.RMS_EPSILON, Rope(), SlidingLayers(2, default_window=4096), _query_scale(46)),
        Switch("attn_logit_softcapping", "attn_logit_softcapping", float, 50.0),
        Switch("final_logit_softcapping", "final_logit_softcapping", float, 30.0),
    ],
    tensors=parts.Decoder(_gemma2_layer, via=PLUS_ONE),
    checks_safetensors_with=("head_dim", "num_key_value_heads"),
)
GEMMA3 = Family(
    "gemma3",
    "gemma3_text",
    "Gemma3ForCausalLM",
    keys=[*GEMMA, GEMMA3_EPSILON, Rope(), LocalRope(10_000.0), SlidingLayers(6), _query_scale(62), SOFT_CAP],
    tensors=parts.Decoder(_gemma3_layer, via=PLUS_ONE),
    checks_safetensors_with=("head_dim", "num_key_value_heads"),
)


def _read_dense_layers(file: File, config: Config) -> Config:
    shapes, inputs = {}, config["hidden_size"]
    for name in filter(file.has_tensor, ("dense_2.weight", "dense_3.weight")):
        shapes[name] = [file.shape(name)[0], inputs]
        inputs = shapes[name][0]
    for key, size in _write_dense_layers({AFTER_POOLING: shapes}).items():
        Required(key, size).read(file, config)
    return {AFTER_POOLING: shapes} if shapes else {}


def _write_dense_layers(config: Config) -> Keys:
    return {
        name.replace(".weight", f"_feat_{side}"): size
        for name, shape in config.get(AFTER_POOLING, {}).items()
        for side, size in zip(("out", "in"), shape, strict=True)
    }


def _embedding_tensors(config: Config) -> Entries:
    norm = parts.norms(config, {"output_norm": "norm"}, via=PLUS_ONE)
    dense = [Tensor(name, name, tuple(shape), expands=True) for name, shape in config.get(AFTER_POOLING, {}).items()]
    return [*parts.encoder(config, _gemma3_layer, "embed_tokens"), *norm, *dense]


GEMMA_EMBEDDING = Family(
    "gemma-embedding",
    "gemma3_text",
    "Gemma3TextModel",
    keys=[
        *(*GEMMA3.keys, keys.POOLING, keys.BIDIRECTIONAL, Fixed("use_bidirectional_attention", True)),
        Rule(_read_dense_layers, _write_dense_layers),
    ],
    tensors=_embedding_tensors,
    if_config=lambda config: bool(config.get("use_bidirectional_attention")),
)


def _is_from_ollama(file: File) -> bool:
    """llama.cpp's converter always writes the base and the epsilon, and never the others."""
    own = ("rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image", "vision.block_count")
    return any(map(file.has_key, own)) or not all(map(file.has_key, ("rope.freq_base", GEMMA3_EPSILON.gguf)))


def _read_as_ollama(file: File, config: Config) -> Config:
    full_key = "rope.global.freq_base" if file.has_key("rope.global.freq_base") else "rope.freq_base"
    local_key = "rope.local.freq_base" if file.has_key("rope.local.freq_base") else "rope.freq_base_swa"
    rope = Rope(base_key=full_key, default_base=1e6).read(file, config)
    states_scaling = file.has_key("rope.scaling.type") or file.has_key("rope.scaling.factor")
    if config["max_position_embeddings"] == 131_072 and not states_scaling:
        rope["rope_parameters"] |= {"rope_type": "linear", "factor": 8.0}
    found = LocalRope(10_000.0, local_key).read(file, rope) | SOFT_CAP.read(file, config)
    if file.layers == 26:  # Ollama wrote a cap into its 1B files by mistake, and ignores it
        found["final_logit_softcapping"] = None
    return found


OLLAMA_GEMMA3 = GEMMA3.derive(
    "gemma3",
    "gemma3_text",
    "Gemma3ForCausalLM",
    keys=[*GEMMA, GEMMA3_EPSILON, Rule(_read_as_ollama), SlidingLayers(6), _query_scale(62)],
    unused=("vision.", "mm.", "v."),  # its vision tower lies in the same file
    if_file=_is_from_ollama,
    if_config=lambda config: False,
)
