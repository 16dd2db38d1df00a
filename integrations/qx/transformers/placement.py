"""Gives each parameter of a model its source in a checkpoint, and fails unless the two account for each other."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
from torch import nn

from quant_methods.checkpoint import Checkpoint
from quant_methods.checkpoint.tensors import keeping_files_open
from quant_methods.errors import CheckpointError
from quant_methods.families.names import AFTER_POOLING, EXPERT_KEY
from quant_methods.formats import find_weights
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.matrices import round_up
from qx.fusions import RowRange, find_pieces, split_rows
from qx.seams import SeamError, engine_seams
from qx.transformers import experts, omissions
from qx.transformers.batches import BatchConverter, ExpertsAside, Readers
from qx.transformers.config import QxConfig
from qx.transformers.dtypes import DtypeSource, lead_with_float, mark_dtype
from qx.transformers.modules import mark_untied, matrix_shapes, pack
from qx.transformers.names import Names
from qx.transformers.pieces import (
    DenseWeight,
    NamedTensor,
    joined_layout,
    joined_stack,
    read_dense,
    read_packed,
    unstack_experts,
)
from qx.transformers.rounding import round_matrices
from qx.transformers.saving import Origins


@dataclass
class LazyTensor:
    """Read when transformers indexes it, like a slice of a safetensors file."""

    read: Callable[[], torch.Tensor]
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = self.read()
        return tensor if index is Ellipsis else tensor[index].clone(memory_format=torch.contiguous_format)

    def get_shape(self) -> list[int]:
        return list(self.shape)


class Placement:
    """Packs the modules of a model on the meta device, and builds the lazy `state_dict` that fills it."""

    @engine_seams("transformers")
    @keeping_files_open()
    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        settings: QxConfig,
        key_mapping: dict[str, str] | None,
        ignore_mismatched_sizes: bool = False,
    ) -> None:
        self.model, self.exact, self.quantization = model, settings.exact, checkpoint.quantization
        self.names = Names(model, key_mapping)
        self.ignore_mismatched_sizes = ignore_mismatched_sizes
        self.dtype = torch.get_default_dtype()
        self.dtype_sources = {dtype: DtypeSource(dtype) for dtype in (self.dtype, torch.float32)}
        self.kept_in_float32 = [re.compile(glob.replace("*", ".*")) for glob in model._get_dtype_plan(self.dtype)]
        self.has_new_task = omissions.serves_another_task(model, checkpoint.config)
        self.origins = Origins()
        self.state_dict: dict[str, LazyTensor] = {}
        self.batches: dict[str, Readers] = defaultdict(dict)
        self.aside = ExpertsAside()

        weights = find_weights(checkpoint)
        claimed = {key for weight in weights.values() for key in weight.tensors}
        # Both under the model's names.
        dense_keys = self._rename(key for key in checkpoint.tensors if key not in claimed)
        self.dense = {name: NamedTensor(key, checkpoint.tensors[key]) for name, key in dense_keys.items()}
        weight_keys = self._rename(f"{name}.weight" for name in weights)
        self.packed = {_module_of(name): weights[_module_of(key)] for name, key in weight_keys.items()}
        if settings.format and weights:
            raise CheckpointError(f"{model.name_or_path} is quantized already: load it with QxConfig(), and no format")

        self.names.ignored += omissions.cut_layers(model, checkpoint.config)
        omissions.drop_absent_poolers(model, [*self.dense, *self.packed])
        self._split_experts(all_of_them=bool(settings.format))
        if settings.format:
            self.packed, self.quantization = round_matrices(model, self.names, self.dense, settings)
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self.matrices = matrix_shapes(self.modules)
        self._place_packed()
        self._tie()
        self._place_dense()

    @property
    def converters(self) -> list[Any]:
        batches = {next(iter(readers)): readers for readers in self.batches.values()}
        return [BatchConverter(batches), *self.names.converters]

    def set_experts_aside(self, device_map: Any) -> None:
        """If the model goes to one device. `aside.put_back` must follow the load."""
        devices = set(device_map.values()) if isinstance(device_map, dict) else {"cpu"}
        if isinstance(device_map, str) or len(devices) > 1 or "disk" in devices:
            return
        (self.aside.device,) = devices
        for name, readers in list(self.batches.items()):
            module = self.modules.get(name)
            if not isinstance(module, experts.SplitExperts):
                continue
            if len(readers) == module.count * sum(len(stack.leaves) for stack in module.stacks):
                self.aside.take(module, self.batches.pop(name))
                del self.state_dict[next(iter(readers))]

    def finish(self) -> dict[str, list[str]]:
        """Check the loaded model, and let it show its dtype. Gives what `restore_order` needs."""
        for name in self.origins.packed:
            if "packed" not in self.modules[name]._parameters:
                raise SeamError(f"this release of transformers wrote over {name}, although _is_hf_initialized is set")
        for key, shape in self.shapes.items():  # what a converter makes is known only now, and older releases take it
            found = tuple(self.model.get_parameter_or_buffer(key).shape)
            if found != shape:
                raise CheckpointError(f"{key} has the shape {list(found)}, not {list(shape)}")
        mark_dtype(self.model, self.dtype)
        self.modules = dict(self.model.named_modules())
        for source in self.dtype_sources.values():
            source.follow(list(self.modules.values()))
        return lead_with_float(self.modules, self.dtype)

    def _rename(self, keys: Iterable[str]) -> dict[str, str]:
        renamed: dict[str, str] = {}
        for key in keys:
            other = renamed.setdefault(self.names.in_model(key), key)
            if other != key:
                raise CheckpointError(f"{other} and {key} are the same tensor of {type(self.model).__name__}")
        return renamed

    def _split_experts(self, all_of_them: bool) -> None:
        stacks = {name: module for name, module in self.model.named_modules() if experts.is_stacked(module)}
        prefixes = tuple(f"{name}." for name in stacks)
        firsts = tuple(f"{prefix}0." for prefix in prefixes)
        # Merged experts are saved one by one, and transformers cannot stack those of every architecture.
        unstackable = any(name.startswith(firsts) and not self.names.converted(name) for name in self.dense)
        if not stacks or not (all_of_them or unstackable or any(name.startswith(prefixes) for name in self.packed)):
            return
        architecture, projections = type(self.model).__name__, self.names.expert_projections
        tied = [key for key in chain(*self.model.all_tied_weights_keys.items()) if key.startswith(prefixes)]
        if tied:
            raise CheckpointError(f"qx cannot yet run {architecture} packed: it ties the experts {tied[0]}")
        for name, sources in self.names.stacks_to_join(self.dense).items():
            self.dense[name] = NamedTensor(name, joined_stack(*(self.dense.pop(source).tensor for source in sources)))
        self.names.stop_stacking_experts(architecture)
        for name, module in stacks.items():
            parent = self.model.get_submodule(_module_of(name))
            if not any(part._non_persistent_buffers_set for part in parent.modules()):
                parent._is_hf_initialized = True  # Qwen3-Omni's initializer reaches the stacks from there
            experts.split(module, projections, apart=self._has_matrix(f"{name}.0.{projections[0]}"))
            unstack_experts(name, module, self.dense)

    def _place_packed(self) -> None:
        found = {name: find_pieces(name, self.matrices, self._has_matrix) for name in self.matrices}
        for source in self.packed.keys() - self.matrices.keys():
            found |= self._converted_rows(source)
        load_shared = lru_cache(maxsize=1)(methodcaller("load"))  # its modules are read one after another
        used = set()
        for name, runs in found.items():
            if not runs or not any(run.source in self.packed for run in runs):
                continue
            used |= {run.source for run in runs}
            pieces = [RowRange(self._stored_weight(source), *rows) for source, *rows in runs]
            module, columns = self.modules[name], self.matrices[name][1]
            for stored, _, _, rows in pieces:
                if self.names.converted(f"{name}.weight"):
                    raise CheckpointError(f"transformers rearranges {stored.name} on load, which qx cannot do packed")
                if not _fits(stored.shape, (rows, columns), stored.padding):
                    raise CheckpointError(f"{_tensors_of(stored)} make {list(stored.shape)}, not {[rows, columns]}")
            pack(module, joined_layout(pieces, columns), self.exact, self._dtype_source(name))
            self.origins.packed[name] = pieces
            self._read_later(f"{name}.packed", partial(_read_packed, module, pieces, columns, load_shared))
        for name, stored in self.packed.items():
            if name not in used and not self.names.is_ignored(f"{name}.weight") and not self._is_old_head(name):
                model, rearranged = type(self.model).__name__, self.names.is_rearranged(f"{name}.weight")
                reason = (
                    f"transformers rearranges it for {model}, and qx cannot" if rearranged else f"{model} has no {name}"
                )
                raise CheckpointError(f"{_tensors_of(stored)} are unused: {reason}")

    def _converted_rows(self, source: str) -> dict[str, list[RowRange[str]]]:
        targets = self.names.split_by_rows(source)
        if not all(name in self.matrices and not self._has_matrix(name) for name in targets):
            return {}
        return split_rows(source, {name: self.matrices[name][0] for name in targets})

    def _read_later(self, key: str, read: Callable[[], torch.Tensor]) -> None:
        expert = EXPERT_KEY.fullmatch(key)
        batch = self.batches[expert["experts"] if expert else key]
        if not batch:
            self.state_dict[key] = LazyTensor(partial(torch.empty, 0), (0,))
        batch[key] = read

    def _dtype_source(self, name: str) -> DtypeSource:
        """A module that transformers would keep in float32 says so, since the model then feeds it float32."""
        is_kept = any(pattern.search(f"{name}.weight") for pattern in self.kept_in_float32)
        return self.dtype_sources[torch.float32 if is_kept else self.dtype]

    def _is_old_head(self, name: str) -> bool:
        """Whether a stored module served the checkpoint's own task, and has no part in the model's."""
        inner = name.removeprefix(self.names.prefix)
        top, base = inner.partition(".")[0], self.model.base_model
        return (self.has_new_task and not hasattr(base, top)) or (top == "pooler" and not getattr(base, top, True))

    def _has_matrix(self, name: str) -> bool:
        return name in self.packed or f"{name}.weight" in self.dense

    def _stored_weight(self, name: str) -> StoredWeight:
        return self.packed[name] if name in self.packed else DenseWeight(*self.dense.pop(f"{name}.weight"))

    def _tie(self) -> None:
        """A packed weight is tied through its bytes. A head that is stored beside it wins over the config's flag."""
        tied = self.model.all_tied_weights_keys
        for keys in list(tied.items()):
            held = [name for name in map(_module_of, keys) if name in self.origins.packed]
            if not held or not keys[0].endswith(".weight"):
                continue
            del tied[keys[0]]
            absent = [_module_of(key) for key in keys if _module_of(key) not in held and key not in self.dense]
            if not absent:
                mark_untied(self.model)
                continue
            holder, twin = self.model.get_submodule(held[0]), self.model.get_submodule(absent[0])
            pack(twin, holder.layout, self.exact, self._dtype_source(absent[0]))
            twin.tie(holder)
            tied[f"{absent[0]}.packed"] = f"{held[0]}.packed"

    def _place_dense(self) -> None:
        wanted = self.model.state_dict(keep_vars=True)
        self.shapes = {key: tuple(value.shape) for key, value in wanted.items() if not key.endswith(".packed")}
        heads = tuple(f"{name}." for name in omissions.task_heads(self.model))
        resized = self._drop_resized(heads) if self.ignore_mismatched_sizes else []
        targets = {name: self.names.converted(name) for name in self.dense}
        converted = {name: names for name, names in targets.items() if names}
        plain = {name: named for name, named in self.dense.items() if name not in converted}
        used = set()
        for name, shape in self.shapes.items():
            if name.startswith(heads) and name in plain and plain[name].tensor.shape != shape:
                used.add(name)  # made for other labels: transformers' error tells of `ignore_mismatched_sizes`
                self.state_dict[name] = LazyTensor(plain[name].tensor.read, plain[name].tensor.shape)
                continue
            runs = self._dense_runs(name, shape, plain)
            if runs:
                used |= {run.source for run in runs}
                for source, _, _, rows in runs:
                    padding = getattr(self.packed.get(_module_of(source)), "padding", 1)
                    expected = (rows, *shape[1:])[: len(shape)]
                    if not _fits(plain[source].tensor.shape, expected, padding):
                        raise CheckpointError(f"{plain[source].tensor} has the wrong shape: expected {list(expected)}")
                self.origins.dense[name] = [RowRange(plain[source], *rows) for source, *rows in runs]
                self.state_dict[name] = LazyTensor(partial(read_dense, self.origins.dense[name]), shape)
        filled = {*self.state_dict, *resized, *chain(*self.batches.values(), *converted.values())}
        self._require_filled(wanted, filled, heads if self.has_new_task else ())
        for name, named in self.dense.items():
            if name in converted:
                self.origins.dense[name] = [RowRange(named, 0, 0, 0)]
                self.state_dict[name] = LazyTensor(named.tensor.read, named.tensor.shape)
            elif name not in used:
                self._set_aside(name, named)

    def _drop_resized(self, heads: tuple[str, ...]) -> list[str]:
        """Leave out a task head's tensors that were made for other labels. transformers then initialises them."""
        stored = [name for name in self.shapes if name.startswith(heads) and name in self.dense]
        resized = [name for name in stored if self.dense[name].tensor.shape != self.shapes[name]]
        for name in resized:
            del self.dense[name]
        return resized

    def _dense_runs(self, name: str, shape: tuple[int, ...], plain: dict[str, NamedTensor]) -> list[RowRange[str]]:
        module, _, suffix = name.rpartition(".")
        if name in plain:
            rows = shape[0] if shape else 0
            return [RowRange(name, 0, rows, rows)]
        runs = module in self.matrices and find_pieces(module, self.matrices, lambda m: f"{m}.{suffix}" in plain)
        return [RowRange(f"{source}.{suffix}", *rows) for source, *rows in runs or ()]

    def _set_aside(self, name: str, named: NamedTensor) -> None:
        """A dense tensor that the model has no place for."""
        key, tensor = named
        if name.endswith(".bias") and _module_of(name) in self.packed and not self.names.is_ignored(name):
            self.origins.extras[key] = tensor.read()
            if self.origins.extras[key].any():
                raise CheckpointError(f"{tensor} is not zero, but the config gives {_module_of(name)} no bias")
        elif key in getattr(self.model.config, AFTER_POOLING, ()):
            self.origins.extras[key] = tensor.read()
        elif not self.names.is_ignored(name):
            self.state_dict[name] = LazyTensor(tensor.read, tensor.shape)  # for transformers to report
            if len(tensor.shape) < 2:
                self.origins.extras[key] = tensor.read()

    def _require_filled(self, wanted: Iterable[str], filled: set[str], heads: tuple[str, ...]) -> None:
        """A head of which nothing is stored is new. transformers initialises and reports it."""
        for pair in self.model.all_tied_weights_keys.items():
            if filled.intersection(pair):
                filled.update(pair)
        new = tuple(head for head in heads if not any(key.startswith(head) for key in filled))
        absent = (key for key in wanted if key not in filled and not key.startswith(new))
        missing = [key for key in absent if not self.names.may_be_missing(key)]
        if missing:
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise CheckpointError(
                f"{self.model.name_or_path} lacks {', '.join(missing[:3])}{more}, which "
                f"{type(self.model).__name__} needs, and qx leaves only a new task head randomly initialised"
            )


def _read_packed(module: nn.Module, *arguments: Any) -> torch.Tensor:
    weight, shard = read_packed(*arguments), vars(module).get("shard")
    return (weight if shard is None else shard.cut(weight)).data


def _fits(stored: tuple[int, ...], wanted: tuple[int, ...], padding: int) -> bool:
    return stored == wanted or stored == tuple(round_up(size, padding) for size in wanted)


def _module_of(key: str) -> str:
    return key.rpartition(".")[0]


def _tensors_of(weight: StoredWeight) -> str:
    return ", ".join(map(str, weight.tensors.values()))
