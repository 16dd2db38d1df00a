"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

from __future__ import annotations

import math
from array import array
from dataclasses import replace
from functools import partial

from quant_methods.families import parts
from quant_methods.families.keys import Fixed, Key, Rule
from quant_methods.families.projectors import tower
from quant_methods.families.projectors.layouts import Frames
from quant_methods.families.projectors.spec import Projector
from quant_methods.families.spec import Config, Entries, File, Fused, Keys, Setting, Tensor

DEEPSTACK = "vision.is_deepstack_layers"
WINDOW_PATTERN = "vision.n_wa_pattern"
NORMS = {"ln1": "norm1", "ln2": "norm2"}
MOST_TOKENS = 16_384  # of an image, in every published processor


def _pixel_limit(gguf: str, name: str, tokens: int) -> Key:
    return Key(gguf, name, default=lambda config: tokens * (config["patch_size"] * config["spatial_merge_size"]) ** 2)


def _keys(fewest_tokens: int) -> tuple[Setting, ...]:
    return (
        *(*tower.SIZES, tower.Activation(), tower.FixedEpsilon(1e-6, is_checked=False)),
        Fixed("temporal_patch_size", 2),
        Key("vision.spatial_merge_size", "spatial_merge_size", default=2),
        _pixel_limit("vision.image_min_pixels", "min_pixels", fewest_tokens),
        _pixel_limit("vision.image_max_pixels", "max_pixels", MOST_TOKENS),
    )


def _patches(config: Config, module: str) -> Fused:
    frames = [Tensor(f"v.patch_embd.weight{suffix}", "", tower.patch_shape(config)) for suffix in ("", ".1")]
    return Fused(frames, name=f"{module}.patch_embed.proj.weight", in_model=True, via=[Frames()])


def _merged_width(config: Config) -> int:
    return config["hidden_size"] * config["spatial_merge_size"] ** 2


def _merger(config: Config, stems: tuple[str, str], modules: tuple[str, str]) -> Entries:
    width = _merged_width(config)
    return [
        *parts.weight(stems[0], modules[0], (width, width), bias=True),
        *parts.weight(stems[1], modules[1], (config["out_hidden_size"], width), bias=True),
    ]


def _processor(config: Config, stem: str, video_stem: str) -> Config:
    sizes = {"patch_size": config["patch_size"], "merge_size": config["spatial_merge_size"]}
    size = {"shortest_edge": config["min_pixels"], "longest_edge": config["max_pixels"]}
    statistics = {key: config[key] for key in ("image_mean", "image_std")}
    return {
        "processor_class": f"{stem}Processor",
        "image_processor": tower.image_processor(config, "Qwen2VLImageProcessor", size=size, **sizes),
        "video_processor": {"video_processor_type": f"{video_stem}VideoProcessor", **statistics, **sizes},
    }


def _with_sections(text: Config, **more: bool) -> Config:
    rope = text["rope_parameters"] | {"mrope_section": text["mrope_section"], **more}
    return {key: value for key, value in text.items() if key != "mrope_section"} | {"rope_parameters": rope}


def _without_sections(text: Config) -> Config:
    rope = {key: value for key, value in text["rope_parameters"].items() if not key.startswith("mrope_")}
    idle = () if text.get("use_sliding_window") else ("max_window_layers",)  # whose default differs in the plain class
    kept = {key: value for key, value in text.items() if key not in idle}
    return kept | {"rope_parameters": rope, "mrope_section": text["rope_parameters"]["mrope_section"]}


def _read_mlp_width(file: File, config: Config) -> Config:
    """Files of Qwen2-VL, and old ones of Qwen2.5-VL, have another number in the key."""
    file.integer(tower.FEED_FORWARD.gguf, 0, minimum=0)
    return {"intermediate_size": file.shape("v.blk.0.ffn_up.weight")[0]}


def _mlp_width(config: Config) -> int:
    return config["hidden_size"] * config["mlp_ratio"] if "mlp_ratio" in config else config["intermediate_size"]


def _read_mlp_ratio(file: File, config: Config) -> Config:
    ratio, rest = divmod(config["intermediate_size"], config["hidden_size"])
    if rest:
        raise file.fault("transformers needs v.blk.0.ffn_up.weight to have a multiple of the tower's width as its rows")
    return {"mlp_ratio": ratio}


def _read_windows(file: File, config: Config) -> Config:
    period = file.integer(WINDOW_PATTERN)
    return {"fullatt_block_indexes": list(range(period - 1, config["num_hidden_layers"], period))}


def _write_windows(config: Config) -> Keys:
    return {WINDOW_PATTERN: min(config["fullatt_block_indexes"], default=config["num_hidden_layers"]) + 1}


def _qwen2_tensors(config: Config, mlp_names: tuple[str, ...], norm_bias: bool) -> Entries:
    shape = (config["hidden_size"],) * 2
    projections = [parts.weight(f"attn_{name}", "", shape, bias=True) for name in "qkv"]
    layer = [
        *parts.norms(config, NORMS, norm_bias),
        *parts.fused(projections, module="attn.qkv", in_model=True),
        *tower.square(config, {"attn_out": "attn.proj"}, bias=True),
        *parts.mlp(config, inner=_mlp_width(config), names=mlp_names, bias=True),
    ]
    return [
        _patches(config, "visual"),
        *tower.blocks(config, layer, "visual.blocks"),
        *parts.norms(config, {"v.post_ln": "visual.merger.ln_q"}, norm_bias),
        *_merger(config, ("mm.0", "mm.2"), ("visual.merger.mlp.0", "visual.merger.mlp.2")),
    ]


QWEN2_KEYS = (
    *_keys(4),
    tower.Unread("vision.image_size", 560),
    Rule(_read_mlp_width, lambda config: {tower.FEED_FORWARD.gguf: _mlp_width(config)}),
)
RENAMES = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads"}
QWEN2_VL = Projector(
    "qwen2vl_merger",
    ("qwen2vl",),
    "qwen2_vl",
    "Qwen2VLForConditionalGeneration",
    "qwen2_vl_vision",
    keys=[*QWEN2_KEYS, Rule(_read_mlp_ratio)],
    tensors=partial(_qwen2_tensors, mlp_names=("", "fc1", "fc2"), norm_bias=True),
    processor=partial(_processor, stem="Qwen2VL", video_stem="Qwen2VL"),
    tokens={
        "image_token_id": "<|image_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    optional_tokens={"video_token_id": "<|video_pad|>"},
    renames=RENAMES | {"hidden_size": "embed_dim", "out_hidden_size": "hidden_size"},
    prefixes={},
    text_types=("qwen2", "qwen2_vl_text"),
    nest=_with_sections,
    unnest=_without_sections,
)
QWEN25_VL = replace(
    QWEN2_VL,
    gguf="qwen2.5vl_merger",
    model_type="qwen2_5_vl",
    model_class="Qwen2_5_VLForConditionalGeneration",
    vision_type="qwen2_5_vl_vision",
    keys=[*QWEN2_KEYS, Rule(_read_windows, _write_windows), Key("vision.window_size", "window_size", default=112)],
    tensors=partial(_qwen2_tensors, mlp_names=parts.GATE_UP_DOWN, norm_bias=False),
    processor=partial(_processor, stem="Qwen2_5_VL", video_stem="Qwen2VL"),
    renames=RENAMES,
    text_types=("qwen2", "qwen2_5_vl_text"),
)


def _read_positions(file: File, config: Config) -> Config:
    return {"num_position_embeddings": tower.patches_a_side(config | tower.IMAGE_SIZE.read(file, config)) ** 2}


def _write_positions(config: Config) -> Keys:
    return {"vision.image_size": math.isqrt(config["num_position_embeddings"]) * config["patch_size"]}


def _read_deepstack(file: File, config: Config) -> Config:
    """The layers whose outputs are also added to the language model's first layers."""
    layers = range(config["num_hidden_layers"])
    found = [index for index in layers if file.has_tensor(f"v.deepstack.{index}.fc1.weight")]
    if file.has_key(DEEPSTACK) and file.per_layer(DEEPSTACK) != [int(index in found) for index in layers]:
        raise file.error(DEEPSTACK, f"the file has v.deepstack tensors for the layers {found}")
    return {"deepstack_visual_indexes": found}


def _write_deepstack(config: Config) -> Keys:
    chosen = config.get("deepstack_visual_indexes") or ()
    return {DEEPSTACK: array("B", [index in chosen for index in range(config["num_hidden_layers"])])}


def _qwen3_tensors(config: Config) -> Entries:
    width, module = config["hidden_size"], "model.visual"
    layer = [
        *parts.norms(config, NORMS, bias=True),
        *parts.weight("attn_qkv", "attn.qkv", (3 * width, width), bias=True),
        *tower.square(config, {"attn_out": "attn.proj"}, bias=True),
        *parts.mlp(config, names=("", "linear_fc1", "linear_fc2"), bias=True),
    ]
    entries = [
        _patches(config, module),
        Tensor("v.patch_embd.bias", f"{module}.patch_embed.proj.bias", (width,)),
        *parts.weight("v.position_embd", f"{module}.pos_embed", (config["num_position_embeddings"], width)),
        *tower.blocks(config, layer, f"{module}.blocks"),
        *parts.norms(config, {"v.post_ln": f"{module}.merger.norm"}, bias=True),
        *_merger(config, ("mm.0", "mm.2"), (f"{module}.merger.linear_fc1", f"{module}.merger.linear_fc2")),
    ]
    deep = [
        *parts.weight("norm", "norm", (_merged_width(config),), bias=True),
        *_merger(config, ("fc1", "fc2"), ("linear_fc1", "linear_fc2")),
    ]
    for place, index in enumerate(config.get("deepstack_visual_indexes") or ()):
        entries += [entry.within(f"v.deepstack.{index}.", f"{module}.deepstack_merger_list.{place}.") for entry in deep]
    return entries


QWEN3_VL = Projector(
    "qwen3vl_merger",
    ("qwen3vl",),
    "qwen3_vl",
    "Qwen3VLForConditionalGeneration",
    "qwen3_vl_vision",
    keys=[
        *(*_keys(64), tower.FEED_FORWARD),
        *(Rule(_read_positions, _write_positions), Rule(_read_deepstack, _write_deepstack)),
    ],
    tensors=_qwen3_tensors,
    processor=partial(_processor, stem="Qwen3VL", video_stem="Qwen3VL"),
    tokens=QWEN2_VL.tokens,
    optional_tokens=QWEN2_VL.optional_tokens,
    renames=RENAMES,
    text_types=("qwen3", "qwen3_vl_text"),
    nest=partial(_with_sections, mrope_interleaved=True),
    unnest=_without_sections,
)
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    architectures=("qwen3vlmoe",),
    model_type="qwen3_vl_moe",
    model_class="Qwen3VLMoeForConditionalGeneration",
    vision_type="qwen3_vl_moe_vision",
    text_types=("qwen3_moe", "qwen3_vl_moe_text"),
)
QWEN35 = replace(
    QWEN3_VL,
    architectures=("qwen35",),
    model_type="qwen3_5",
    model_class="Qwen3_5ForConditionalGeneration",
    vision_type="qwen3_5_vision",
    text_types=None,
    nest=dict,
    unnest=dict,
)
QWEN35_MOE = replace(
    QWEN35,
    architectures=("qwen35moe",),
    model_type="qwen3_5_moe",
    model_class="Qwen3_5MoeForConditionalGeneration",
    vision_type="qwen3_5_moe_vision",
)
