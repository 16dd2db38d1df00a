"""Filling an engine's model from a staged checkpoint, and checking that nothing was left out."""

from __future__ import annotations

import logging
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EMBEDDINGS, find_module
from quant_methods.formats import find_weights
from quant_methods.kernels import ops
from qx.serving.dense_view import DenseView
from qx.serving.executors import Engine
from qx.serving.handover import Handover
from qx.serving.layers import PackedExpertsMethod, PackedLinearMethod
from qx.serving.staging import read_source
from qx.serving.tracing import Blank, Target

NAMES_SHOWN = 8
HEAD = "lm_head.weight"


def load_model(
    model: Any,
    folder: str,
    dtype: torch.dtype,
    device: torch.device,
    logger: logging.Logger,
    *,
    is_whole: bool,
    engine: Engine,
) -> list[str]:
    """Load through the model's own `load_weights`, and return the name of each packed layer's kernel.

    `is_whole`: this rank has some of every layer and expert.
    """
    checkpoint, shapes = read_source(folder)
    with warnings.catch_warnings(action="ignore"):  # staging has given them
        weights = find_weights(checkpoint)
    view = DenseView(checkpoint, weights, shapes)
    sources = view.sources
    layers = [module for module in model.modules() if _method(module)]
    handover = Handover(engine, checkpoint, dtype, device, logger)
    targets = _trace(model, layers, device)
    plain = {name: p for name, p in model.named_parameters() if not isinstance(p, Blank) and p.is_floating_point()}
    for parameter in plain.values():
        parameter.data.fill_(torch.nan)

    model.load_weights(view.stream(dtype))
    _load_skipped_head(model, view, dtype, is_whole)

    unfilled = [name for name, parameter in plain.items() if parameter.isnan().any()]
    unfilled += [f"{target.name} from row {row}" for target in targets if (row := _first_unfilled(target)) is not None]
    if unfilled:
        absent = f". It has no {_some(shapes['absent'])}" if shapes["absent"] else ""
        raise CheckpointError(f"the checkpoint holds no values for the engine's {_some(unfilled)}{absent}")
    is_whole &= all(target.pieces for target in targets)  # SGLang can leave a rank with only padding for heads
    if is_whole and (unused := [n for n, s in sources.items() if not s.used and not _is_draft(n, checkpoint.config)]):
        raise CheckpointError(f"the engine's model has no place for {_some(unused)}")
    built: dict[Target, Any] = {}
    for layer in layers:
        _check_biases(layer, view.tensors)
    for layer in layers:
        _method(layer).build(layer, device, built, handover)
    model.load_weights, model.qx_folder = _refuse_update, folder

    if expanded := [name for name, source in sources.items() if source.expanded]:
        logger.warning("qx: the engine needs these weights dense, so they are not packed: %s", _some(expanded))
    formats = Counter(stored.format for stored in weights.values())
    summary = ", ".join(f"{count} {name}" for name, count in formats.most_common()) or "no packed weights"
    held = _held_bytes(layers) + handover.nbytes
    logger.info("qx: %s; %d bytes on this rank; %s kernels", summary, held, ops.backend_name(device))
    if handover.is_on:
        logger.info("qx: packed layers: %s", handover.summary())
    return handover.kernels


def _method(module: nn.Module) -> Any:
    method = getattr(module, "quant_method", None)
    return method if isinstance(method, PackedLinearMethod | PackedExpertsMethod) else None


def _trace(model: nn.Module, layers: list[nn.Module], device: torch.device) -> list[Target]:
    """Put blanks in the layers. Tied layers share one."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    blanks: dict[torch.Tensor, Blank] = {}
    for layer in layers:
        for attribute in _method(layer).traced_parameters:
            parameter = getattr(layer, attribute)
            if parameter in blanks:
                blanks[parameter].owner.is_tied = True
            else:
                blanks[parameter] = Blank.replacing(parameter, names[parameter], device)
            setattr(layer, attribute, blanks[parameter])
    return [blank.owner for blank in blanks.values()]


def _load_skipped_head(model: Any, view: DenseView, dtype: torch.dtype, is_whole: bool) -> None:
    """Models that expect a tied head pass over a stored one, whether or not they have a layer for it."""
    stored, embedding = view.tensors.get(HEAD), find_module(view.tensors, EMBEDDINGS)
    if not stored and "lm_head" not in view.sources:
        return
    heads = [parameter for name, parameter in model.named_parameters() if name.endswith(HEAD)]  # not a tied one
    for head in heads:
        if isinstance(head, Blank) and not head.owner.pieces:
            head.weight_loader(head, view.tensor(HEAD, dtype))  # type: ignore[attr-defined]
    if is_whole and stored and not heads and not (embedding and stored.read().equal(view.tensors[embedding].read())):
        raise CheckpointError(f"{stored.name} differs from the embedding, which the engine's model uses as its head")


def _first_unfilled(target: Target) -> int | None:
    rows, columns = target.size
    filled = torch.zeros(rows, dtype=torch.int64, device="cpu")
    for region in (*target.pieces, *target.zeros):
        filled[region.rows.start : region.rows.stop] += len(region.columns)
    short = (filled < columns).nonzero()
    return int(short[0]) if len(short) else None


def _check_biases(layer: nn.Module, tensors: Mapping[str, StoredTensor]) -> None:
    """The engines drop a bias that their layer lacks, since many writers add one of zeros."""
    if getattr(layer, "bias", None) is not None:
        return
    for attribute in _method(layer).traced_parameters:
        for piece in getattr(layer, attribute).owner.pieces.values():
            if (bias := tensors.get(f"{piece.source}.bias")) and bias.read().any():
                raise CheckpointError(f"{bias.name} is not zero, but the engine's layer has no bias")


def _is_draft(name: str, config: Mapping[str, Any]) -> bool:
    """Whether a module belongs to the layers for speculative decoding, which the dense model leaves out as well."""
    layer = re.search(r"\blayers\.(\d+)\.", name)
    beyond = layer and config.get("num_nextn_predict_layers") and int(layer[1]) >= config["num_hidden_layers"]
    return bool(beyond) or "mtp" in name.split(".")


def _held_bytes(layers: list[Any]) -> int:
    held = {layer.qweight for layer in layers if hasattr(layer, "qweight")}
    held |= {w.data for layer in layers if hasattr(layer, "qx_down") for w in (*layer.qx_gate_up, *layer.qx_down)}
    return sum(data.untyped_storage().nbytes() for data in held)


def _refuse_update(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("--quantization qx does not support updating the weights of a running server")


def _some(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
