"""Gives a checkpoint that is being written the tokenizer, chat template and other side files of its source."""

from __future__ import annotations

import logging

from quant_methods.checkpoint import Checkpoint
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.writing.side_files import TOKENIZER_FILES, copy_side_files
from quant_methods.checkpoint.writing.writer import CheckpointWriter
from quant_methods.dense.adapter import Adapter
from quant_methods.errors import CheckpointError

logger = logging.getLogger(__name__)


def save_side_files(
    writer: CheckpointWriter, source: Checkpoint, location: Location, gguf_file: str | None, adapter: Adapter | None
) -> None:
    """Those saved with an adapter win, as it was trained with them."""
    folder = writer.side_folder
    if gguf_file is None:
        copy_side_files(location, folder)
    else:
        from qx import load_tokenizer
        from qx.transformers.processor import processor_from_config

        if source.generation_config:
            writer.write_json("generation_config.json", source.generation_config)
        try:
            if "vision_config" in source.config:
                processor_from_config(source.config, location, gguf_file).save_pretrained(folder)
            else:
                load_tokenizer(location, gguf_file=gguf_file).save_pretrained(folder)
        except CheckpointError as error:  # the weights are still of use, with the original model's tokenizer
            logger.warning("qx: warning: no tokenizer is written: %s", error)
    if adapter is not None and adapter.source.is_dir():
        copy_side_files(Location(str(adapter.source)), folder, TOKENIZER_FILES)
