"""The prompt of `qx generate`, with its pictures, as a model's inputs."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quant_methods.families.names import IMAGE_FRAMES

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image


def read_image(path: Path) -> Image:
    """Upright, as a viewer shows it."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except Image.UnidentifiedImageError:
        raise ValueError(f"--image {path} is not a picture in a format that Pillow reads") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"--image {path} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def encode_text(tokenizer: Any, args: argparse.Namespace) -> dict[str, torch.Tensor]:
    prompt = _prompt(args)
    inputs = _in_template(tokenizer, args, prompt) or tokenizer(prompt, return_tensors="pt")
    if not inputs["input_ids"].numel():
        raise ValueError("the prompt is empty")
    return {name: inputs[name] for name in ("input_ids", "attention_mask") if name in inputs}


def encode_with_images(processor: Any, args: argparse.Namespace, images: list[Image]) -> Any:
    """The pictures come before the text, unless a prompt without a template marks their places itself."""
    prompt = _prompt(args)
    content: list[dict[str, Any]] = [{"type": "image", "image": image} for image in images]
    content.append({"type": "text", "text": prompt})
    mark = str(getattr(processor, "image_token", ""))
    inputs = _in_template(processor, args, content)
    if inputs is None:
        start, end = IMAGE_FRAMES.get(mark, ("", ""))
        framed = getattr(processor, "vision_start_token", start) + mark + getattr(processor, "vision_end_token", end)
        text = prompt if mark in prompt else framed * len(images) + prompt
        if mark and text.count(mark) != len(images):
            raise ValueError(f"the prompt has {mark} {text.count(mark)} times, for {len(images)} pictures")
        inputs = processor(text=[text], images=[images], return_tensors="pt")
    if mark and mark not in processor.tokenizer.decode(inputs["input_ids"][0]):
        raise ValueError(f"the chat_template of {args.model} leaves pictures out. --raw does without it")
    return inputs


def _prompt(args: argparse.Namespace) -> str:
    return sys.stdin.read().removeprefix("\ufeff") if args.prompt == "-" else args.prompt


def _in_template(encoder: Any, args: argparse.Namespace, content: str | list[dict[str, Any]]) -> Any:
    """None if there is no chat template, or none is wanted."""
    from jinja2 import TemplateError

    if args.raw or not encoder.chat_template:
        if args.system is not None:
            raise ValueError(f"--system needs a chat template, and {args.model} has none")
        return None
    system = args.system if isinstance(content, str) else [{"type": "text", "text": args.system}]
    chat = [{"role": "system", "content": system}] if args.system is not None else []
    chat.append({"role": "user", "content": content})
    try:
        return encoder.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_tensors="pt", return_dict=True
        )
    except (TemplateError, TypeError) as error:  # a template for text alone adds a list to a string
        raise ValueError(f"the chat_template of {args.model} fails: {error}. --raw does without it") from error
