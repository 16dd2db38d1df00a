"""SmolVLM and Idefics 3."""

from __future__ import annotations

from quant_methods.families import parts
from quant_methods.families.keys import Rule
from quant_methods.families.projectors import tower
from quant_methods.families.projectors.spec import Projector
from quant_methods.families.spec import Config, Entries

SCALE_FACTOR = Rule(
    lambda file, config: {"scale_factor": tower.read_scale_factor(file, config, 2)},
    lambda config: {tower.SCALE_FACTOR: config["scale_factor"]},
)


def _tensors(config: Config) -> Entries:
    shape = config["out_hidden_size"], config["hidden_size"] * config["scale_factor"] ** 2
    connector = parts.weight("mm.model.fc", "model.connector.modality_projection.proj", shape)
    return [*tower.siglip(config, "model.vision_model"), *connector]


def _processor(config: Config) -> Config:
    sizes = {"size": {"longest_edge": config["longest_edge"]}, "max_image_size": {"longest_edge": config["image_size"]}}
    return {
        "processor_class": "Idefics3Processor",
        "image_processor": tower.image_processor(config, "Idefics3ImageProcessor", **sizes),
        "image_seq_len": (tower.patches_a_side(config) // config["scale_factor"]) ** 2,
    }


IDEFICS3 = Projector(
    "idefics3",
    ("llama",),
    "idefics3",
    "Idefics3ForConditionalGeneration",
    "idefics3_vision",
    keys=[*tower.SIGLIP, SCALE_FACTOR, tower.LONGEST_EDGE],
    tensors=_tensors,
    processor=_processor,
    tokens={"image_token_id": "<image>"},
    outer=("scale_factor",),
    prefixes={"model": "model.text_model"},
    text_module="model.text_model",
)
