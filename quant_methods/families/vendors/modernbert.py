"""ModernBERT, as an embedding model or a reranker."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import SlidingLayers
from quant_methods.families.rope import LocalRope, Rope
from quant_methods.families.spec import Config, Entries, Family, Tensor

ACTIVATIONS = {name: name for name in ("gelu", "silu", "gelu_pytorch_tanh", "relu", "tanh")}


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
        *(keys.POOLING, keys.LABELS, keys.BIDIRECTIONAL, SlidingLayers(3, full_first=True)),
        keys.reranker_class("ModernBertForSequenceClassification"),
        keys.Choice("hidden_activation", "hidden_activation", ACTIVATIONS),
        keys.Choice("classifier.activation", "classifier_activation", ACTIVATIONS),
        keys.Choice("classifier.pooling_type", "classifier_pooling", {1: "mean", 2: "cls"}),
    ],
    tensors=_tensors,
    renames={"sliding_window": "local_attention"},
)
