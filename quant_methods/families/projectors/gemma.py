"""Gemma 3, and Gemma 4 with a tower or, in its unified kind, without one."""

from __future__ import annotations

import math
from dataclasses import replace

from quant_methods.families import parts
from quant_methods.families.keys import Fixed, Key, Required, Rule
from quant_methods.families.projectors import tower
from quant_methods.families.projectors.layouts import ByColour, MovedAxis
from quant_methods.families.projectors.spec import WRAPPED, Projector
from quant_methods.families.spec import Config, Entries, File, Keys, Tensor
from quant_methods.families.transforms import PLUS_ONE, Columns, Reshape

POSITIONS = "v.position_embd.weight"
LIMITS = ("input_min", "input_max", "output_min", "output_max")


def _read_tokens_per_image(file: File, config: Config) -> Config:
    return {"mm_tokens_per_image": (tower.patches_a_side(config) // tower.read_scale_factor(file, config, 4)) ** 2}


def _write_tokens_per_image(config: Config) -> Keys:
    return {tower.SCALE_FACTOR: tower.patches_a_side(config) // math.isqrt(config["mm_tokens_per_image"])}


def _gemma3_tensors(config: Config) -> Entries:
    shape = config["hidden_size"], config["out_hidden_size"]
    return [
        *tower.siglip(config, "vision_tower.vision_model"),
        *parts.norms(config, {"mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm"}, via=PLUS_ONE),
        Tensor("mm.input_projection.weight", "multi_modal_projector.mm_input_projection_weight", shape),
    ]


def _gemma3_processor(config: Config) -> Config:
    size, count = dict.fromkeys(("height", "width"), config["image_size"]), config["mm_tokens_per_image"]
    return {
        "processor_class": "Gemma3Processor",
        "image_processor": tower.image_processor(config, "Gemma3ImageProcessor", size=size, image_seq_length=count),
        "image_seq_length": count,
    }


GEMMA3_ROLES = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
GEMMA3 = Projector(
    "gemma3",
    ("gemma3",),
    "gemma3",
    "Gemma3ForConditionalGeneration",
    "siglip_vision_model",
    keys=[*tower.SIGLIP, Fixed("vision_use_head", False), Rule(_read_tokens_per_image, _write_tokens_per_image)],
    tensors=_gemma3_tensors,
    processor=_gemma3_processor,
    tokens={f"{role}_index": text for role, text in GEMMA3_ROLES.items()},
    appended_token="image_token_index",
    tokenizer_roles=GEMMA3_ROLES,
    outer=("mm_tokens_per_image",),
    prefixes=WRAPPED,
)


def _position_count(file: File) -> int:
    shape = file.shape(POSITIONS)
    if len(shape) != 3:
        raise file.fault(f"{POSITIONS} has the shape {list(shape)}, but must hold a table for each side of an image")
    return shape[1]


def _read_gemma4_tower(file: File, config: Config) -> Config:
    """Only the tensors tell these."""
    head_size = file.shape("v.blk.0.attn_q_norm.weight")[0]
    return {
        "head_dim": head_size,
        "num_key_value_heads": max(1, file.shape("v.blk.0.attn_k.weight")[0] // head_size),
        "position_embedding_size": _position_count(file),
        "use_clipped_linears": file.has_tensor("v.blk.0.attn_q.input_min"),
        "standardize": file.has_tensor("v.std_bias"),
    }


def _clipped_linear(config: Config, stem: str, module: str, shape: tuple[int, int]) -> Entries:
    names = LIMITS if config["use_clipped_linears"] else ()
    limits = [Tensor(f"{stem}.{name}", f"{module}.{name}", (1,), [Reshape(())]) for name in names]
    return [*parts.weight(stem, f"{module}.linear", shape), *limits]


def _gemma4_layer(config: Config) -> Entries:
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    norms = {"ln1": "input", "attn_post_norm": "post_attention", "ln2": "pre_feedforward"}
    norms["ffn_post_norm"] = "post_feedforward"
    return [
        *parts.norms(config, {stem: f"{name}_layernorm" for stem, name in norms.items()}),
        *parts.query_key_norms(config),
        *_clipped_linear(config, "attn_q", "self_attn.q_proj", (queries, width)),
        *_clipped_linear(config, "attn_k", "self_attn.k_proj", (keys, width)),
        *_clipped_linear(config, "attn_v", "self_attn.v_proj", (keys, width)),
        *_clipped_linear(config, "attn_out", "self_attn.o_proj", (width, queries)),
        *_clipped_linear(config, "ffn_gate", "mlp.gate_proj", (inner, width)),
        *_clipped_linear(config, "ffn_up", "mlp.up_proj", (inner, width)),
        *_clipped_linear(config, "ffn_down", "mlp.down_proj", (width, inner)),
    ]


def _gemma4_tensors(config: Config) -> Entries:
    width, module, patch = config["hidden_size"], "model.vision_tower", tower.patch_shape(config)
    by_pixel = [MovedAxis(1, 3), Reshape((width, math.prod(patch[1:])))]
    positions = (2, config["position_embedding_size"], width)
    statistics = ("std_bias", "std_scale") if config["standardize"] else ()
    projection = config["out_hidden_size"], width
    return [
        *parts.weight("v.patch_embd", f"{module}.patch_embedder.input_proj", patch, via=by_pixel),
        Tensor(POSITIONS, f"{module}.patch_embedder.position_embedding_table", positions),
        *tower.blocks(config, _gemma4_layer(config), f"{module}.encoder.layers"),
        *(Tensor(f"v.{name}", f"{module}.{name}", (width,)) for name in statistics),
        *parts.weight("mm.input_projection", "model.embed_vision.embedding_projection", projection),
    ]


def _gemma4_processor(config: Config, stem: str = "Gemma4") -> Config:
    sizes = {key: config[key] for key in ("patch_size", "pooling_kernel_size")}
    normalizes = any(config["image_mean"]) or set(config["image_std"]) != {1}
    return {
        "processor_class": f"{stem}Processor",
        "image_processor": tower.image_processor(config, f"{stem}ImageProcessor", do_normalize=normalizes, **sizes),
        "video_processor": {"video_processor_type": f"{stem}VideoProcessor", **sizes},
        "feature_extractor": {"feature_extractor_type": f"{stem}AudioFeatureExtractor"},
    }


def _with_image_attention(text: Config) -> Config:
    """No key says whether an image's tokens see each other. They do, but not in the models with per-layer inputs."""
    return text | {"use_bidirectional_attention": None if text["hidden_size_per_layer_input"] else "vision"}


def _without_image_attention(text: Config) -> Config:
    """The unified kind's config also lacks the parts that its class cannot have."""
    plain = {"hidden_size_per_layer_input": 0, "enable_moe_block": False} | text
    return {key: value for key, value in plain.items() if (key, value) != ("use_bidirectional_attention", "vision")}


GEMMA4_ROLES = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
GEMMA4_KEYS = (tower.Unread("vision.image_size", 224), Key(tower.EPSILON, "rms_norm_eps", float))
GEMMA4 = Projector(
    "gemma4v",
    ("gemma4",),
    "gemma4",
    "Gemma4ForConditionalGeneration",
    "gemma4_vision",
    keys=[
        *(*tower.SIZES, *GEMMA4_KEYS, tower.FEED_FORWARD, Rule(_read_gemma4_tower)),
        *(Required("use_gelu", True), Fixed("hidden_activation", "gelu_pytorch_tanh")),
        Key(tower.SCALE_FACTOR, "pooling_kernel_size", default=3),
    ],
    tensors=_gemma4_tensors,
    processor=_gemma4_processor,
    tokens={f"{role}_id": text for role, text in GEMMA4_ROLES.items()},
    optional_tokens={
        "video_token_id": "<|video|>",
        "audio_token_id": "<|audio|>",
        "boa_token_id": "<|audio>",
        "eoa_token_index": "<audio|>",
    },
    # The processor asks for those of sound even where there is none.
    tokenizer_roles=GEMMA4_ROLES | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    nest=_with_image_attention,
    unnest=_without_image_attention,
    type_key="vision.projector_type",
)


def _read_unified(file: File, config: Config) -> Config:
    side = math.isqrt(file.shape("v.patch_norm.1.weight")[0] // tower.COLOURS)
    pooling = file.integer(tower.SCALE_FACTOR, max(1, side // config["patch_size"]))
    width = config["hidden_size"]
    return {"pooling_kernel_size": pooling, "mm_posemb_size": _position_count(file), "output_proj_dims": width}


def _unified_tensors(config: Config) -> Entries:
    width, module, order = config["hidden_size"], "model.vision_embedder", ByColour(tower.COLOURS)
    values = tower.COLOURS * (config["patch_size"] * config["pooling_kernel_size"]) ** 2
    projection = config["out_hidden_size"], width
    return [
        *parts.weight("v.patch_norm.1", f"{module}.patch_ln1", (values,), bias=True, via=[order]),
        Tensor("v.patch_embd.weight", f"{module}.patch_dense.weight", (width, values), [Columns(order)]),
        Tensor("v.patch_embd.bias", f"{module}.patch_dense.bias", (width,)),
        *parts.norms(config, {"v.patch_norm.2": f"{module}.patch_ln2", "v.patch_norm.3": f"{module}.pos_norm"}, True),
        Tensor(POSITIONS, f"{module}.pos_embedding", (2, config["mm_posemb_size"], width), [MovedAxis(0, 1)]),
        *parts.weight("mm.input_projection", "model.embed_vision.embedding_projection", projection),
    ]


GEMMA4_UNIFIED = replace(
    GEMMA4,
    gguf="gemma4uv",
    model_type="gemma4_unified",
    model_class="Gemma4UnifiedForConditionalGeneration",
    vision_type="gemma4_unified_vision",
    keys=[
        *(tower.OUTPUT_WIDTH, tower.WIDTH, tower.PATCH, *GEMMA4_KEYS),
        *(tower.Unread(f"vision.{key}", 0) for key in ("block_count", "feed_forward_length", "attention.head_count")),
        Required("use_gelu", True),
        Rule(_read_unified, lambda config: {tower.SCALE_FACTOR: config["pooling_kernel_size"]}),
    ],
    tensors=_unified_tensors,
    processor=lambda config: _gemma4_processor(config, "Gemma4Unified"),
    renames={"hidden_size": "mm_embed_dim"},
    text_types=("gemma4_text", "gemma4_unified_text"),
)
