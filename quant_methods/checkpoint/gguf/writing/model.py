"""Writes a checkpoint in qx's own format as a GGUF file."""

from __future__ import annotations

import tempfile
from array import array
from pathlib import Path

from quant_methods.checkpoint.contents import QX_FORMAT, Checkpoint
from quant_methods.checkpoint.gguf.header import TensorInfo
from quant_methods.checkpoint.gguf.model import open_gguf
from quant_methods.checkpoint.gguf.writing.container import Outgoing, write_container
from quant_methods.checkpoint.gguf.writing.settings import check_round_trip, model_metadata
from quant_methods.checkpoint.gguf.writing.tensors import TYPE_NUMBERS, outgoing_tensors
from quant_methods.checkpoint.gguf.writing.tokenizer import generation_metadata, tokenizer_metadata
from quant_methods.checkpoint.location import Location
from quant_methods.errors import CheckpointError
from quant_methods.families.table import require_family


def write_gguf(checkpoint: Checkpoint, out: str | Path, location: Location | None = None) -> None:
    """Write one GGUF file, which appears whole or not at all. No block changes.

    `location` is where the tokenizer is saved. Without one the file has no vocabulary, and takes token ids only.
    """
    if (method := checkpoint.quantization.get("quant_method")) != QX_FORMAT["quant_method"]:
        raise CheckpointError(
            f"only a packed model that came from GGUF can be written as GGUF; this one is {method or 'dense'}"
        )
    out, family = Path(out), require_family(checkpoint.config)
    config = family.with_common_names(checkpoint.config)
    try:
        entries = family.tensors(config)
        metadata, vectors = model_metadata(family, config)
    except KeyError as error:
        raise CheckpointError(f"config.json lacks {error}, which a GGUF file needs") from None
    tensors = outgoing_tensors(checkpoint.tensors, entries, out)
    for name, values in vectors.items():
        info = TensorInfo(name, TYPE_NUMBERS["float32"], (len(values),), out, 0)
        tensors.append(Outgoing(info, [array("f", values).tobytes()]))
    metadata |= tokenizer_metadata(location, config["vocab_size"]) if location else {"tokenizer.ggml.model": "none"}
    metadata |= generation_metadata(checkpoint.generation_config, metadata)

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".qx-") as stage:
        with Path(stage, out.name).open("wb") as file:
            write_container(file, metadata, tensors)
        check_round_trip(checkpoint.config, open_gguf(Location(stage), out.name).config)
        Path(stage, out.name).replace(out)
