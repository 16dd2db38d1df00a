"""The settings and tensors that vision towers share."""

from __future__ import annotations

import math
from dataclasses import dataclass

from quant_methods.families import parts
from quant_methods.families.keys import Key, Required, Rule
from quant_methods.families.spec import Config, Entries, File, Keys

EPSILON = "vision.attention.layer_norm_epsilon"
SCALE_FACTOR = "vision.projector.scale_factor"
COLOURS = 3


@dataclass(frozen=True)
class Activation:
    """The file has a flag for SiLU and one for GELU, whose form goes by the model. With neither, it is quick GELU."""

    gelu: str = "gelu_pytorch_tanh"

    def read(self, file: File, config: Config) -> Config:
        gelu, silu = file.flag("use_gelu", False), file.flag("use_silu", False)
        if gelu and silu:
            raise file.error("use_silu", "clip.use_gelu is set too")
        return {"hidden_act": self.gelu if gelu else "silu" if silu else "quick_gelu"}

    def write(self, config: Config) -> Keys:
        return {"use_gelu": config["hidden_act"] == self.gelu, "use_silu": config["hidden_act"] == "silu"}


@dataclass(frozen=True)
class FixedEpsilon:
    """The tower in transformers has this one, whatever its config says."""

    value: float
    is_checked: bool = True  # False if the converter copies the language model's into the key

    def read(self, file: File, config: Config) -> Config:
        if not math.isclose(file.number(EPSILON, self.value), self.value, rel_tol=1e-6) and self.is_checked:
            raise file.error(EPSILON, f"must be {self.value} for this model in transformers")
        return {}

    def write(self, config: Config) -> Keys:
        return {EPSILON: self.value}


@dataclass(frozen=True)
class Unread:
    """A key that llama.cpp wants to find, though it has no use for it with this projector."""

    gguf: str
    value: int

    def read(self, file: File, config: Config) -> Config:
        file.integer(self.gguf, self.value, minimum=0)
        return {}

    def write(self, config: Config) -> Keys:
        return {self.gguf: self.value}


def _read_layers(file: File, config: Config) -> Config:
    width, heads = config["hidden_size"], file.integer("vision.attention.head_count")
    if width % heads:
        raise file.error("vision.attention.head_count", f"must divide the width, {width}")
    Required("vision.attention.head_count_kv", heads).read(file, config)
    return {"num_hidden_layers": file.integer("vision.block_count"), "num_attention_heads": heads}


def _write_layers(config: Config) -> Keys:
    return {
        "vision.block_count": config["num_hidden_layers"],
        "vision.attention.head_count": config["num_attention_heads"],
    }


def _read_image_size(file: File, config: Config) -> Config:
    return {"image_size": file.integer("vision.image_size", minimum=config["patch_size"], maximum=2**14)}


def read_scale_factor(file: File, config: Config, default: int) -> int:
    factor = file.integer(SCALE_FACTOR, default)
    if patches_a_side(config) % factor:
        raise file.error(SCALE_FACTOR, f"{factor} does not divide the {patches_a_side(config)} patches of a side")
    return factor


OUTPUT_WIDTH = Key("vision.projection_dim", "out_hidden_size")
WIDTH = Key("vision.embedding_length", "hidden_size")
PATCH = Key("vision.patch_size", "patch_size", maximum=2**10)
FEED_FORWARD = Key("vision.feed_forward_length", "intermediate_size")
IMAGE_SIZE = Rule(_read_image_size, lambda config: {"vision.image_size": config["image_size"]})
LONGEST_EDGE = Key(
    "vision.preproc_image_size", "longest_edge", default=lambda config: config["image_size"], maximum=2**14
)
SIZES = (OUTPUT_WIDTH, WIDTH, PATCH, Rule(_read_layers, _write_layers))
SIGLIP = (*SIZES, FEED_FORWARD, IMAGE_SIZE, Activation(), Key(EPSILON, "layer_norm_eps", float))


def patches_a_side(config: Config) -> int:
    return config["image_size"] // config["patch_size"]


def image_processor(config: Config, kind: str, **settings: object) -> Config:
    statistics = {key: config[key] for key in ("image_mean", "image_std")}
    return {"image_processor_type": kind, **statistics, **settings}


def patch_shape(config: Config) -> tuple[int, ...]:
    return config["hidden_size"], COLOURS, config["patch_size"], config["patch_size"]


def blocks(config: Config, layer: Entries, layers: str) -> Entries:
    return parts.blocks(config, lambda config, index: layer, layers, prefix="v.blk")


def square(config: Config, modules: dict[str, str], bias: bool = False, via: parts.Via = ()) -> Entries:
    """Linear layers that keep the tower's width, by their stems in the file."""
    shape = (config["hidden_size"],) * 2
    return [tensor for stem, module in modules.items() for tensor in parts.weight(stem, module, shape, bias, via)]


def siglip(config: Config, module: str) -> Entries:
    width = config["hidden_size"]
    projections = {f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")}
    layer = [
        *parts.norms(config, {"ln1": "layer_norm1", "ln2": "layer_norm2"}, bias=True),
        *square(config, projections, bias=True),
        *parts.mlp(config, names=("", "fc1", "fc2"), bias=True),
    ]
    positions = (patches_a_side(config) ** 2, width)
    return [
        *parts.weight("v.patch_embd", f"{module}.embeddings.patch_embedding", patch_shape(config), bias=True),
        *parts.weight("v.position_embd", f"{module}.embeddings.position_embedding", positions),
        *blocks(config, layer, f"{module}.encoder.layers"),
        *parts.norms(config, {"v.post_ln": f"{module}.post_layernorm"}, bias=True),
    ]
