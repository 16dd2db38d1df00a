"""DeepSeek-V4: several residual streams, compressed attention, and first layers that route by the token alone."""

from __future__ import annotations

from array import array

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule
from quant_methods.families.rope import Rope, read_base
from quant_methods.families.spec import Config, Entries, Family, File, Keys, Tensor, Unused, without
from quant_methods.families.transforms import Indices

RATIOS, HASHED = "attention.compress_ratios", "hash_layer_count"
CLAMPS = ("swiglu_clamp_exp", "swiglu_clamp_shexp")
SPARSE = "compressed_sparse_attention"
RATES = {SPARSE: 4, "heavily_compressed_attention": 128}  # llama.cpp knows no others
KINDS = {0: "sliding_attention"} | {rate: kind for kind, rate in RATES.items()}
COMPRESSED_ROPE = Rope(partial=True, base_key="attention.compress_rope_freq_base")


def _read_layers(file: File, config: Config) -> Config:
    ratios, hashed = file.per_layer(RATIOS, may_be_longer=True), file.integer(HASHED, minimum=0)
    if not KINDS.keys() >= set(ratios):
        raise file.error(RATIOS, f"qx knows only {', '.join(map(str, KINDS))}")
    limit = file.floats(CLAMPS[0])[0]
    for key in filter(file.has_key, CLAMPS):
        if not limit > 0 or set(file.floats(key)) != {limit}:
            raise file.error(key, "transformers needs one limit above 0 for all layers and experts")
    return {
        "layer_types": [KINDS[ratio] for ratio in ratios],
        "mlp_layer_types": ["hash_moe" if index < hashed else "moe" for index in range(file.layers)],
        "swiglu_limit": limit,
    }


def _write_layers(config: Config) -> Keys:
    ratios = array("i", [RATES.get(kind, 0) for kind in config["layer_types"]])
    limits = dict.fromkeys(CLAMPS, array("f", [config["swiglu_limit"]] * len(ratios)))
    return {RATIOS: ratios, HASHED: config["mlp_layer_types"].count("hash_moe"), **limits}


def _read_rope(file: File, config: Config) -> Config:
    """Only the layers that compress are scaled, and YaRN leaves their magnitude as it is."""
    compressed = COMPRESSED_ROPE.read(file, config)["rope_parameters"]
    if compressed["rope_type"] == "yarn":
        compressed.setdefault("attention_factor", 1.0)
    plain = {"rope_theta": read_base(file, "rope.freq_base", 10_000.0)}
    plain["partial_rotary_factor"] = compressed["partial_rotary_factor"]
    ropes = {"main": plain | {"rope_type": "default"}, "compress": compressed}
    return plain | {"compress_rope_theta": compressed["rope_theta"], "rope_parameters": ropes}


def _write_rope(config: Config) -> Keys:
    main, compressed = (config["rope_parameters"][kind] for kind in ("main", "compress"))
    written = COMPRESSED_ROPE.write(config | {"rope_parameters": without(compressed, "attention_factor")})
    return written | {COMPRESSED_ROPE.base_key: written["rope.freq_base"], "rope.freq_base": float(main["rope_theta"])}


def _stream_mixer(config: Config, stem: str, prefix: str, outputs: int, scales: int) -> Entries:
    return [
        Tensor(f"{stem}_fn.weight", f"{prefix}fn", (outputs, config["hc_mult"] * config["hidden_size"]), expands=True),
        Tensor(f"{stem}_base.weight", f"{prefix}base", (outputs,)),
        Tensor(f"{stem}_scale.weight", f"{prefix}scale", (scales,)),
    ]


def _compressor(config: Config, stem: str, module: str, kind: str, size: int) -> Entries:
    rows = 2 * size if kind == SPARSE else size  # its windows overlap
    return [
        *parts.weight(f"{stem}_kv", f"{module}.kv_proj", (rows, config["hidden_size"])),
        *parts.weight(f"{stem}_gate", f"{module}.gate_proj", (rows, config["hidden_size"])),
        Tensor(f"{stem}_ape.weight", f"{module}.position_bias", (RATES[kind], rows), expands=True),
        *parts.weight(f"{stem}_norm", f"{module}.kv_norm", (size,)),
    ]


def _indexer(config: Config) -> Entries:
    module, heads, size = "self_attn.compressor.indexer", config["index_n_heads"], config["index_head_dim"]
    return [
        *_compressor(config, "indexer_compressor", module, SPARSE, size),
        *parts.weight("indexer.attn_q_b", f"{module}.q_b_proj", (heads * size, config["q_lora_rank"])),
        *parts.weight("indexer.proj", f"{module}.scorer.weights_proj", (heads, config["hidden_size"])),
    ]


def _attention(config: Config, kind: str) -> Entries:
    width, heads, size = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, groups = config["q_lora_rank"], config["o_groups"]
    return [
        *parts.weight("attn_q_a", "self_attn.q_a_proj", (rank, width)),
        *parts.weight("attn_q_a_norm", "self_attn.q_a_norm", (rank,)),
        *parts.weight("attn_q_b", "self_attn.q_b_proj", (heads * size, rank)),
        *parts.weight("attn_kv", "self_attn.kv_proj", (size, width)),
        *parts.weight("attn_kv_a_norm", "self_attn.kv_norm", (size,)),
        *parts.weight("attn_output_a", "self_attn.o_a_proj", (groups * config["o_lora_rank"], heads * size // groups)),
        *parts.weight("attn_output_b", "self_attn.o_b_proj", (width, groups * config["o_lora_rank"])),
        Tensor("attn_sinks.weight", "self_attn.sinks", (heads,)),
        *(_compressor(config, "attn_compressor", "self_attn.compressor", kind, size) if kind in RATES else []),
        *(_indexer(config) if kind == SPARSE else []),
    ]


def _router(config: Config, kind: str) -> Entries:
    if kind == "moe":
        return parts.router(config, choice_bias=parts.CHOICE_BIAS)
    shape, via = (config["vocab_size"], config["num_experts_per_tok"]), [Indices(config["num_experts"])]
    return [*parts.router(config), Tensor("ffn_gate_tid2eid.weight", "mlp.gate.tid2eid", shape, via)]


def _layer(config: Config, index: int) -> Entries:
    mixes = (2 + config["hc_mult"]) * config["hc_mult"]
    return [
        *parts.norms(config, parts.PRE_NORMS),
        *_stream_mixer(config, "hc_attn", "attn_hc.", mixes, 3),
        *_stream_mixer(config, "hc_ffn", "ffn_hc.", mixes, 3),
        *_attention(config, config["layer_types"][index]),
        *_router(config, config["mlp_layer_types"][index]),
        Unused("exp_probs_b_vl.bias"),  # steers an image's tokens
        *parts.experts(config),
        *parts.shared_expert(config, "mlp.shared_experts", config["moe_intermediate_size"]),
    ]


DEEPSEEK_V4 = Family(
    "deepseek4",
    "deepseek_v4",
    "DeepseekV4ForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads(), Required(keys.KEY_HEADS, 1), keys.RMS_EPSILON, keys.SILU, *keys.INDEXER),
        *(keys.EXPERTS, keys.EXPERT_WIDTH, keys.ROUTED_SCALE, *keys.NORMALIZED_SHARES),
        *(Required("expert_shared_count", 1), Required("expert_gating_func", keys.ROOT_OF_SOFTPLUS)),
        *(Key(keys.WINDOW, "sliding_window"), Key("attention.q_lora_rank", "q_lora_rank")),
        *(Key("attention.output_group_count", "o_groups"), Key("attention.output_lora_rank", "o_lora_rank")),
        *(Key("hyper_connection.count", "hc_mult"), Key("hyper_connection.epsilon", "hc_eps", float)),
        Key("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters", maximum=2**10),
        Required("embedding_length_out", lambda config: config["hc_mult"] * config["hidden_size"]),
        *(Rule(_read_layers, _write_layers), Rule(_read_rope, _write_rope)),
        *(Fixed("compress_rates", lambda config: dict(RATES)), Fixed("scoring_func", "sqrtsoftplus")),
    ],
    tensors=parts.Decoder(
        _layer, extra=lambda config: _stream_mixer(config, "output_hc", "model.hc_head.hc_", config["hc_mult"], 1)
    ),
    renames={"num_experts": "n_routed_experts"},
    unused=("feed_forward_length",),
)
