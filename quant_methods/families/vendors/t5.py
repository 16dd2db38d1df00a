"""T5 and Flan-T5, whole or the encoder alone, and UMT5, which has a position bias in every layer."""

from __future__ import annotations

from functools import partial

from quant_methods.checkpoint.contents import MAX_LAYERS
from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule
from quant_methods.families.spec import Config, Entries, Family, File, Unused, without

START = "decoder_start_token_id"


def _read_kind(file: File, config: Config) -> Config:
    is_gated = file.has_tensor("enc.blk.0.ffn_gate.weight")
    # Only a tied head gets the decoder's output scaled.
    return {
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "scale_decoder_outputs": config["tie_word_embeddings"],
    }


ENCODER = (
    *(keys.LAYERS, keys.VOCABULARY, keys.WIDTH, keys.FEED_FORWARD, keys.RMS_EPSILON, Rule(_read_kind)),
    Key("context_length", "n_positions", default=512, writes_default=True),
    Key("attention.head_count", "num_attention_heads"),
    Key("attention.key_length", "head_dim"),
    Required("attention.value_length", lambda config: config["head_dim"]),
    Key("attention.relative_buckets_count", "relative_attention_num_buckets"),
    Fixed("relative_attention_max_distance", 128),
)


def _read_start(file: File, config: Config) -> Config:
    return {START: file.integer(START, 0, minimum=0, maximum=config["vocab_size"] - 1)}


DECODER = (
    Key("decoder_block_count", "num_decoder_layers", default=lambda c: c["num_hidden_layers"], maximum=MAX_LAYERS),
    Rule(_read_start, Key(START, START, default=0).write),
)


def _attention(config: Config, stem: str, position: int, kind: str) -> Entries:
    width, inner = config["hidden_size"], config["num_attention_heads"] * config["head_dim"]
    shapes = {"q": (inner, width), "k": (inner, width), "v": (inner, width), "o": (width, inner)}
    entries = parts.norms(config, {f"{stem}_norm": f"layer.{position}.layer_norm"})
    for name, shape in shapes.items():
        entries += parts.weight(f"{stem}_{name}", f"layer.{position}.{kind}.{name}", shape)
    return entries


def _block(config: Config, index: int, is_decoder: bool) -> Entries:
    entries = _attention(config, "attn", 0, "SelfAttention")
    if index == 0 or config["model_type"] == "umt5":
        shape = (config["relative_attention_num_buckets"], config["num_attention_heads"])
        entries += parts.weight("attn_rel_b", "layer.0.SelfAttention.relative_attention_bias", shape)
    if is_decoder:
        entries += [*_attention(config, "cross_attn", 1, "EncDecAttention"), Unused("cross_attn_rel_b.weight")]
    last = f"layer.{1 + is_decoder}"
    names = ("wi_0", "wi_1", "wo") if config["feed_forward_proj"].startswith("gated") else ("", "wi", "wo")
    return [
        *entries,
        *parts.norms(config, {"ffn_norm": f"{last}.layer_norm"}),
        *parts.mlp(config, f"{last}.DenseReluDense", names=names),
    ]


def _encoder(config: Config) -> Entries:
    return [
        *parts.embeddings(config, "shared"),
        *parts.blocks(config, partial(_block, is_decoder=False), "encoder.block", "enc.blk"),
        *parts.norms(config, {"enc.output_norm": "encoder.final_layer_norm"}),
    ]


def _whole(config: Config) -> Entries:
    return [
        *_encoder(config),
        *parts.blocks(config, partial(_block, is_decoder=True), "decoder.block", "dec.blk", "num_decoder_layers"),
        *parts.norms(config, {"dec.output_norm": "decoder.final_layer_norm"}),
    ]


def _is_umt5(file: File) -> bool:
    return file.has_tensor("enc.blk.1.attn_rel_b.weight")


def _is_encoder(config: Config) -> bool:
    return "EncoderModel" in str(config.get("architectures"))


T5 = Family(
    "t5",
    "t5",
    "T5ForConditionalGeneration",
    keys=[*ENCODER, *DECODER],
    tensors=_whole,
    renames={
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_hidden_layers": "num_layers",
        "num_attention_heads": "num_heads",
        "head_dim": "d_kv",
        "rms_norm_eps": "layer_norm_epsilon",
    },
)
UMT5 = T5.derive(
    "t5", "umt5", "UMT5ForConditionalGeneration", if_file=_is_umt5, needs_transformers=lambda config: "5.24"
)
T5_ENCODER = T5.derive(
    "t5encoder",
    "t5",
    "T5EncoderModel",
    keys=ENCODER,
    tensors=_encoder,
    if_config=_is_encoder,
    simplified=lambda config: without(config, "is_encoder_decoder", "num_decoder_layers"),
)
UMT5_ENCODER = T5_ENCODER.derive("t5encoder", "umt5", "UMT5EncoderModel", if_file=_is_umt5, if_config=_is_encoder)
