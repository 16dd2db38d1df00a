"""Filling an engine's model from a staged checkpoint, and checking that nothing was left out."""

from __future__ import annotations

import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EMBEDDINGS, HEADS, find_module, is_multimodal, leaf
from quant_methods.formats import find_weights
from quant_methods.kernels import ops
from qx.serving.configs import text_section
from qx.serving.dense_view import DenseView
from qx.serving.executors import Engine
from qx.serving.handover import Handover
from qx.serving.layers import PackedExpertsMethod, PackedLinearMethod
from qx.serving.reloading import BuiltLayer
from qx.serving.staging import read_source, restage
from qx.serving.tracing import Blank, Target

NAMES_SHOWN = 8
HEAD = "lm_head.weight"
KEYS_AND_VALUES = re.compile(r"\blayers\.(\d+)\.self_attn\.(k_norm\.weight|qkv_proj\.weight from row [1-9]\d*)$")
# The engines read sentence-transformers' dense layers as they build a model. SGLang's BERT has no use for the other.
NOT_STORED = re.compile(r"\.projector\.\d+\.(weight|bias)$|\.position_ids$")


@dataclass(frozen=True)
class Share:
    """How much of a checkpoint a model takes."""

    is_whole: bool = True  # this rank has some of every layer and expert
    pools: bool = False  # it gives vectors or scores, and so needs no head
    is_drafter: bool = False  # it is a model's block for further tokens, and borrows that model's embedding and head


@dataclass(frozen=True)
class Loaded:
    """What a model keeps for loading other weights."""

    fill: Callable[..., list[str]]
    plain: dict[str, torch.Tensor]
    form: str


def load_model(
    model: Any,
    folder: str,
    dtype: torch.dtype,
    device: torch.device,
    logger: logging.Logger,
    share: Share,
    engine: Engine,
) -> list[str]:
    """Load through the model's own `load_weights`, and return the name of each packed layer's kernel."""
    layers = [module for module in model.modules() if _method(module)]
    traced = {getattr(layer, name) for layer in layers for name in _method(layer).traced_parameters}
    plain = {name: p for name, p in model.named_parameters() if p not in traced and _must_be_loaded(name, p, share)}
    del traced
    fill = partial(_fill, dtype=dtype, device=device, logger=logger, share=share, engine=engine)
    view = _open(folder)
    kernels = fill(model, view, plain)
    model.load_weights, model.qx_folder, model.qx_loaded = _refuse_update, folder, Loaded(fill, plain, view.form())
    return kernels


def reload_model(model: Any, path: str) -> None:
    """Load a checkpoint of the same architecture and formats in place. Any other is refused before a weight changes."""
    folder, loaded = restage(path, model.qx_folder), model.qx_loaded
    view = _open(folder)
    if view.form() != loaded.form:
        raise CheckpointError(f"{path} has another config, or other tensors or formats, than the model being served")
    held = set(model.parameters())
    plain = {name: parameter for name, parameter in loaded.plain.items() if parameter in held}
    previous = {layer: BuiltLayer(layer) for layer in model.modules() if _method(layer)}
    del model.load_weights
    try:
        with torch.no_grad():
            loaded.fill(model, view, plain, after_building=lambda layer: previous[layer].take_new_values())
    finally:
        model.load_weights = _refuse_update
        for layer in previous.values():
            layer.restore()
    model.qx_folder = folder


def _open(folder: str) -> DenseView:
    checkpoint, shapes = read_source(folder)
    with warnings.catch_warnings(action="ignore"):  # staging has given them
        return DenseView(checkpoint, find_weights(checkpoint), shapes)


def _fill(
    model: Any,
    view: DenseView,
    plain: dict[str, torch.Tensor],
    dtype: torch.dtype,
    device: torch.device,
    logger: logging.Logger,
    share: Share,
    engine: Engine,
    after_building: Callable[[nn.Module], None] = lambda layer: None,
) -> list[str]:
    """`plain` has the parameters that the engine fills itself."""
    checkpoint, weights, shapes, sources = view.checkpoint, view.weights, view.shapes, view.sources
    layers = [module for module in model.modules() if _method(module)]
    handover = Handover(engine, checkpoint, dtype, device, logger)
    targets = _trace(model, layers, device)
    for parameter in plain.values():
        parameter.data.fill_(torch.nan)

    model.load_weights(view.stream(dtype))
    if not (share.pools or share.is_drafter):
        _load_skipped_head(model, view, dtype, share.is_whole)

    unfilled = [name for name, parameter in plain.items() if parameter.isnan().any()]
    unfilled += [f"{target.name} from row {row}" for target in targets if (row := _first_unfilled(target)) is not None]
    unfilled = [name for name in unfilled if not _is_unread(name, checkpoint.config)]
    if unfilled:
        absent = f". It has no {_some(shapes['absent'])}" if shapes["absent"] else ""
        raise CheckpointError(f"the checkpoint holds no values for the engine's {_some(unfilled)}{absent}")
    # SGLang can leave a rank with only padding for heads.
    takes_all = share.is_whole and not share.is_drafter and all(target.pieces for target in targets)
    unused = [
        name for name, source in sources.items() if not (source.used or _is_spare(name, checkpoint.config, share))
    ]
    if takes_all and unused:
        raise CheckpointError(f"the engine's model has no place for {_some(unused)}")
    built: dict[Target, Any] = {}
    for layer in layers:
        _check_biases(layer, view.tensors)
    for layer in layers:
        _method(layer).build(layer, device, built, handover)
        after_building(layer)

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
    is_wrapper = "base_layer" in module._modules  # of an adapter, which shows its layer's method too
    method = None if is_wrapper else getattr(module, "quant_method", None)
    return method if isinstance(method, PackedLinearMethod | PackedExpertsMethod) else None


def _must_be_loaded(name: str, parameter: torch.Tensor, share: Share) -> bool:
    if not parameter.is_floating_point():
        return False
    is_borrowed = share.is_drafter and leaf(name.removesuffix(".weight")) in (*EMBEDDINGS, *HEADS, "head")
    return not (is_borrowed or NOT_STORED.search(name))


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
        vars(layer)["qx_placeholders"] = {name: getattr(layer, name) for name in _method(layer).traced_parameters}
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


def _is_unread(unfilled: str, config: dict[str, Any]) -> bool:
    """SGLang builds keys and values also for the layers of Gemma 4 that take another layer's."""
    text, match = text_section(config), KEYS_AND_VALUES.search(unfilled)
    shared = text.get("num_kv_shared_layers")
    return bool(match and shared and int(match[1]) >= text["num_hidden_layers"] - shared)


def _is_spare(name: str, config: dict[str, Any], share: Share) -> bool:
    """Whether the engine may leave a module out: a tower, an embedding model's head, or a block for further tokens."""
    return is_multimodal(name) or (share.pools and leaf(name) in HEADS) or is_draft_module(name, config)


def is_draft_module(name: str, config: dict[str, Any]) -> bool:
    text, layer = text_section(config), re.search(r"\blayers\.(\d+)\.", name)
    is_beyond = layer and text.get("num_nextn_predict_layers") and int(layer[1]) >= text["num_hidden_layers"]
    return bool(is_beyond) or "mtp" in name.split(".")


def _held_bytes(layers: list[Any]) -> int:
    held = {layer.qweight for layer in layers if hasattr(layer, "qweight")}
    held |= {w.data for layer in layers if hasattr(layer, "qx_down") for w in (*layer.qx_gate_up, *layer.qx_down)}
    return sum(data.untyped_storage().nbytes() for data in held)


def _refuse_update(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("--quantization qx takes new weights only from a checkpoint on disk")


def _some(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
