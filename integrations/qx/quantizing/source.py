"""The model that is to be quantized, and the rows of tokens to calibrate it on."""

from __future__ import annotations

import hashlib
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.checkpoint.gguf import read_header
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.checkpoint.writing.side_files import adapter_to_merge
from quant_methods.dense.dequantizing import read_adapter
from quant_methods.dense.views import row_runs
from quant_methods.quantize.recipe import Progress, Recipe
from quant_methods.quantize.rtn import require_finite
from qx.exporting import dense_checkpoint
from qx.quantizing.gguf.equivalent import in_gguf_form
from qx.quantizing.skeleton import Skeleton
from qx.quantizing.text import rows_from_file, sample_rows
from qx.transformers import QxConfig
from qx.transformers.meta import config_class
from qx.transformers.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

LARGEST_IN_FLOAT32 = 2**30  # parameters of a model that writes its text so, as many CPUs are slow at 16 bits


class Source:
    """Any checkpoint, dense and with its adapter merged. No weight is read until it is asked for."""

    def __init__(
        self,
        model: str | Path | Location,
        gguf_file: str | None,
        revision: str | None,
        adapter: str | Path | None,
        device: str,
        dtype: str | None = None,
        keep_unused: bool = False,
        mmproj_file: str | None = None,
        as_gguf: bool = False,
    ) -> None:
        self.location, self.gguf_file = find_checkpoint(model, gguf_file, revision=revision)
        self.mmproj_file = mmproj_file
        config = preview_checkpoint(self.location, self.gguf_file, mmproj_file=mmproj_file).config
        config_class(config)  # refuse what can be, before any download
        adapter = adapter_to_merge(self.location, self.gguf_file, adapter)
        self.lora = read_adapter(adapter, config) if adapter else None
        self.stored = open_checkpoint(self.location, self.gguf_file, mmproj_file=mmproj_file)
        self.dense = dense_checkpoint(self.stored, dtype, self.lora, device, keep_unused=keep_unused)
        if as_gguf:
            self.dense = in_gguf_form(self.dense, self.location)
        self.skeleton = Skeleton(self.dense, device)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.location, gguf_file=self.gguf_file)

    def files(self) -> list[Path]:
        """Those that the result depends on."""
        main = self.location.require(self.gguf_file or "config.json")
        if self.gguf_file:
            found = {main, *(info.path for info in read_header(main).tensors.values())}
        else:
            found = {path for path in main.parent.iterdir() if path.suffix in (".safetensors", ".json", ".bin")}
        if self.lora:
            found |= {*self.lora.source.glob("adapter_*")} if self.lora.source.is_dir() else {self.lora.source}
        return sorted(path for path in found if isinstance(path, Path))

    def check_weights(self) -> None:
        """First, so that a fault in the last block does not surface hours later."""
        for key, tensor in self.skeleton.tensors.items():
            if tensor.dtype in FLOAT_DTYPES and tensor.shape:  # a scalar may be an open bound
                for rows in row_runs(tensor):
                    require_finite(tensor.read(rows), key)


class Calibration:
    """Rows that are given are read and checked at once. The model writes its own only when they are needed."""

    def __init__(self, source: Source, recipe: Recipe, given: str | Path | Tensor | None, widest: int) -> None:
        self._source, self._seed, skeleton = source, recipe.seed, source.skeleton
        config = skeleton.model.config.get_text_config(decoder=True)
        self._vocabulary, self._length = config.vocab_size, recipe.row_length
        positions = getattr(config, "max_position_embeddings", None) or 0
        if positions > 0:  # some encoders count from past their padding token
            self._length = min(self._length, positions if skeleton.writes_text else max(positions - 2, 3))
        self._count = recipe.rows or max(32, 8 * widest // self._length)
        if isinstance(given, str | Path):
            given = rows_from_file(Path(given), source.tokenizer, self._count, self._length, recipe.seed)
        if given is not None:
            self._check(given)
        self._given = given
        self.digest = None if given is None else hashlib.sha256(repr(given.tolist()).encode()).hexdigest()

    def rows(self, work_folder: Path, progress: Progress) -> Tensor:
        if self._given is not None:
            return self._given
        saved = work_folder / "rows.pt"
        if not saved.exists():
            save_whole(self._default_rows(progress), saved)
        return torch.load(saved)

    def _check(self, rows: Tensor) -> None:
        is_ids = rows.dim() == 2 and rows.dtype == torch.int64 and rows.numel()
        if not is_ids or not 0 <= rows.min() <= rows.max() < self._vocabulary:
            raise ValueError(f"calibration needs int64 [rows, length] of token ids below {self._vocabulary}")

    def _default_rows(self, progress: Progress) -> Tensor:
        source, skeleton = self._source, self._source.skeleton
        if not skeleton.writes_text:
            logger.warning("qx: warning: the model writes no text, so random tokens are used: --calibration is better")
            vocabulary, generator = min(len(source.tokenizer), self._vocabulary), torch.Generator()
            return torch.randint(vocabulary, (self._count, self._length), generator=generator.manual_seed(self._seed))

        def on_token(done: int, total: int) -> None:
            progress("writing calibration text", done, total, None)

        dtype = torch.float32 if skeleton.model.num_parameters() < LARGEST_IN_FLOAT32 else "auto"
        options = {"gguf_file": source.gguf_file, "dtype": dtype, "device_map": skeleton.device}
        if source.mmproj_file:
            options["mmproj_file"] = source.mmproj_file
        author = type(skeleton.model).from_pretrained(source.location, quantization_config=QxConfig(), **options)
        return sample_rows(author, source.tokenizer, self._count, self._length, self._seed, on_token)


def save_whole(value: Any, path: Path) -> None:
    with path.with_suffix(".new").open("wb") as file:
        torch.save(value, file)
    path.with_suffix(".new").replace(path)
