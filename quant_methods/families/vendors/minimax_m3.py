"""MiniMax-M3's language model, in which an indexer picks the blocks of positions that attention sees."""

from __future__ import annotations

from array import array

from quant_methods.families import keys, parts
from quant_methods.families.keys import INDEXER_TYPES, Fixed, Key, Required, Rule
from quant_methods.families.rope import Rope, rotated_channels
from quant_methods.families.spec import Config, Entries, Family, File, Keys
from quant_methods.families.transforms import PLUS_ONE


def _read_layer_types(file: File, config: Config) -> Config:
    indexed = [int(kind == "sparse") for kind in config["mlp_layer_types"]]  # in files from before the key
    if file.has_key(INDEXER_TYPES):
        indexed = file.per_layer(INDEXER_TYPES)
    return {"layer_types": ["indexed_attention" if is_indexed else "full_attention" for is_indexed in indexed]}


def _write_layer_types(config: Config) -> Keys:
    return {INDEXER_TYPES: array("I", [kind == "indexed_attention" for kind in config["layer_types"]])}


def _layer(config: Config, index: int) -> Entries:
    width, size = config["hidden_size"], config["index_head_dim"]
    entries = [*parts.norms(config, parts.PRE_NORMS, via=PLUS_ONE), *parts.attention(config)]
    entries += parts.query_key_norms(config, via=PLUS_ONE)
    if config["layer_types"][index] == "indexed_attention":
        for kind, heads in ("q", config["index_n_heads"]), ("k", 1):
            entries += parts.weight(f"indexer.{kind}_proj", f"self_attn.indexer.{kind}_proj", (heads * size, width))
            entries += parts.weight(f"indexer.{kind}_norm", f"self_attn.indexer.{kind}_norm", (size,), via=PLUS_ONE)
    if index < config["first_k_dense_replace"]:
        return entries + parts.joint_mlp(config, "mlp", config["dense_intermediate_size"])
    entries += parts.joint_mlp(config, "mlp.shared_experts", config["shared_intermediate_size"], "_shexp")
    return [*entries, *parts.router(config, choice_bias=parts.CHOICE_BIAS), *parts.experts(config)]


MINIMAX_M3 = Family(
    "minimax-m3",
    "minimax_m3_vl_text",
    "MiniMaxM3VLForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads(), keys.RMS_EPSILON, keys.SILU, Rope(partial=True), keys.EXPERTS, keys.DENSE_LAYERS),
        *(keys.MLP_KINDS, keys.ROUTED_SCALE, *keys.NORMALIZED_SIGMOID, Required("expert_shared_count", 1)),
        *(Key("feed_forward_length", "dense_intermediate_size"), Key(keys.EXPERT_WIDTH.gguf, "intermediate_size")),
        Fixed("shared_intermediate_size", lambda config: config["intermediate_size"]),
        Fixed("rotary_dim", lambda config: rotated_channels(config, config["rope_parameters"])),
        *(Fixed("swiglu_alpha", 1.702), Fixed("swiglu_limit", 7.0), Rule(_read_layer_types, _write_layer_types)),
        *(*keys.INDEXER_SIZES, Key("attention.indexer.top_k", "index_topk_blocks")),
        Key("attention.indexer.block_size", "index_block_size"),
        Key("attention.indexer.local_blocks", "index_local_blocks", minimum=0),
    ],
    tensors=parts.Decoder(_layer, via=PLUS_ONE),
    renames={"num_experts": "num_local_experts"},
    needs_transformers=lambda config: "5.26",
    simplified=keys.with_dense_count,
)
