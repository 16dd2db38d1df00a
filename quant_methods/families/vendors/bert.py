"""BERT and Nomic's. llama.cpp files RoBERTa and XLM-RoBERTa as BERT, with their positions shifted to BERT's."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Rule
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, File, Keys, Tensor


def _read_token_types(file: File, config: Config) -> Config:
    shape = file.shape("token_types.weight")
    return {"type_vocab_size": shape[0] if len(shape) == 2 else 1}


def _write_token_types(config: Config) -> Keys:
    return {"tokenizer.ggml.token_type_count": config["type_vocab_size"]}


TOKEN_TYPES = Rule(_read_token_types, _write_token_types)


def _embeddings(config: Config) -> Entries:
    """All but the words' and the positions'."""
    shape = (config["type_vocab_size"], config["hidden_size"])
    norm = parts.norms(config, {"token_embd_norm": "embeddings.LayerNorm"}, bias=True)
    return [*parts.weight("token_types", "embeddings.token_type_embeddings", shape), *norm]


def _layer(config: Config, index: int) -> Entries:
    width, inner = config["hidden_size"], config["intermediate_size"]
    names = {"attn_q": "query", "attn_k": "key", "attn_v": "value"}
    projections = [parts.weight(stem, f"attention.self.{name}", (width, width), True) for stem, name in names.items()]
    norms = {"attn_output_norm": "attention.output.LayerNorm", "layer_output_norm": "output.LayerNorm"}
    return [
        *parts.fused(projections, "attn_qkv"),
        *parts.weight("attn_output", "attention.output.dense", (width, width), True),
        *parts.weight("ffn_up", "intermediate.dense", (inner, width), True),
        *parts.weight("ffn_down", "output.dense", (width, inner), True),
        *parts.norms(config, norms, bias=True),
    ]


def _tensors(config: Config) -> Entries:
    width = config["hidden_size"]
    return [
        *parts.encoder(config, _layer, "embeddings.word_embeddings", "encoder.layer"),
        *parts.positions(config, "embeddings.position_embeddings"),
        *_embeddings(config),
        # A RoBERTa reranker's head starts with what BERT calls its pooler.
        Tensor("cls.weight", "pooler.dense.weight", (width, width), optional=True),
        Tensor("cls.bias", "pooler.dense.bias", (width,), optional=True),
        *parts.label_head(config, "classifier"),
    ]


BERT = Family(
    "bert",
    "bert",
    "BertModel",
    keys=[
        *(*keys.SIZES, keys.EvenHeads(), keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, keys.POOLING, keys.LABELS),
        *(Fixed("hidden_act", "gelu"), keys.BIDIRECTIONAL, TOKEN_TYPES),
        keys.reranker_class("BertForSequenceClassification"),
    ],
    tensors=_tensors,
)


def _nomic_layer(config: Config, index: int) -> Entries:
    norms = {"attn_output_norm": "post_attention_layernorm", "layer_output_norm": "post_mlp_layernorm"}
    return [*parts.attention(config), *parts.mlp(config), *parts.norms(config, norms, bias=True)]


NOMIC_BERT = Family(
    "nomic-bert",
    "nomic_bert",
    "NomicBertModel",
    keys=[
        *(*keys.SIZES, keys.EvenHeads(), keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, keys.SILU, Rope()),
        *(keys.POOLING, keys.BIDIRECTIONAL, TOKEN_TYPES),
    ],
    tensors=lambda config: [*parts.encoder(config, _nomic_layer, "embeddings.word_embeddings"), *_embeddings(config)],
)
