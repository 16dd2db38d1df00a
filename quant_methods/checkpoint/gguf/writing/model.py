"""A checkpoint's tensors under llama.cpp's names and conventions, and the file that holds them."""

from __future__ import annotations

import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from quant_methods.checkpoint.contents import QX_FORMAT, Checkpoint
from quant_methods.checkpoint.gguf.header import TensorInfo
from quant_methods.checkpoint.gguf.model import open_gguf
from quant_methods.checkpoint.gguf.slots import Slot, model_slots
from quant_methods.checkpoint.gguf.types import BLOCK_TYPES, DENSE_TYPES
from quant_methods.checkpoint.gguf.views import stored_rows
from quant_methods.checkpoint.gguf.writing.container import Outgoing, write_container
from quant_methods.checkpoint.gguf.writing.settings import check_round_trip, model_metadata
from quant_methods.checkpoint.gguf.writing.tokenizer import tokenizer_metadata
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError

TYPE_NUMBERS = {block.name: kind for kind, block in BLOCK_TYPES.items()} | {v: k for k, v in DENSE_TYPES.items()}
SUFFIXES = ("weight", *(block.name for block in BLOCK_TYPES.values()))


def write_gguf(checkpoint: Checkpoint, out: str | Path, location: Location | None = None) -> None:
    """Write a checkpoint in qx's own format as one GGUF file, which appears whole or not at all. No block changes.

    `location` is where its tokenizer is saved. Without one the file has no vocabulary, and takes token ids only.
    """
    if (method := checkpoint.quantization.get("quant_method")) != QX_FORMAT["quant_method"]:
        raise CheckpointError(
            f"only a packed model that came from GGUF can be written as GGUF; this one is {method or 'dense'}"
        )
    out, config = Path(out), checkpoint.config
    tensors = _outgoing_tensors(checkpoint, out)
    try:
        metadata, factors = model_metadata(config)
    except KeyError as error:
        raise CheckpointError(f"config.json lacks {error}, which a GGUF file needs") from None
    metadata |= tokenizer_metadata(location, config["vocab_size"]) if location else {"tokenizer.ggml.model": "none"}
    metadata |= _end_of_turn(checkpoint, metadata.get("tokenizer.ggml.eos_token_id"))
    for name, values in factors.items():
        info = TensorInfo(name, TYPE_NUMBERS["float32"], (len(values),), out, 0)
        tensors.append(Outgoing(info, [array("f", values).tobytes()]))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".qx-") as stage:
        with Path(stage, out.name).open("wb") as file:
            write_container(file, metadata, tensors)
        check_round_trip(config, open_gguf(Location(stage), out.name).config)
        Path(stage, out.name).replace(out)


def _end_of_turn(checkpoint: Checkpoint, eos: int | None) -> dict[str, Any]:
    stops = (checkpoint.generation_config or {}).get("eos_token_id")
    others = [stop for stop in stops if stop != eos] if isinstance(stops, list) else []
    return dict(zip(("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"), others, strict=False))


def _outgoing_tensors(checkpoint: Checkpoint, out: Path) -> list[Outgoing]:
    """One that is missing shows when the file is read back."""
    slots, unused = model_slots(checkpoint.config), dict(checkpoint.tensors)
    tensors = []
    for stem, slot in slots.items():
        is_stacked = len(slot.shape) == 3
        modules = [slot.module.format(index) for index in range(slot.shape[0])] if is_stacked else [slot.module]
        for suffix in (*SUFFIXES, "bias"):
            parts = [unused.pop(key) for module in modules if (key := f"{module}.{suffix}") in unused]
            if parts and (len(parts) < len(modules) or len({part.dtype for part in parts}) > 1):
                raise CheckpointError(f"{parts[0]}: GGUF needs all of a layer's experts, and in one type")
            if parts:
                tensors.append(_outgoing(stem, slot, suffix, parts, out))
    for tensor in unused.values():
        raise CheckpointError(f"{tensor} has no place in a GGUF file")
    return tensors


def _outgoing(stem: str, slot: Slot, suffix: str, parts: list[StoredTensor], out: Path) -> Outgoing:
    shape = slot.shape[:1] if suffix == "bias" else slot.shape
    slot = replace(slot, conv1d=slot.conv1d and suffix == "weight")
    type_name = suffix
    if suffix in ("weight", "bias"):
        # llama.cpp adds and scales by float32 only.
        type_name = "float32" if len(shape) == 1 or stem == "position_embd" else parts[0].dtype
    if type_name not in TYPE_NUMBERS:
        raise CheckpointError(f"{parts[0]} has a type that GGUF lacks")
    info = TensorInfo(f"{stem}.{'bias' if suffix == 'bias' else 'weight'}", TYPE_NUMBERS[type_name], shape, out, 0)
    wanted = info.stored().shape[-2:][:: -1 if slot.conv1d else 1]
    for part in parts:
        if part.shape != wanted or (part.dtype == "uint8") != info.is_packed:
            raise CheckpointError(
                f"{part} does not fit config.json, which implies {info.stored().dtype} {list(wanted)}"
            )
    return Outgoing(info, _chunks(parts, slot, info.stored().dtype))


def _chunks(parts: list[StoredTensor], slot: Slot, dtype: str) -> Iterator[bytes]:
    import torch

    for part in parts:
        tensor = part.read().to(getattr(torch, dtype))
        if slot.conv1d:
            tensor = tensor.T
        if slot.plus_one:
            tensor = tensor + 1
        if slot.interleaved[0]:
            tensor = tensor[stored_rows(torch.arange(len(tensor), device="cpu"), *slot.interleaved).argsort()]
        yield tensor.contiguous().view(torch.uint8).numpy().tobytes()
