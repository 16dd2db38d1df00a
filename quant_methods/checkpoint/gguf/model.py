"""A GGUF model as the safetensors checkpoint that transformers would expect."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from quant_methods.checkpoint.contents import QX_FORMAT, Checkpoint
from quant_methods.checkpoint.gguf import views
from quant_methods.checkpoint.gguf.config import model_config
from quant_methods.checkpoint.gguf.header import Header, TensorInfo, read_header
from quant_methods.checkpoint.gguf.rope import ROPE_TENSORS
from quant_methods.checkpoint.gguf.slots import ARCHITECTURES, Slot, model_slots
from quant_methods.checkpoint.gguf.vocabulary import generation_config, special_token_ids
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.tensors import StoredTensor, transposed
from quant_methods.errors import CheckpointError


def open_gguf(location: Location, file_name: str) -> Checkpoint:
    """A packed matrix appears as the uint8 tensor `<module>.<type name>`, [out, bytes a row], of raw ggml blocks."""
    header = open_header(location, file_name)
    config = model_config(header)
    tensors = _model_tensors(header, config)
    config |= special_token_ids(header.metadata, config["vocab_size"])
    return Checkpoint(config, dict(QX_FORMAT), tensors, generation_config(header.metadata, config["vocab_size"]))


def open_header(location: Location, file_name: str) -> Header:
    """The header of a file in a folder or on the Hub, with those of its other splits."""
    return read_header(
        location.require(file_name), lambda name: location.find(str(PurePosixPath(file_name).with_name(name)))
    )


def _model_tensors(header: Header, config: dict[str, Any]) -> dict[str, StoredTensor]:
    wanted = _wanted_tensors(header, model_slots(config))
    in_config = ROPE_TENSORS.get(ARCHITECTURES[config["model_type"]], ())
    for name in header.tensors:
        if name not in wanted and name not in in_config:
            raise CheckpointError(
                f"{header.path} has the tensor {name}, for which {config['architectures'][0]} has no place"
            )
    tensors: dict[str, StoredTensor] = {}
    for name, slot in wanted.items():
        if name not in header.tensors:
            raise CheckpointError(f"{header.path} has no tensor {name}")
        tensors.update(_convert(header.tensors[name], slot))
    return tensors


def _wanted_tensors(header: Header, slots: dict[str, Slot]) -> dict[str, Slot]:
    """Settle the file's choices: a head of its own or a tied one, and fused or separate projections."""
    dropped: set[str] = set()
    for stem, slot in slots.items():
        if f"{stem}.weight" in header.tensors:
            dropped.update(slot.replaces)
        elif slot.replaces or stem == "output":
            dropped.add(stem)
    return {
        f"{stem}.{kind}": slot
        for stem, slot in slots.items()
        if stem not in dropped
        for kind in (("weight", "bias") if slot.has_bias else ("weight",))
    }


def _convert(info: TensorInfo, slot: Slot) -> Iterator[tuple[str, StoredTensor]]:
    kind = info.name.rpartition(".")[2]
    shape = slot.shape[:1] if kind == "bias" else slot.shape
    if info.shape != shape:
        raise CheckpointError(
            f"{info.path}: {info.name} has the shape {list(info.shape)}, but the metadata implies {list(shape)}"
        )
    if info.is_packed and len(shape) == 1:
        raise CheckpointError(f"{info.path}: {info.name} is {info.type_name.upper()}, but a vector must be dense")
    suffix = info.type_name if info.is_packed else kind
    if len(shape) == 3:
        stride = info.nbytes // shape[0]
        for index in range(shape[0]):
            expert = replace(info, name=f"{info.name}[{index}]", shape=shape[1:], offset=info.offset + index * stride)
            yield f"{slot.module.format(index)}.{suffix}", expert.stored()
        return
    tensor = views.deinterleaved(info.stored(), *slot.interleaved)
    if slot.plus_one:
        tensor = views.minus_one(tensor)
    if slot.conv1d and suffix == "weight":
        tensor = transposed(tensor)
    yield f"{slot.module}.{suffix}", tensor
