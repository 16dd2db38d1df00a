"""Messages, with their pictures, as a model's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from quant_methods.families.names import IMAGE_FRAMES

if TYPE_CHECKING:
    from PIL.Image import Image


_WITHOUT_TEMPLATE = "`qx generate --raw` does without it"


class Message(NamedTuple):
    role: str
    text: str
    images: Sequence[Image] = ()  # they come before the text


def read_image(path: Path) -> Image:
    """Upright, as a viewer shows it."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except Image.UnidentifiedImageError:
        raise ValueError(f"{path} is not a picture in a format that Pillow reads") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error


class PromptEncoder:
    """`name` is the model's, for errors. `think` is passed to the chat template, unless it is None."""

    def __init__(self, name: str, tokenizer: Any, processor: Any = None, think: bool | None = None) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.processor = processor
        self.variables = {} if think is None else {"enable_thinking": think}

    @property
    def has_template(self) -> bool:
        return bool((self.processor or self.tokenizer).chat_template)

    def encode_chat(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> dict[str, Any]:
        from jinja2 import TemplateError

        if self.processor is None:
            chat = [{"role": message.role, "content": message.text} for message in messages]
        else:
            chat = [{"role": message.role, "content": _parts(message)} for message in messages]
        options = {"add_generation_prompt": add_generation_prompt, "tokenize": True, "return_dict": True}
        try:
            encoder = self.processor or self.tokenizer
            inputs = encoder.apply_chat_template(chat, return_tensors="pt", **options, **self.variables)
        except (TemplateError, TypeError) as error:  # a template for text alone adds a list to a string
            raise ValueError(f"the chat_template of {self.name} fails: {error}. {_WITHOUT_TEMPLATE}") from error
        return self._checked(inputs, any(message.images for message in messages))

    def encode_raw(self, message: Message) -> dict[str, Any]:
        """Without a template. The text may mark the places of the pictures itself."""
        if not message.images:
            return self._checked(self.tokenizer(message.text, return_tensors="pt"), has_images=False)
        mark, count = self._image_mark, len(message.images)
        start, end = IMAGE_FRAMES.get(mark, ("", ""))
        start = getattr(self.processor, "vision_start_token", start)
        end = getattr(self.processor, "vision_end_token", end)
        text = message.text if mark in message.text else f"{start}{mark}{end}" * count + message.text
        if mark and text.count(mark) != count:
            raise ValueError(f"the prompt has {mark} {text.count(mark)} times, for {count} pictures")
        inputs = self.processor(text=[text], images=[list(message.images)], return_tensors="pt")
        return self._checked(inputs, has_images=True)

    @property
    def _image_mark(self) -> str:
        return str(getattr(self.processor, "image_token", ""))

    def _checked(self, inputs: Any, has_images: bool) -> dict[str, Any]:
        if not inputs["input_ids"].numel():
            raise ValueError("the prompt is empty")
        if not has_images:
            return text_inputs(inputs)
        if self._image_mark not in self.tokenizer.decode(inputs["input_ids"][0]):
            raise ValueError(f"the chat_template of {self.name} leaves pictures out. {_WITHOUT_TEMPLATE}")
        return dict(inputs)


def text_inputs(inputs: Any) -> dict[str, Any]:
    return {name: inputs[name] for name in ("input_ids", "attention_mask") if name in inputs}


def _parts(message: Message) -> Any:
    images = [{"type": "image", "image": image} for image in message.images]
    return [*images, {"type": "text", "text": message.text}]
