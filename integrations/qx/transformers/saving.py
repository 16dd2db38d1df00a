"""Gives a model's weights back as the tensors of the checkpoint that they came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakSet

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter

from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats import StoredWeight, save_weights
from quant_methods.kernels import ops
from quant_methods.weights.packed import PackedWeight
from qx.fusions import RowRange
from qx.transformers import parallel
from qx.transformers.modules import mark_untied
from qx.transformers.pieces import NamedTensor, cropped_layout


@dataclass(eq=False)
class Origins:
    """Where a model's weights came from, by the model's names."""

    packed: dict[str, list[RowRange[StoredWeight]]] = field(default_factory=dict)
    dense: dict[str, list[RowRange[NamedTensor]]] = field(default_factory=dict)
    extras: dict[str, torch.Tensor] = field(default_factory=dict)  # small ones that the model has no use for, by key
    converters: list[Any] = field(default_factory=list)  # those of transformers that dense tensors went through
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)  # the model's, while transformers builds it

    alive: ClassVar[WeakSet[Origins]] = WeakSet()  # of every model in the process, copies included

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        origins = super().__new__(cls)
        cls.alive.add(origins)
        return origins


class Held(NamedTuple):
    """A piece of a stored module as the model now holds it."""

    piece: RowRange[StoredWeight]
    values: PackedWeight | torch.Tensor


def source_tensors(model: Any, origins: Origins) -> tuple[dict[str, torch.Tensor], bool]:
    """The tensors to save, and whether any is packed. A module that has become dense is saved dense."""
    parallel.refuse_if_sharded(model, "saving")
    state = {
        key: (load_offloaded_parameter(model, key) if value.is_meta else value).cpu()
        for key, value in model.state_dict().items()
    }
    tied = _still_tied(model, state)
    holdings: dict[StoredWeight, list[Held]] = defaultdict(list)
    for name, pieces in origins.packed.items():
        for held in _take(model, name, pieces, state):
            holdings[held.piece.source].append(held)

    tensors, packed = {}, []
    for stored, helds in holdings.items():
        helds.sort(key=lambda held: held.piece.start)
        if all(isinstance(held.values, PackedWeight) for held in helds):
            packed.append((stored, _reassembled(stored, helds)))
        else:
            tensors[f"{stored.name}.weight"] = torch.cat([_dense(held.values, model.dtype) for held in helds])
    tensors |= save_weights(packed)
    for key in [key for key in state if key.endswith(".packed")]:  # tied when loaded, and never stored
        name, data = key.removesuffix(".packed"), state.pop(key)
        if tied.isdisjoint((key, f"{name}.weight")):  # ties given as patterns match the packed keys
            tensors[f"{name}.weight"] = ops.dequantize(data, model.get_submodule(name).layout, model.dtype)

    reverting: Any = SimpleNamespace(_weight_conversions=origins.converters, config=model.config)
    state = revert_weight_conversion(reverting, state)
    tensors |= _dense_sources(state, origins.dense)
    tensors |= {name: values for name, values in state.items() if name not in origins.dense and name not in tied}
    for stored in holdings:
        weight, bias = f"{stored.name}.weight", f"{stored.name}.bias"
        if stored.padding > 1 and weight in tensors and bias in tensors:  # a dense layer is not padded
            tensors[bias] = tensors[bias][: len(tensors[weight])]
    return origins.extras | tensors if packed else tensors, bool(packed)


def _still_tied(model: Any, state: Mapping[str, torch.Tensor]) -> set[str]:
    """The keys that a load will tie again. A head that was given a weight of its own is untied in the config."""
    pairs = model.get_expanded_tied_weights_keys(all_submodels=True)
    if not all(_are_equal(pair, state) for pair in pairs.items()):
        mark_untied(model)
        model.all_tied_weights_keys, pairs = {}, {}
    if not pairs and _always_ties(model.config):  # as T5 does, wherever a tensor is not stored
        pairs = model._tied_weights_keys or {}
    return {key for pair in pairs.items() if _are_equal(pair, state) for key in pair}


def _always_ties(config: Any) -> bool:
    if getattr(config, "tie_word_embeddings", True) or not config.is_encoder_decoder:
        return False
    return type(config).from_dict(config.to_dict()).tie_word_embeddings


def _are_equal(keys: tuple[str, str], state: Mapping[str, torch.Tensor]) -> bool:
    one, other = (state.get(key, state.get(f"{key.removesuffix('weight')}packed")) for key in keys)
    return one is None or other is None or one.equal(other)


def _take(
    model: Any, name: str, pieces: list[RowRange[StoredWeight]], state: dict[str, torch.Tensor]
) -> Iterator[Held]:
    if f"{name}.packed" in state:
        weight = PackedWeight(model.get_submodule(name).layout, state.pop(f"{name}.packed"))
        return map(Held, pieces, _packed_runs(weight, pieces))
    if f"{name}.weight" in state:
        return map(Held, pieces, _runs(state.pop(f"{name}.weight"), pieces))
    raise ValueError(f"{name} is wrapped by an adapter: save the PeftModel, or call merge_and_unload() first")


def _packed_runs(weight: PackedWeight, pieces: list[RowRange[StoredWeight]]) -> Iterator[PackedWeight]:
    """Each piece is one of the weight's parts, or several in a row."""
    if len(pieces) == 1:
        yield weight
        return
    parts = iter(weight.parts)
    for piece in pieces:
        run: list[PackedWeight] = []
        while sum(part.layout.out_features for part in run) < piece.stop - piece.start:
            run.append(next(parts))
        yield PackedWeight.concatenate(run)


def _runs(values: torch.Tensor, pieces: list[RowRange[Any]]) -> list[torch.Tensor]:
    return [values] if len(pieces) == 1 else list(values.split([piece.stop - piece.start for piece in pieces]))


def _dense(values: PackedWeight | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return ops.dequantize(values.data, values.layout, dtype) if isinstance(values, PackedWeight) else values


def _reassembled(stored: StoredWeight, helds: list[Any]) -> PackedWeight:
    piece, whole = helds[0]
    if not piece.is_whole:
        whole = PackedWeight.empty(cropped_layout(piece, whole.layout.in_features))
        for piece, values in helds:
            whole.paste_rows(values, piece.start)
    return PackedWeight(stored.layout, whole.data)


def _dense_sources(
    state: Mapping[str, torch.Tensor], dense: dict[str, list[RowRange[NamedTensor]]]
) -> dict[str, torch.Tensor]:
    runs: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)
    stored = {}
    for name in dense.keys() & state.keys():
        for piece, values in zip(dense[name], _runs(state[name], dense[name]), strict=True):
            runs[piece.source.key][piece.start], stored[piece.source.key] = values, piece.source.tensor
    return {key: _as_stored([run for _, run in sorted(runs[key].items())], stored[key]) for key in runs}


def _as_stored(runs: list[torch.Tensor], stored: StoredTensor) -> torch.Tensor:
    """The source's own bits, which the model's dtype may have rounded, unless the values have changed."""
    values = runs[0] if len(runs) == 1 else torch.cat(runs)
    try:
        source = stored.read()
    except (OSError, CheckpointError):  # the checkpoint is gone
        source = None
    if source is not None:
        loaded = source[: len(values)] if source.ndim == 1 else source  # a bias may be padded
        if torch.equal(loaded.to(values.dtype), values):
            return source
    narrowed = values.to(getattr(torch, stored.dtype), copy=True)
    return narrowed if torch.equal(narrowed.to(values.dtype), values) else values.clone()
