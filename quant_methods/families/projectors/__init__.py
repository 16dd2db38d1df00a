"""The kinds of mmproj file: a vision tower, and what joins it to a language model."""

from quant_methods.families.projectors.gemma import GEMMA3, GEMMA4, GEMMA4_UNIFIED
from quant_methods.families.projectors.huggingface import IDEFICS3
from quant_methods.families.projectors.mistral import MISTRAL3
from quant_methods.families.projectors.qwen import QWEN2_VL, QWEN3_VL, QWEN3_VL_MOE, QWEN25_VL, QWEN35, QWEN35_MOE
from quant_methods.families.projectors.spec import Projector
from quant_methods.families.spec import Config

PROJECTORS = (
    *(GEMMA3, GEMMA4, GEMMA4_UNIFIED, IDEFICS3, MISTRAL3),
    *(QWEN2_VL, QWEN25_VL, QWEN3_VL, QWEN3_VL_MOE, QWEN35, QWEN35_MOE),
)


def projectors_for(architecture: str) -> list[Projector]:
    """Those that go with a language model of this GGUF architecture."""
    return [projector for projector in PROJECTORS if architecture in projector.architectures]


def projector_of_config(config: Config) -> Projector | None:
    return next((projector for projector in PROJECTORS if projector.model_type == config.get("model_type")), None)


def has_projector(config: Config) -> bool:
    return projector_of_config(config) is not None and bool(config.get("vision_config"))
