"""A checkpoint's model on the meta device, and what stock transformers would load into it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.core_model_loading import Transpose, dot_natural_key, rename_source_key

from quant_methods.checkpoint.tensors import DerivedTensor, StoredTensor
from quant_methods.dense import views
from quant_methods.dense.views import Tensors
from quant_methods.errors import CheckpointError
from quant_methods.inspection.architecture import without_quantization
from qx.transformers.names import Names

# For a config that names no class. A checkpoint gets the one that fits it best, and the first of equals.
_USUAL_TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM")


def known_class(name: Any) -> type[PreTrainedModel] | None:
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None


def named_class(config: dict[str, Any]) -> type[PreTrainedModel] | None:
    """The class of `architectures`, if transformers has it."""
    names = config.get("architectures")
    return known_class(names[0]) if isinstance(names, list) and names else None


def class_for_task(config: dict[str, Any], task: str) -> type[PreTrainedModel] | None:
    """`task` is the middle of the name of one of transformers' `MODEL_FOR_*_MAPPING`."""
    return getattr(transformers, f"MODEL_FOR_{task}_MAPPING").get(config_class(config), None)


def config_class(config: dict[str, Any]) -> Any:
    model_type = str(config.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise CheckpointError(f"transformers does not know the model_type {model_type!r} of config.json")
    return CONFIG_MAPPING[model_type]


def fitting_model(config: dict[str, Any], keys: Collection[str]) -> MetaModel:
    """Of the class that the config names, or else of the one that has the most use for these tensors."""
    named = named_class(config)
    if named:
        return MetaModel(named, config)
    base = transformers.MODEL_MAPPING.get(config_class(config), None)
    classes = [*(class_for_task(config, task) for task in _USUAL_TASKS), *(base if type(base) is tuple else [base])]
    models = [MetaModel(found, config) for found in dict.fromkeys(classes) if found]
    if not models:
        raise CheckpointError(f"transformers has no model class for the model_type {config['model_type']!r}")

    def misfits(meta: MetaModel) -> int:
        targets = {meta.resolve(key)[0] for key in keys}
        return len(targets - meta.slots.keys()) + len(list(meta.missing(targets)))

    return min(models, key=misfits)


class MetaModel:
    def __init__(self, model_class: Any, config: dict[str, Any]) -> None:
        own_class = config_class(config)
        try:
            own = own_class.from_dict(without_quantization(config))
            if model_class.config_class is own.sub_configs.get("text_config") and model_class.config_class:
                own = own.text_config
            with torch.device("meta"):
                self.model: Any = model_class._from_config(own, dtype=torch.float32).eval()
        except ImportError:
            raise
        except Exception as error:  # each class has its own ways to dislike a config
            reason = " ".join(str(error).split())
            raise CheckpointError(
                f"transformers cannot build {model_class.__name__} from config.json: {reason}"
            ) from error
        self.title = model_class.__name__
        self.names = Names(self.model, None)
        self.slots = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        converters: list[Any] = self.names.converters
        self._converters = {pattern: item for item in converters for pattern in item.source_patterns}
        self._resolved: dict[str, tuple[str, str | None]] = {}
        self._run_last = lru_cache(1)(self._run_reading)
        groups: dict[str, list[str]] = {}
        for twin, source in self.model.all_tied_weights_keys.items():
            groups.setdefault(source, [source]).append(twin)
        self.ties = list(groups.values())

    def resolve(self, key: str) -> tuple[str, str | None]:
        """The parameter that transformers gives a stored tensor to, and the pattern of any converter on the way."""
        if key not in self._resolved:
            prefix = self.model.base_model_prefix
            name, pattern = rename_source_key(key, self.names.renamings, self.names.converters, prefix, self.slots)
            self._resolved[key] = (key, None) if name not in self.slots and key in self.slots else (name, pattern)
        return self._resolved[key]

    def destination(self, name: str) -> str:
        """As `resolve`, for a key that has been renamed already."""
        return name if name in self.slots else rename_source_key(name, [], self.names.converters)[0]

    def loads_unchanged(self, key: str, name: str) -> bool:
        """Whether a tensor that has the values of the parameter `name` may be stored under `key`."""
        target, pattern = self.resolve(key)
        operations = self._converters[pattern].operations if pattern else ()
        return target == name and all(getattr(operation, "check_dims", False) for operation in operations)

    def missing(self, filled: Collection[str]) -> Iterator[str]:
        shared = {name for group in self.ties if any(name in filled for name in group) for name in group}
        absent = (name for name in self.slots if name not in filled and name not in shared)
        return (name for name in absent if not self.names.may_be_missing(name))

    def conversions(self, tensors: Tensors) -> Iterator[tuple[list[str], Tensors]]:
        """The keys of each set of tensors that transformers rearranges, and the parameters that it makes of them."""
        groups: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = self.resolve(key)
            if pattern and name in self.slots:
                groups.setdefault(name, []).append((pattern, key))
        for name, members in groups.items():
            sources = tuple((pattern, tensors[key]) for pattern, key in members)
            yield [key for _, key in members], self._converted(name, sources)

    def _converted(self, name: str, sources: tuple[tuple[str, StoredTensor], ...]) -> Tensors:
        pattern, first = sources[0]
        operation, *others = self._converters[pattern].operations
        swaps = type(operation) is Transpose and {operation.dim0, operation.dim1} == {1, 2} and len(first.shape) == 3
        if swaps and not others and len(sources) == 1:  # which needs only one expert in memory at a time
            fits = getattr(operation, "check_dims", False) and first.shape == self.slots[name]
            return {name: first if fits else views.transposed_slabs(first)}
        try:
            made = self._run(name, sources, _placeholder)
        except Exception as error:
            raise CheckpointError(f"transformers cannot make {name} of {self.title} from {first}: {error}") from error
        return {
            target: DerivedTensor(
                first.name,
                str(tensor.dtype).removeprefix("torch."),
                tuple(tensor.shape),
                partial(self._read, name, sources, target),
            )
            for target, tensor in made.items()
        }

    def _read(self, name: str, sources: tuple[Any, ...], target: str, rows: slice) -> torch.Tensor:
        tensor = self._run_last(name, sources)[target]
        return (tensor[rows] if tensor.dim() else tensor).clone(memory_format=torch.contiguous_format)

    def _run_reading(self, name: str, sources: tuple[Any, ...]) -> dict[str, torch.Tensor]:
        return self._run(name, sources, lambda tensor: tensor.read())

    def _run(
        self, name: str, sources: tuple[Any, ...], read: Callable[[StoredTensor], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self._converters[sources[0][0]])
        for pattern, tensor in sources:
            converter.add_tensor(name, tensor.name, pattern, read(tensor))
        made = converter.convert(name, model=self.model, config=self.model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}


def _placeholder(tensor: StoredTensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device="meta")
