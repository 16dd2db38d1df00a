"""Which loads of a GGUF model are of its image model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from quant_methods.checkpoint.gguf.mmproj import NoProjectorError, find_mmproj
from quant_methods.families.projectors import has_projector
from qx.transformers.sources import Source
from qx.transformers.stock_configs import corrected

IMAGE_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM")


def for_class(cls: Any, source: Source, path: Any, kwargs: dict[str, Any]) -> Source:
    """`source`, with its mmproj if `cls` takes images. `kwargs` loses `mmproj_file`, and its config is made to fit."""
    named, config = kwargs.pop("mmproj_file", None), kwargs.get("config")
    whole = source
    if (source.gguf_file or named) and _takes_images(cls, named, config):
        whole = replace(source, mmproj_file=find_mmproj(source.location, source.gguf_file, _resolved(named, path)))
    if isinstance(config, PreTrainedConfig) and not hasattr(config, "vision_config"):
        config = corrected(config, source)
        kwargs["config"] = _joined(config, source, whole) if whole.mmproj_file else config
    return whole


def has_processor(source: Source) -> bool:
    """Whether qx builds it. transformers' own loader needs torchvision for many of these models."""
    if source.gguf_file is None:
        return has_projector(source.config())
    try:
        return bool(find_mmproj(source.location, source.gguf_file))
    except NoProjectorError:
        return False


def _takes_images(cls: Any, named: Any, config: Any) -> bool:
    if hasattr(cls, "config_class"):
        return hasattr(cls.config_class, "vision_config")
    is_asked = named is not None and cls.__name__ != "AutoModelForCausalLM"
    return is_asked or cls.__name__ in IMAGE_AUTO_CLASSES or hasattr(config, "vision_config")


def _resolved(named: str | Path | None, path: Any) -> str | Path | None:
    """A name may be relative to the folder that the caller gave, of which the model is in a subfolder."""
    is_in_folder = named is not None and isinstance(path, str | Path) and Path(path, named).is_file()
    return Path(path, str(named)).absolute() if is_in_folder else named


def _joined(given: PreTrainedConfig, text: Source, whole: Source) -> PreTrainedConfig:
    """`pipeline` passes on what AutoConfig reads, which is the language model's. The caller's changes are kept."""
    unchanged, config = vars(AutoConfig.for_model(**text.config())), AutoConfig.for_model(**whole.config())
    for key, value in vars(given).items():
        if not key.startswith("_") and value != unchanged.get(key):
            setattr(config if key == "dtype" else config.text_config, key, value)
    return config
