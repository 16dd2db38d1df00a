"""What a dense checkpoint must look like, by the word of the model's own class.

Between `arranged` and `finished`, tensors have the names that transformers' renamings give them. They then get their
stored names back wherever transformers reads those, since other tools know a family by them.
"""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.pytorch_utils import Conv1D

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.tensors import transposed
from quant_methods.dense import experts, views
from quant_methods.dense.adapter import HEAD_TASKS, Adapter
from quant_methods.dense.blueprint import Blueprint
from quant_methods.dense.naming import as_the_table_names
from quant_methods.dense.views import Tensors
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EXPERT_KEY, EXPERT_STACKS, POOLER, common_name
from quant_methods.formats import find_weights
from quant_methods.formats.stored import StoredWeight
from quant_methods.inspection.architecture import text_config
from quant_methods.weights.matrices import round_up
from qx.fusions import find_pieces
from qx.transformers.experts import is_stacked, split, stacked_names
from qx.transformers.meta import MetaModel, class_for_task, fitting_model, known_class, named_class
from qx.transformers.modules import matrix_shape, matrix_shapes

logger = logging.getLogger(__name__)

_DEPTHS = (1, 2, 3)  # how far above a tensor its stored neighbours are sought


def model_blueprint(checkpoint: Checkpoint, adapter: Adapter | None) -> ModelBlueprint | None:
    """None for a model that is not one of transformers' own."""
    config = checkpoint.config
    if str(config.get("model_type")) not in CONFIG_MAPPING or (config.get("architectures") and not named_class(config)):
        return None
    if adapter and adapter.brings_a_head:
        task = HEAD_TASKS.get(str(adapter.task))
        model_class = class_for_task(config, task) if task else known_class(adapter.model_class)
        if model_class is None:
            raise CheckpointError(
                f"the adapter {adapter.source} is for {adapter.model_class or adapter.task}, "
                f"which transformers lacks for {config['model_type']}"
            )
        return ModelBlueprint(config, MetaModel(model_class, config), new_task=True)
    modules = find_weights(checkpoint)
    packed = {key for weight in modules.values() for key in weight.tensors}
    keys = [*(f"{name}.weight" for name in modules), *(key for key in checkpoint.tensors if key not in packed)]
    try:
        meta = fitting_model(config, keys)
    except CheckpointError:
        if "auto_map" in config:
            return None
        raise
    if "auto_map" in config and any(_is_foreign(meta, key) for key in keys if key.endswith(".weight")):
        return None  # it follows the code that comes with it, and not transformers' class of the same name
    return ModelBlueprint(config, meta)


def _is_foreign(meta: MetaModel, key: str) -> bool:
    name = meta.names.in_model(key)
    return not (meta.resolve(key)[0] in meta.slots or EXPERT_KEY.fullmatch(name) or meta.names.is_ignored(name))


class ModelBlueprint(Blueprint):
    """With `new_task`, the model is of the class that an adapter was trained on, and takes its head from that."""

    def __init__(self, config: dict[str, Any], meta: MetaModel, new_task: bool = False) -> None:
        super().__init__(config)
        self._meta, self._names, self._new_task = meta, meta.names, new_task
        self._modules = dict(meta.model.named_modules(remove_duplicate=False))
        self._matrices = matrix_shapes(self._modules)
        self._mixtures = {name: module for name, module in self._modules.items() if is_stacked(module)}
        self._stored_as: dict[str, str] = {}
        self._stored_parents: dict[str, str] = {}
        self._rearranged: set[str] = set()  # by us, in place of transformers
        self._replaced: set[str] = set()  # the common names of what an adapter replaces
        self._split_copies: dict[str, Any] = {}

    def in_model(self, name: str) -> str:
        return self._names.in_model(name)

    def shape_of(self, weight: StoredWeight) -> tuple[int, int]:
        if weight.padding == 1:
            return weight.shape
        name = self.in_model(f"{weight.name}.weight")
        shape = self._matrices.get(name.removesuffix(".weight")) or self._expert_shape(name)
        if shape is None:
            return super().shape_of(weight)
        return shape if weight.shape == tuple(round_up(size, weight.padding) for size in shape) else weight.shape

    def _expert_shape(self, name: str) -> tuple[int, int] | None:
        match = EXPERT_KEY.fullmatch(name)
        if not match or match["experts"] not in self._mixtures:
            return None
        layer = getattr(self._split_copy(match["experts"]).get_submodule("0"), match["projection"], None)
        return layer and matrix_shape(layer)

    def _split_copy(self, name: str) -> Any:
        if name not in self._split_copies:
            self._split_copies[name] = copy.deepcopy(self._mixtures[name])
            split(self._split_copies[name], self._names.expert_projections)
        return self._split_copies[name]

    def is_conv1d(self, module: str) -> bool:
        name = f"{module}.weight" if module in self._modules else self.in_model(f"{module}.weight")
        return isinstance(self._modules.get(name.removesuffix(".weight")), Conv1D)

    def arranged(self, tensors: Tensors, weights: Iterable[StoredWeight]) -> Tensors:
        named: Tensors = {}
        for key, tensor in as_the_table_names(tensors, self.config).items():
            name = self.in_model(key)
            if self._stored_as.setdefault(name, key) != key:
                raise CheckpointError(f"{self._stored_as[name]} and {key} are the same tensor of {self._meta.title}")
            named[name] = tensor
            for depth in _DEPTHS:
                self._stored_parents.setdefault(name.rsplit(".", depth)[0], key.rsplit(".", depth)[0])
        projections = self._names.expert_projections
        apart = [name for name in self._mixtures if self._names.converted(f"{name}.0.{projections[2]}.weight")]
        named = experts.separated(self._regrouped(named), dict.fromkeys(apart, projections))
        stacks = (name for name in self._mixtures if name not in apart and not self._is_flat(name))
        return experts.stacked(named, {name: self.stacking(name) for name in stacks})

    def _is_flat(self, mixture: str) -> bool:
        """Whether its stacks are matrices, with one expert's rows after another's."""
        return stacked_names(self._mixtures[mixture])[0] not in EXPERT_STACKS

    def _regrouped(self, tensors: Tensors) -> Tensors:
        """Layers that the writer fused or split, as the model has them."""
        result = dict(tensors)
        for kind in "weight", "bias":
            stored = {key.rpartition(".")[0]: tensor for key, tensor in tensors.items() if key.endswith(f".{kind}")}
            for name in self._matrices.keys() - stored.keys():
                pieces = find_pieces(name, self._matrices, stored.__contains__) or ()
                if not pieces or self._names.converted(f"{pieces[0][0]}.{kind}"):
                    continue
                runs = []
                for source, start, stop, total in pieces:
                    if stored[source].shape[:1] != (total,):
                        raise CheckpointError(f"{stored[source]} has the wrong shape: the config asks for {total} rows")
                    runs.append(views.narrowed(stored[source], start, stop - start))
                    result.pop(f"{source}.{kind}", None)
                result[f"{name}.{kind}"] = views.concatenated(f"{name}.{kind}", runs)
        return result

    def stacking(self, module: str) -> experts.Stacking:
        mixture = self._mixtures.get(module)
        if not hasattr(mixture, "is_concatenated"):  # outside transformers' common interface
            return super().stacking(module)
        assert mixture is not None
        return experts.Stacking(mixture.is_transposed, mixture.is_transposed, not mixture.is_concatenated)

    def for_merging(self, tensors: Tensors, adapter: Adapter) -> Tensors:
        touched = {_owner(name) for key in adapter.changed_keys() for name in (key, self.in_model(key))}
        replaced = adapter.replacements | adapter.copies
        self._replaced = {common_name(name) for key in replaced for name in (key, self.in_model(key))}
        stored = {self._key_for(name): name for name in tensors if not self._is_single_expert(name)}
        result = dict(tensors)
        for keys, parameters in self._meta.conversions({key: tensors[name] for key, name in stored.items()}):
            if touched.intersection(map(_owner, parameters)):
                for key in keys:
                    del result[stored[key]]
                result |= parameters
                self._rearranged |= parameters.keys()
        return result

    def _is_single_expert(self, name: str) -> bool:
        match = EXPERT_KEY.fullmatch(name)
        return match is not None and match["experts"] in self._mixtures

    def ties(self, tensors: Tensors) -> list[list[str]]:
        return self._meta.ties

    def is_new_head(self, name: str) -> bool:
        name = self.in_model(name)
        is_outer = not name.startswith(self._names.prefix) or POOLER in name.split(".")
        return self._new_task and is_outer and name in self._meta.slots

    def has_a_row_for_each_token(self, key: str) -> bool:
        sizes = {self._meta.slots[end][0] for end in self._ends() if end}
        return key in self._meta.slots and not sizes.isdisjoint(self._meta.slots[key][:1])

    def _ends(self) -> tuple[str | None, str | None]:
        """The names of the embedding and the head."""
        model, keys = self._meta.model, {module: f"{name}.weight" for name, module in reversed(self._modules.items())}
        try:
            ends = [keys.get(model.get_input_embeddings()), keys.get(model.get_output_embeddings())]
        except NotImplementedError:  # a model that reads no tokens
            return None, None
        embedding, head = (key if key in self._meta.slots else None for key in ends)
        return embedding, head

    def config_for(self, tensors: Tensors, changed: Collection[str]) -> dict[str, Any]:
        config, own = copy.deepcopy(self.config), self._meta.model.config
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        embedding, head = self._ends()
        stored = [name for name in (embedding, head) if name and name in tensors]
        is_tied = any(head in group for group in self._meta.ties)
        # In an encoder-decoder the flag also scales the output. There transformers unties tensors that differ.
        if is_tied and len(stored) == 2 and any(name in changed for name in stored) and not own.is_encoder_decoder:
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
        resized = [name for name in self._resized(tensors) if name in stored]
        if resized:
            added = tensors[resized[0]].shape[0] - self._meta.slots[resized[0]][0]
            text["vocab_size"] = own.get_text_config(decoder=True).vocab_size + added
        if self._new_task:
            config["architectures"] = [self._meta.title]
            for name in filter(self.is_new_head, self._resized(tensors)):
                labels = [f"LABEL_{index}" for index in range(tensors[name].shape[0])]
                config["id2label"] = dict(enumerate(labels))
                config["label2id"] = {label: index for index, label in enumerate(labels)}
                config.pop("num_labels", None)
        return config

    def _resized(self, tensors: Tensors) -> list[str]:
        """Those that an adapter replaced by one with another number of rows."""
        names = (name for name in self._meta.slots if name in tensors and common_name(name) in self._replaced)
        return [name for name in names if tensors[name].shape[:1] != self._meta.slots[name][:1]]

    def finished(self, tensors: Tensors, config: dict[str, Any], packed: Collection[str]) -> Tensors:
        sizes = ("tie_word_embeddings", "vocab_size", "id2label")
        sections = (config, self.config), (config.get("text_config") or {}, self.config.get("text_config") or {})
        is_same = all(new.get(key) == old.get(key) for new, old in sections for key in sizes)
        meta = self._meta if is_same else MetaModel(type(self._meta.model), config)
        tensors = self._with_flat_stacks(tensors)
        for group in self._meta.ties:  # the flag that unties the head unties all else too
            stored = [name for name in group if name in tensors]
            if stored and group not in meta.ties:
                tensors = dict.fromkeys(group, tensors[stored[0]]) | tensors
        by_key = {self._key_for(name): tensor for name, tensor in tensors.items()}
        _require_fit(meta, by_key)
        return self._without_strays(meta, by_key, {self.in_model(f"{module}.weight") for module in packed})

    def _with_flat_stacks(self, tensors: Tensors) -> Tensors:
        result = dict(tensors)
        for name in filter(self._is_flat, self._mixtures):
            mixture = self._split_copy(name)
            for stack in mixture.stacks:
                keys = [f"{name}.{index}.{stack.leaves[0]}.weight" for index in range(mixture.count)]
                if all(key in result for key in keys):
                    matrices = [transposed(result.pop(key)) if stack.transposed else result.pop(key) for key in keys]
                    result[f"{name}.{stack.name}"] = views.concatenated(f"{name}.{stack.name}", matrices)
        return result

    def _key_for(self, name: str) -> str:
        """The stored key, or one spelled like its neighbours', provided that transformers understands it."""
        meta = self._meta
        if name in self._rearranged:
            key = next((key for key in self._spellings(name) if meta.loads_unchanged(key, name)), None)
            if key is None:
                raise CheckpointError(f"qx cannot merge into {name}, which transformers rearranges as it loads")
            return key
        wanted = meta.destination(name)
        fitting = (key for key in self._spellings(name) if meta.resolve(key)[0] == wanted)
        return next(fitting, self._stored_as.get(name, name))

    def _spellings(self, name: str) -> Iterator[str]:
        if name in self._stored_as:
            yield self._stored_as[name]
        for depth in _DEPTHS:
            parent = name.rsplit(".", depth)[0]
            if parent in self._stored_parents:
                yield self._stored_parents[parent] + name.removeprefix(parent)
        yield name

    def _without_strays(self, meta: MetaModel, tensors: Tensors, packed: set[str]) -> Tensors:
        """Leaves out what transformers would report as unexpected."""
        expected = [*(meta.model._keys_to_ignore_on_load_unexpected or ()), rf"(^|\.){POOLER}\."]
        computed = {name for name, _ in meta.model.named_buffers()}
        result, strays = {}, []
        for key, tensor in tensors.items():
            target = meta.resolve(key)[0]
            if target in meta.slots or any(re.search(pattern, target) for pattern in expected):
                result[key] = tensor
                continue
            name = self.in_model(key)
            is_old_head = self._new_task and not name.startswith(self._names.prefix)
            if is_old_head or name in computed:
                continue
            is_packed = re.sub(r"\.bias$", ".weight", name) in packed
            if is_packed and not self._names.is_ignored(name) and not self._predicts_further_tokens(name):
                if not name.endswith(".bias"):
                    raise CheckpointError(f"{key} is unused: {meta.title} has no {target}")
                if tensor.read().any():
                    raise CheckpointError(f"{key} is not zero, but the config gives its module no bias")
                continue
            if self.keeps_unused:
                result[key] = tensor
            else:
                strays.append(key)
        if strays:
            logger.warning("qx: warning: %s has no use for %s, left out", meta.title, _listed(strays))
        return result

    def _predicts_further_tokens(self, name: str) -> bool:
        """Whether it is in one of the layers after the last, which only other engines run."""
        text, layer = text_config(self.config), re.search(r"\blayers\.(\d{1,9})\.", name)
        first, count = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers")
        return bool(layer and type(first) is type(count) is int and first <= int(layer[1]) < first + count)

    def stays_float32(self, key: str) -> bool:
        patterns = self._meta.model._keep_in_fp32_modules_strict or ()
        return any(re.search(pattern.replace("*", ".*"), self.in_model(key)) for pattern in patterns)


def _require_fit(meta: MetaModel, tensors: Tensors) -> None:
    """transformers would fill a gap with random values, and go on."""
    loaded: Tensors = {}
    converted: set[str] = set()
    for keys, parameters in meta.conversions(tensors):
        loaded |= parameters
        converted |= set(keys)
    for key in tensors.keys() - converted:
        loaded[meta.resolve(key)[0]] = tensors[key]
    for name, tensor in sorted(loaded.items()):
        if tensor.shape != meta.slots.get(name, tensor.shape):
            raise CheckpointError(f"{tensor} has the wrong shape: {name} of {meta.title} is {list(meta.slots[name])}")
    missing = list(meta.missing(loaded))
    needed = [name for name in missing if POOLER not in name.split(".")]
    if needed:
        raise CheckpointError(f"the checkpoint lacks {_listed(needed)}, which {meta.title} needs")
    if missing:
        logger.warning("qx: warning: the checkpoint has no pooler, so pooler_output will mean nothing")


def _owner(key: str) -> str:
    """The module that a tensor belongs to. All of a layer's experts count as one."""
    module, found, _ = common_name(key).partition(".experts.")
    return module + found if found else module.rpartition(".")[0]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
