"""The formats that hold integer codes with a scale and a zero point a group: their tensors and configs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quant_methods.checkpoint.tensors import StoredTensor, from_bits
from quant_methods.checkpoint.writing.writer import CheckpointWriter
from quant_methods.families.names import EMBEDDINGS, HEAD, POSITION_EMBEDDINGS, leaf
from quant_methods.formats.awq import awq_tensors
from quant_methods.formats.bits import pack_stream
from quant_methods.formats.gptq import gptq_tensors
from quant_methods.quantize.rtn import Rounded
from quant_methods.quantize.schemes import AWQ_VERSIONS, COMPRESSED_TENSORS, GPTQ_FORMATS, Scheme

SIDE_FILES = {"gptq": "quantize_config.json", "exl3": "quantization_config.json"}


def module_tensors(format: str, rounded: Rounded, groups: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    """A module's tensors by suffix. `groups` holds each input's group."""
    codes, scales, zeros = (field.cpu() for field in rounded)
    groups = groups.cpu().int()
    if format in AWQ_VERSIONS:
        return awq_tensors(codes, scales, zeros, AWQ_VERSIONS[format], scheme.group_size)
    if format == COMPRESSED_TENSORS:
        return _pack_quantized(Rounded(codes, scales, zeros), groups, scheme)
    mirrored = zeros == 0
    if format == "gptq" and mirrored.any():
        # Version 1 stores a zero point less one, and readers disagree on what 0 becomes. The mirrored grid is equal.
        top = 2**scheme.bits - 1
        codes = torch.where(mirrored[:, groups], top - codes, codes)
        scales, zeros = torch.where(mirrored, -scales, scales), zeros.masked_fill(mirrored, top)
    return gptq_tensors(codes, scales, zeros, groups, scheme.bits, GPTQ_FORMATS[format])


def _pack_quantized(rounded: Rounded, groups: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    def words(codes: Tensor) -> Tensor:
        return from_bits(pack_stream(codes.contiguous().numpy(), scheme.bits, 4), "int32")

    tensors = {"weight_packed": words(rounded.codes), "weight_scale": rounded.scales}
    tensors["weight_shape"] = torch.tensor(rounded.codes.shape)
    if not scheme.sym:
        tensors["weight_zero_point"] = words(rounded.zeros.T).T.contiguous()
    if scheme.act_order:
        tensors["weight_g_idx"] = groups
    return tensors


def dense_layers(tensors: Mapping[str, StoredTensor]) -> list[str]:
    """The modules among dense tensors that a reader might take for quantized linear layers."""
    names = (key.removesuffix(".weight") for key, t in tensors.items() if key.endswith(".weight") and len(t.shape) == 2)
    return [name for name in names if leaf(name) not in EMBEDDINGS + POSITION_EMBEDDINGS]


def quantization_config(format: str, schemes: Mapping[str, Scheme], dense: Sequence[str]) -> dict[str, Any]:
    """`schemes` has each quantized module's, and `dense` names the linear layers that are not quantized."""
    usual = Counter(schemes.values()).most_common(1)[0][0]
    if format in AWQ_VERSIONS:
        config = {"quant_method": "awq", "bits": 4, "group_size": usual.group_size, "zero_point": True}
        skipped = [name for name in dense if name != HEAD]
        return {**config, "version": AWQ_VERSIONS[format], "modules_to_not_convert": skipped or None}
    if format == COMPRESSED_TENSORS:
        return _compressed_tensors_config(schemes, usual, dense)
    dynamic: dict[str, Any] = {f"-:{re.escape(name)}$": {} for name in dense if name != HEAD}
    dynamic |= {f"+:{re.escape(name)}$": _gptq_keys(scheme) for name, scheme in schemes.items() if scheme != usual}
    config = {"quant_method": "gptq", "checkpoint_format": GPTQ_FORMATS[format], **_gptq_keys(usual)}
    return {**config, "lm_head": HEAD in schemes, "pack_dtype": "int32", **({"dynamic": dynamic} if dynamic else {})}


def publish(writer: CheckpointWriter, config: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Finish a checkpoint, with its quantization config wherever the format's own tools put it."""
    side_file = SIDE_FILES.get(settings["quant_method"])
    if side_file:
        writer.write_json(side_file, settings)
    writer.commit({**config, "quantization_config": settings})


def _gptq_keys(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.sym, "desc_act": scheme.act_order}


def _compressed_tensors_config(schemes: Mapping[str, Scheme], usual: Scheme, dense: Sequence[str]) -> dict[str, Any]:
    targets = {usual: ["Linear"]}
    for name, scheme in schemes.items():
        if scheme != usual:
            targets.setdefault(scheme, []).append(name)
    groups = {}
    for index, (scheme, names) in enumerate(targets.items()):
        grouped = scheme.group_size > 0
        weights = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.sym, "dynamic": False}
        weights |= {"strategy": "group" if grouped else "channel", "group_size": scheme.group_size if grouped else None}
        weights["actorder"] = "group" if scheme.act_order else None
        groups[f"group_{index}"] = {"targets": names, "weights": weights, "format": "pack-quantized"}
    ignored = sorted({*dense, HEAD} - schemes.keys())
    config = {"quant_method": COMPRESSED_TENSORS, "format": "pack-quantized", "quantization_status": "compressed"}
    return {**config, "config_groups": groups, "ignore": ignored}
