"""The processor of an image model: its tokenizer and chat template, and what turns pictures into tensors."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

import transformers
from transformers.processing_utils import ProcessorMixin

from quant_methods.checkpoint import find_checkpoint
from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf.mmproj import find_mmproj
from quant_methods.checkpoint.gguf.vocabulary import ORIGIN
from quant_methods.checkpoint.handover import tokenizer_folder
from quant_methods.checkpoint.location import HUB_OPTIONS, Location
from quant_methods.checkpoint.opening import preview_checkpoint, read_config
from quant_methods.errors import CheckpointError
from quant_methods.families.projectors import projector_of_config
from qx.transformers.pixtral import PixtralProcessor
from qx.transformers.tokenizer import load_tokenizer

OTHER_MEDIA = ("video_processor", "feature_extractor")
SAVED_SETTINGS = ("processor_config.json", "preprocessor_config.json")


def load_processor(
    path: str | Path | Location,
    *,
    gguf_file: str | Path | None = None,
    mmproj_file: str | Path | None = None,
    **options: Any,
) -> ProcessorMixin:
    """The processor of a folder, a Hub repository, or a GGUF file with its mmproj.

    No weights are downloaded.

    Args:
        path: a folder, a `.gguf` file, a Hub id, or `owner/name:Q4_K_M`.
        gguf_file: which GGUF file, where `path` holds several.
        mmproj_file: a GGUF model's projector. The default is the one beside it.
        **options: those of `from_pretrained`: where to look, such as `revision`, and the settings of the tokenizer
            and of the image processor, such as `padding_side` and `size`.

    Example:
        ```python
        processor = qx.load_processor("SmolVLM-256M-Instruct-Q8_0.gguf", size={"longest_edge": 512})
        ```
    """
    if find_spec("PIL") is None:
        raise ModuleNotFoundError('images need Pillow: pip install "qx-quant[transformers]"', name="PIL")
    location, name = find_checkpoint(path, gguf_file, **options)
    settings = {key: value for key, value in options.items() if key not in (*HUB_OPTIONS, "subfolder")}
    if name is not None or mmproj_file is not None:
        config = preview_checkpoint(location, name, mmproj_file=find_mmproj(location, name, mmproj_file)).config
    elif any(map(location.find, SAVED_SETTINGS)):
        return _saved_processor(location, settings)
    else:
        config = read_config(location)
    return processor_from_config(config, location, name, **settings)


def processor_from_config(
    config: dict[str, Any], location: Location, gguf_file: str | None, **settings: Any
) -> ProcessorMixin:
    """A model that came from GGUF has the processor's settings in its config."""
    projector = projector_of_config(config)
    if projector is None or "image_mean" not in (config.get("vision_config") or {}):
        raise CheckpointError(f"{location} takes no images: it has no {' or '.join(SAVED_SETTINGS)}")
    stated = projector.processor(projector.settings(config))
    images = stated.pop("image_processor")
    image_class = _image_processor_class(images.pop("image_processor_type"))
    for_images, for_text = _divided(settings, image_class)
    roles = {"extra_special_tokens": dict(projector.tokenizer_roles)} if projector.tokenizer_roles else {}
    tokenizer = load_tokenizer(location, gguf_file=gguf_file, **roles | for_text)
    parts = {"image_processor": image_class(**images | for_images), "tokenizer": tokenizer}
    processor = _for_images(stated.pop("processor_class"), {"chat_template": tokenizer.chat_template} | stated | parts)
    if gguf_file:  # placeholders that were just added have no embedding, and are left out of a file again
        tokenizer.init_kwargs[ORIGIN]["token_count"] = len(tokenizer)
    return processor


def _image_processor_class(name: str) -> Any:
    """Pillow's, so that a picture gives the same values wherever it is read."""
    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)


def _divided(settings: dict[str, Any], image_class: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the image processor, and the tokenizer's."""
    names = image_class.valid_kwargs.__annotations__
    for_images = {key: value for key, value in settings.items() if key in names}
    return for_images, {key: value for key, value in settings.items() if key not in names}


def _saved_processor(location: Location, settings: dict[str, Any]) -> ProcessorMixin:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    with tokenizer_folder(location) as folder:
        documents = [read_json(path) for path in map(location.find, SAVED_SETTINGS) if path]
        names = [document["processor_class"] for document in documents if document.get("processor_class")]
        name = names[0] if names else PROCESSOR_MAPPING_NAMES.get(read_config(location).get("model_type", ""))
        if not (isinstance(name, str) and name.endswith("Processor") and hasattr(transformers, name)):
            raise CheckpointError(f"{location}: transformers has no processor {name or 'for this model'}")
        image_processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        for_images, for_text = _divided(settings, type(image_processor))
        if for_images:
            image_processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, **for_images)
        tokenizer = load_tokenizer(location, **for_text)
        stated = ProcessorMixin.get_processor_dict(folder)[0]
        stated = {"chat_template": tokenizer.chat_template} | stated
        stated |= {"image_processor": image_processor, "tokenizer": tokenizer}
        if find_spec("torchvision") is None:  # which every video processor needs
            return _for_images(name, stated)
        processor_class = getattr(transformers, name)
        loaders = {"video_processor": "AutoVideoProcessor", "feature_extractor": "AutoFeatureExtractor"}
        for part in loaders.keys() & processor_class.get_attributes():
            stated[part] = getattr(transformers, loaders[part]).from_pretrained(folder, trust_remote_code=False)
        return processor_class(**_accepted(processor_class, stated))


class _ImagesOnly(ProcessorMixin):
    """Lies between a processor's class and its base, and does without the parts for video and sound."""

    other_media: dict[str, Any]  # their settings, which are saved again

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{key: value for key, value in kwargs.items() if key not in OTHER_MEDIA})

    @classmethod
    def get_attributes(cls) -> list[str]:
        return [name for name in super().get_attributes() if name not in OTHER_MEDIA]

    def prepare_inputs_layout(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("videos") is not None or kwargs.get("audio") is not None:
            raise ValueError("this processor takes text and images, and no video or sound")
        return super().prepare_inputs_layout(*args, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | vars(self).get("other_media", {})

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_processor, (type(self).__name__,), vars(self)


@cache
def _images_only_class(name: str) -> Any:
    own = getattr(transformers, name)
    return type(name, (own, _ImagesOnly), {"__module__": own.__module__})


def _empty_processor(name: str) -> ProcessorMixin:
    return object.__new__(_images_only_class(name))


def _for_images(name: str, stated: dict[str, Any]) -> ProcessorMixin:
    own = (
        PixtralProcessor if name == "PixtralProcessor" and not find_spec("torchvision") else getattr(transformers, name)
    )
    left_out = [part for part in own.get_attributes() if part in OTHER_MEDIA]
    if not left_out:
        return own(**_accepted(own, stated))
    processor = _images_only_class(name)(**_accepted(own, stated) | dict.fromkeys(left_out))
    processor.other_media = {part: stated[part] for part in left_out if part in stated}
    return processor


def _accepted(processor_class: Any, stated: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stated.items() if key in signature(processor_class.__init__).parameters}
