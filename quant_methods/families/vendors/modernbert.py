"""ModernBERT, as an embedding model or a reranker."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Rule, SlidingLayers
from quant_methods.families.rope import LocalRope, Rope
from quant_methods.families.spec import Config, Entries, Family, File, Keys, Tensor

ACTIVATIONS = {name: name for name in ("gelu", "silu", "gelu_pytorch_tanh", "relu", "tanh")}


def _read_windows(file: File, config: Config) -> Config:
    """Unlike in other families, a period starts with its full layer."""
    if file.is_array(keys.WINDOW_PATTERN):
        slides = file.per_layer(keys.WINDOW_PATTERN)
    else:
        period = file.integer(keys.WINDOW_PATTERN, 3)
        slides = [index % period for index in range(file.layers)]
    kinds = ["sliding_attention" if slide else "full_attention" for slide in slides]
    return {"local_attention": file.integer(keys.WINDOW), "layer_types": kinds}


def _write_windows(config: Config) -> Keys:
    return SlidingLayers(3).write(config | {"sliding_window": config["local_attention"]})


def _layer(config: Config, index: int) -> Entries:
    width, inner = config["hidden_size"], config["intermediate_size"]
    return [
        *parts.norms(config, {"attn_norm": "attn_norm"} if index else {}),
        *parts.joint_attention(config, "attn.Wqkv", "attn.Wo", bias=False),
        *parts.norms(config, {"ffn_norm": "mlp_norm"}),
        *parts.weight("ffn_up", "mlp.Wi", (2 * inner, width)),
        *parts.weight("ffn_down", "mlp.Wo", (width, inner)),
    ]


def _tensors(config: Config) -> Entries:
    width = config["hidden_size"]
    return [
        *parts.encoder(config, _layer, "embeddings.tok_embeddings"),
        *parts.norms(config, {"token_embd_norm": "embeddings.norm", "output_norm": "final_norm"}),
        Tensor("cls.weight", "head.dense.weight", (width, width), optional=True),
        Tensor("cls.norm.weight", "head.norm.weight", (width,), optional=True),
        *parts.label_head(config, "classifier"),
    ]


MODERN_BERT = Family(
    "modern-bert",
    "modernbert",
    "ModernBertModel",
    keys=[
        *(
            *keys.SIZES,
            keys.EvenHeads(),
            keys.FEED_FORWARD,
            keys.EitherEpsilon("norm_eps"),
            Rope(),
            LocalRope(10_000.0),
        ),
        *(keys.POOLING, keys.LABELS, keys.BIDIRECTIONAL, Rule(_read_windows, _write_windows)),
        keys.Choice("hidden_activation", "hidden_activation", ACTIVATIONS),
        keys.Choice("classifier.activation", "classifier_activation", ACTIVATIONS),
        keys.Choice("classifier.pooling_type", "classifier_pooling", {1: "mean", 2: "cls"}),
    ],
    tensors=_tensors,
)
