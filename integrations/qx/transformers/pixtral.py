"""Mistral 3's processor where there is no torchvision, without which transformers' own cannot be imported."""

from __future__ import annotations

from typing import Any

from transformers import BatchFeature
from transformers.processing_utils import ProcessingKwargs, ProcessorMixin


class PixtralProcessor(ProcessorMixin):
    """It is saved under this name, so stock transformers loads its own class in its place."""

    def __init__(
        self,
        image_processor: Any = None,
        tokenizer: Any = None,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
        chat_template: Any = None,
        image_token: str = "[IMG]",
        image_break_token: str = "[IMG_BREAK]",
        image_end_token: str = "[IMG_END]",
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)
        self.patch_size, self.spatial_merge_size = patch_size, spatial_merge_size
        self.image_token, self.image_break_token, self.image_end_token = image_token, image_break_token, image_end_token
        self.image_token_id = tokenizer.convert_tokens_to_ids(image_token)

    def __call__(self, images: Any = None, text: Any = None, **kwargs: Any) -> BatchFeature:
        if kwargs.pop("videos", None) is not None or kwargs.pop("audio", None) is not None:
            raise ValueError("this processor takes text and images, and no video or sound")
        known: Any = ProcessingKwargs
        options = self._merge_kwargs(known, tokenizer_init_kwargs=self.tokenizer.init_kwargs, **kwargs)
        side = self.patch_size * self.spatial_merge_size
        data: dict[str, Any] = {}
        if images is not None:
            data |= self.image_processor(
                images, **options["images_kwargs"] | {"patch_size": side, "return_tensors": "pt"}
            )
        if text is not None:
            sizes = data["image_sizes"].tolist() if data else []
            grids = [self._grid(height // side, width // side) for height, width in sizes]
            texts = [text] if isinstance(text, str) else list(text)
            options["text_kwargs"]["return_tensors"] = "pt"
            data |= self.tokenizer(self._filled(texts, grids) if grids else texts, **options["text_kwargs"])
        return BatchFeature(data)

    def _grid(self, rows: int, columns: int) -> str:
        return self.image_break_token.join([self.image_token * columns] * rows) + self.image_end_token

    def _filled(self, texts: list[str], grids: list[str]) -> list[str]:
        """Each image token becomes the next picture's grid."""
        split = [text.split(self.image_token) for text in texts]
        marks = sum(len(pieces) - 1 for pieces in split)
        if marks != len(grids):
            raise ValueError(f"the text has {self.image_token} {marks} times, for {len(grids)} pictures")
        left = iter(grids)
        return [first + "".join(next(left) + piece for piece in rest) for first, *rest in split]
