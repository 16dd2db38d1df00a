"""Reads a PEFT LoRA folder, or a llama.cpp LoRA file, without PEFT."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf.adapter import read_gguf_adapter
from quant_methods.checkpoint.handover import fetch_adapter
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.shards import read_header
from quant_methods.checkpoint.tensors import MemoryTensor, StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EXPERT_STACKS
from quant_methods.formats.overrides import Overrides

# With any of these set, the adapted layer is not W + scale * B A.
_REFUSED_OPTIONS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "megatron_config"),
    *("monteclora_config", "use_bdlora", "use_qalora"),
)
# These subtract from the base weight before training, so the adapter belongs to another base.
_REFUSED_INITS = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga")
# PEFT's tasks that have a head of their own, and transformers' names for them.
HEAD_TASKS = {
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}
_HEAD_CLASSES = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
_PEFT_WRAPPERS = ("base_layer", "original_module", "modules_to_save", "token_adapter")
_ROLES = {
    **dict.fromkeys(("lora_A.weight", "lora_embedding_A"), "a"),
    **dict.fromkeys(("lora_B.weight", "lora_embedding_B"), "b"),
    **dict.fromkeys(("lora_magnitude_vector", "lora_magnitude_vector.weight"), "magnitude"),
    "lora_B.bias": "bias",
}


@dataclass(frozen=True)
class Lora:
    """One module's update: scale * b @ a, as [out, in]. With DoRA, each output then has the norm `magnitude`."""

    module: str  # as the loaded model names it; stacked experts have a module for each parameter
    rank: int
    scale: float
    is_embedding: bool
    a: StoredTensor
    b: StoredTensor
    magnitude: StoredTensor | None = None
    bias: StoredTensor | None = None


@dataclass(frozen=True)
class Adapter:
    source: Path  # its file, or the folder of its files
    loras: list[Lora]
    replacements: dict[str, StoredTensor]  # of the model's own parameters: trained biases, resized embeddings
    copies: dict[str, StoredTensor] = field(default_factory=dict)  # modules_to_save, which are tied to nothing
    token_rows: dict[str, tuple[list[int], StoredTensor]] = field(default_factory=dict)  # tokens and their rows
    task: str | None = None  # PEFT's task_type
    model_class: str | None = None  # that it was trained on, which PEFT records if there is no task

    @property
    def brings_a_head(self) -> bool:
        """Whether it makes the model a classifier or the like."""
        return self.task in HEAD_TASKS or str(self.model_class).endswith(_HEAD_CLASSES)

    def changed_keys(self) -> list[str]:
        return [*(f"{lora.module}.weight" for lora in self.loras), *self.replacements, *self.copies, *self.token_rows]


def read_adapter(path: str | Path, base_config: dict[str, Any]) -> Adapter:
    """`path` is a PEFT folder, its Hub id, or a GGUF file. `base_config` is the config.json of the model."""
    source = fetch_adapter(path, with_tokenizer=True)
    if source.is_dir():
        source, config, tensors = _read_peft(Location(str(source)))
    else:
        config, loaded = read_gguf_adapter(source, base_config)
        tensors = {key: MemoryTensor.of(key, tensor) for key, tensor in loaded.items()}

    modules: dict[str, dict[str, StoredTensor]] = {}
    whole = {}
    for key, tensor in tensors.items():
        key = key.removeprefix("base_model.model.")
        module, found, rest = key.partition(".lora_")
        if not found:
            whole[key] = tensor
        elif f"lora_{rest}" in _ROLES:
            modules.setdefault(module, {})[_ROLES[f"lora_{rest}"]] = tensor
        else:
            raise CheckpointError(f"{source} has the tensor {tensor.name}, which is no part of LoRA or DoRA")
    if not modules:
        raise CheckpointError(f"{source} has no LoRA tensors")
    reader = _LoraReader(config, source)
    origin = config.get("auto_mapping")
    adapter = Adapter(
        source,
        [reader.lora(module, modules) for module in modules],
        replacements={},
        task=str(config.get("task_type")),
        model_class=origin.get("base_model_class") if isinstance(origin, dict) else None,
    )
    for key, tensor in whole.items():
        _add_tensor(adapter, key, tensor, config)
    return adapter


def _add_tensor(adapter: Adapter, key: str, tensor: StoredTensor, config: dict[str, Any]) -> None:
    """One that is no part of a LoRA."""
    parts = key.split(".")
    name = ".".join(part for part in parts if part not in _PEFT_WRAPPERS)
    saved = tuple(f"{module}." for module in config.get("modules_to_save") or ())
    if parts[-1] == "trainable_tokens_delta":
        module = name.rpartition(".")[0]
        adapter.token_rows[f"{module}.weight"] = _trained_tokens(module, config), tensor
    elif "original_module" not in parts and any(module in name for module in saved):
        adapter.copies[name] = tensor
    else:
        adapter.replacements[name] = tensor


def _trained_tokens(module: str, config: dict[str, Any]) -> Any:
    indices = config.get("trainable_token_indices")
    if isinstance(indices, dict):
        own = (found for name, found in indices.items() if module.endswith(name))
        return next(chain(own, indices.values()), None)  # a tied head follows the embedding
    return indices


def _read_peft(location: Location) -> tuple[Path, dict[str, Any], dict[str, StoredTensor]]:
    path = location.require("adapter_config.json")
    config = read_json(path)
    kind = str(config.get("peft_type")).upper()
    if kind != "LORA":
        raise CheckpointError(f"{path}: peft_type is {kind}, and qx merges only LORA (with rsLoRA and DoRA)")
    for option in _REFUSED_OPTIONS:
        if config.get(option):
            raise CheckpointError(f"{path}: qx cannot merge an adapter that sets {option}")
    start = str(config.get("init_lora_weights")).lower()
    if start.startswith(_REFUSED_INITS):
        raise CheckpointError(
            f"{path}: init_lora_weights={start!r} changes the base weights, so qx cannot merge this adapter. "
            "PEFT's path_initial_model_for_weight_conversion saves it as an ordinary LoRA"
        )
    if not location.find("adapter_model.safetensors") and location.find("adapter_model.bin"):
        raise CheckpointError(
            f"{location} holds pickled weights (adapter_model.bin), which can run code when loaded. "
            "Save the adapter again with PEFT, which writes safetensors"
        )
    return path.parent, config, read_header(location.require("adapter_model.safetensors"))


class _LoraReader:
    def __init__(self, config: dict[str, Any], source: Path) -> None:
        self._source = source
        self._settings = Settings(config, f"the adapter config of {source}")
        self._parameters = [f".{target}" for target in config.get("target_parameters") or ()]
        self._version = tuple(map(int, re.findall(r"\d{1,9}", str(config.get("peft_version")))[:2]))
        self._rank_of = self._patterned("r", "rank_pattern")
        self._alpha_of = self._patterned("lora_alpha", "alpha_pattern")

    def _patterned(self, key: str, patterns_key: str) -> Overrides:
        patterns: dict[str, Any] = self._settings.get(patterns_key, {})
        rules = {rf"(.*\.)?({pattern})$": Settings({key: value}) for pattern, value in patterns.items()}
        return Overrides(self._settings, rules, patterns_key)

    def lora(self, module: str, modules: dict[str, dict[str, StoredTensor]]) -> Lora:
        parts = modules[module]
        wanted = {"a": "lora_A", "b": "lora_B"}
        if self._settings.get("use_dora", False):
            wanted["magnitude"] = "lora_magnitude_vector"
        elif "magnitude" in parts:
            raise CheckpointError(f"{self._source} has {parts['magnitude'].name}, but its config does not set use_dora")
        for role, name in wanted.items():
            if role not in parts:
                raise CheckpointError(f"{self._source} has no {name} for {module}")

        is_stack = module.removesuffix(".base_layer").endswith(".experts")
        if is_stack:
            module = self._stacked_parameter(module, modules)
        # PEFT matches patterns against the name of whatever was targeted, be it a module or a parameter.
        key = f"{module}.weight" if self._targets(f"{module}.weight") else module
        rank = self._rank_of(key).get("r", 8)
        alpha = self._alpha_of(key).values.get("lora_alpha", 8)
        if type(alpha) not in (int, float):
            raise CheckpointError(f"{self._source}: the lora_alpha of {module} is {alpha!r:.80}, not a number")
        a, b = parts["a"], parts["b"]
        paired = rank > 0 and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1]
        if not paired or (a.shape[0] % rank if is_stack else a.shape[0] != rank):
            raise CheckpointError(f"{self._source}: {a} and {b} are not a pair of the config's rank, {rank}")
        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora", False) else rank)
        return Lora(module, rank, scale, "lora_embedding" in a.name, **parts)

    def _targets(self, parameter: str) -> bool:
        return f".{parameter}".endswith(tuple(self._parameters))

    def _stacked_parameter(self, wrapper: str, modules: dict[str, Any]) -> str:
        """PEFT nests one wrapper for each parameter of the experts, with the first parameter's innermost."""
        if self._version < (0, 19):
            raise CheckpointError(
                f"{self._source} adapts stacked experts and was saved by PEFT before 0.19, which swapped their axes"
            )
        experts = wrapper.removesuffix(".base_layer")
        targeted = [f"{experts}.{stack}" for stack in EXPERT_STACKS if self._targets(f"{experts}.{stack}")]
        wrappers = [name for name in (f"{experts}.base_layer", experts) if name in modules]
        if len(targeted) != len(wrappers):
            raise CheckpointError(f"{self._source}: target_parameters does not say what {wrapper}.lora_A adapts")
        return targeted[wrappers.index(wrapper)]
