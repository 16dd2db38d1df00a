"""BERT. llama.cpp files RoBERTa and XLM-RoBERTa here too, with their positions shifted to BERT's."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Required, Rule
from quant_methods.families.spec import Config, Entries, Family, File, Keys, Tensor
from quant_methods.families.vendors.openai import EVEN_HEADS


def _read_token_types(file: File, config: Config) -> Config:
    shape = file.shape("token_types.weight")
    return {"type_vocab_size": shape[0] if len(shape) == 2 else 1}


def _write_token_types(config: Config) -> Keys:
    return {"tokenizer.ggml.token_type_count": config["type_vocab_size"]}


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
        *parts.weight("token_embd", "embeddings.word_embeddings", (config["vocab_size"], width)),
        *parts.weight("position_embd", "embeddings.position_embeddings", (config["max_position_embeddings"], width)),
        *parts.weight("token_types", "embeddings.token_type_embeddings", (config["type_vocab_size"], width)),
        *parts.norms(config, {"token_embd_norm": "embeddings.LayerNorm"}, bias=True),
        *parts.blocks(config, _layer, "encoder.layer"),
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
        *(*keys.SIZES, EVEN_HEADS, keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, keys.POOLING, keys.LABELS),
        *(
            Fixed("hidden_act", "gelu"),
            Required("attention.causal", False),
            Rule(_read_token_types, _write_token_types),
        ),
    ],
    tensors=_tensors,
)
