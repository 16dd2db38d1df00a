"""The parts of writing a checkpoint that need transformers: checking it against its class, and a GGUF's tokenizer."""

from __future__ import annotations

import logging
import re

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.writing.side_files import TOKENIZER_FILES, copy_side_files
from quant_methods.checkpoint.writing.writer import CheckpointWriter
from quant_methods.dense import dequantizing
from quant_methods.dense.adapter import Adapter
from quant_methods.dense.blueprint import Blueprint
from quant_methods.errors import CheckpointError
from quant_methods.families.storage import storage_of
from quant_methods.inspection import completeness

logger = logging.getLogger(__name__)


def dense_checkpoint(
    checkpoint: Checkpoint,
    dtype: str | None = None,
    adapter: Adapter | None = None,
    device: str = "cpu",
    keep_unused: bool = False,
) -> Checkpoint:
    """`quant_methods.dense.dequantizing.dense_checkpoint`, with the best blueprint at hand.

    `keep_unused` keeps the dense tensors that transformers has no use for, and another engine may have.
    """
    blueprint = _blueprint(checkpoint, adapter)
    if blueprint:
        blueprint.keeps_unused = keep_unused
    return dequantizing.dense_checkpoint(checkpoint, dtype, adapter, device, blueprint)


def _blueprint(checkpoint: Checkpoint, adapter: Adapter | None) -> Blueprint | None:
    config = checkpoint.config
    if "model_type" not in config or (_is_plain(checkpoint) and not (adapter and adapter.brings_a_head)):
        return None  # importing transformers takes seconds
    try:
        from qx.transformers.blueprint import model_blueprint

        return model_blueprint(checkpoint, adapter)
    except ImportError as error:  # of transformers, or of what it needs for this model
        logger.warning("qx: warning: the result is not checked against its model class: %s", str(error).strip())
        return None


def _is_plain(checkpoint: Checkpoint) -> bool:
    """Whether qx's own tables know all of its modules."""
    config, storage = checkpoint.config, storage_of(checkpoint.config)
    is_listed = "text_config" not in config and (storage.fused is not None or storage.conv1d)
    has_other_head = re.search("For(?!CausalLM)", str(config.get("architectures")))
    return is_listed and not has_other_head and completeness.is_known(checkpoint)


def save_side_files(
    writer: CheckpointWriter, source: Checkpoint, location: Location, gguf_file: str | None, adapter: Adapter | None
) -> None:
    """The tokenizer, chat template and the like. Those saved with an adapter win, as it was trained with them."""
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
