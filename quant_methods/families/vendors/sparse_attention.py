"""DeepSeek-V3.2 and GLM-5, in which an indexer picks the positions that latent attention sees."""

from __future__ import annotations

from array import array

from quant_methods.families import keys, parts
from quant_methods.families.keys import INDEXER_TYPES, Key, Rule
from quant_methods.families.spec import Config, Entries, File, Keys, Tensor, Unused
from quant_methods.families.vendors.deepseek import DEEPSEEK, DEEPSEEK_V3, UNADAPTED, latent_attention


def _indexer(config: Config) -> list[Tensor]:
    width, heads, size = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    return [
        *parts.weight("indexer.attn_q_b", "self_attn.indexer.wq_b", (heads * size, config["q_lora_rank"])),
        *parts.weight("indexer.attn_k", "self_attn.indexer.wk", (size, width)),
        *parts.weight("indexer.k_norm", "self_attn.indexer.k_norm", (size,), bias=True),
        *parts.weight("indexer.proj", "self_attn.indexer.weights_proj", (heads, width)),
    ]


def _layer(config: Config, index: int) -> Entries:
    shares = "indexer_types" in config and config["indexer_types"][index] == "shared"
    return [
        *parts.norms(config, parts.PRE_NORMS),
        *latent_attention(config),
        *(Unused(tensor.gguf) if shares else tensor for tensor in _indexer(config)),
        *parts.biased_mixture(config, index),
    ]


def _read_indexer_types(file: File, config: Config) -> Config:
    """The first files of GLM-5.2 lack the key. llama.cpp tells them by their context."""
    own = [config["max_position_embeddings"] < 2**20 or index < 2 or index % 4 == 2 for index in range(file.layers)]
    if file.has_key(INDEXER_TYPES):
        own = list(map(bool, file.per_layer(INDEXER_TYPES)))
    if not own[0]:
        raise file.error(INDEXER_TYPES, "the first layer needs an indexer of its own")
    return {"indexer_types": ["full" if has_own else "shared" for has_own in own]}


def _write_indexer_types(config: Config) -> Keys:
    return {INDEXER_TYPES: array("I", [kind == "full" for kind in config["indexer_types"]])}


DEEPSEEK_V32 = DEEPSEEK_V3.derive(
    "deepseek32",
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    keys=[
        *(*DEEPSEEK, *keys.BIASED_ROUTER, keys.MLP_KINDS, Key("attention.q_lora_rank", "q_lora_rank")),
        *keys.INDEXER,
    ],
    tensors=parts.Decoder(_layer),
    ignores_lora=(*UNADAPTED, "indexer.attn_q_b", "indexer.attn_k", "indexer.proj"),
)
GLM_DSA = DEEPSEEK_V32.derive(
    "glm-dsa",
    "glm_moe_dsa",
    "GlmMoeDsaForCausalLM",
    keys=[*DEEPSEEK_V32.keys, Rule(_read_indexer_types, _write_indexer_types)],
)
