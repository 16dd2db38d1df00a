"""Mistral 3, whose tower is Pixtral's."""

from __future__ import annotations

from quant_methods.families import parts
from quant_methods.families.keys import Fixed, Key, Rule
from quant_methods.families.projectors import tower
from quant_methods.families.projectors.spec import WRAPPED, Projector
from quant_methods.families.rope import read_base
from quant_methods.families.spec import Config, Entries, File, Keys
from quant_methods.families.transforms import Interleave


def _read_merger(file: File, config: Config) -> Config:
    if not file.has_tensor("mm.patch_merger.weight"):
        raise file.fault("it has no mm.patch_merger.weight. qx reads Mistral 3's projector, and not Pixtral 12B's")
    return {"multimodal_projector_bias": file.has_tensor("mm.1.bias")}


def _write_base(config: Config) -> Keys:
    return {"rope.freq_base": float((config.get("rope_parameters") or config)["rope_theta"])}


def _tensors(config: Config) -> Entries:
    width, output, bias = config["hidden_size"], config["out_hidden_size"], config["multimodal_projector_bias"]
    rotated = [Interleave(width // config["num_attention_heads"])]
    layer = [
        *parts.norms(config, {"ln1": "attention_norm", "ln2": "ffn_norm"}),
        *tower.square(config, {"attn_q": "attention.q_proj", "attn_k": "attention.k_proj"}, via=rotated),
        *tower.square(config, {"attn_v": "attention.v_proj", "attn_out": "attention.o_proj"}),
        *parts.mlp(config, "feed_forward"),
    ]
    merged = width * config["spatial_merge_size"] ** 2
    return [
        *parts.weight("v.patch_embd", "vision_tower.patch_conv", tower.patch_shape(config)),
        *parts.norms(config, {"v.pre_ln": "vision_tower.ln_pre", "mm.input_norm": "multi_modal_projector.norm"}),
        *tower.blocks(config, layer, "vision_tower.transformer.layers"),
        *parts.weight("mm.patch_merger", "multi_modal_projector.patch_merger.merging_layer", (width, merged)),
        *parts.weight("mm.1", "multi_modal_projector.linear_1", (output, width), bias),
        *parts.weight("mm.2", "multi_modal_projector.linear_2", (output, output), bias),
    ]


def _processor(config: Config) -> Config:
    sizes = {"size": {"longest_edge": config["longest_edge"]}, "patch_size": config["patch_size"]}
    return {
        "processor_class": "PixtralProcessor",
        "image_processor": tower.image_processor(config, "PixtralImageProcessor", **sizes),
        "patch_size": config["patch_size"],
        "spatial_merge_size": config["spatial_merge_size"],
    }


MISTRAL3 = Projector(
    "pixtral",
    ("mistral3", "llama"),
    "mistral3",
    "Mistral3ForConditionalGeneration",
    "pixtral",
    keys=[
        *(*tower.SIZES, tower.FEED_FORWARD, tower.IMAGE_SIZE, tower.LONGEST_EDGE),
        *(tower.Activation("gelu"), tower.FixedEpsilon(1e-5), Rule(_read_merger)),
        Rule(lambda file, config: {"rope_theta": read_base(file, "rope.freq_base", 10_000.0)}, _write_base),
        Key("vision.spatial_merge_size", "spatial_merge_size"),
        Fixed("projector_hidden_act", "gelu"),
        Fixed("vision_feature_layer", -1),
    ],
    tensors=_tensors,
    processor=_processor,
    tokens={"image_token_index": "[IMG]", "image_break_token_id": "[IMG_BREAK]"},
    embedded_tokens={"v.token_embd.img_break": "image_break_token_id"},
    outer=("spatial_merge_size", "multimodal_projector_bias", "projector_hidden_act", "vision_feature_layer"),
    prefixes=WRAPPED,
)
