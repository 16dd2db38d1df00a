"""From a checkpoint's names to a model's, by transformers' own rules."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from quant_methods.errors import CheckpointError
from quant_methods.families.names import (
    EXPERT_KEY,
    EXPERT_NAMINGS,
    EXPERT_PROJECTIONS,
    HEADS,
    MULTIMODAL_MODULES,
    is_multimodal,
)


def _stacks_experts(conversion: Any) -> bool:
    return re.search(r"(?<!shared_)experts\\?\.(gate_up|up|down)_proj\$?$", conversion.target_patterns[0]) is not None


def _is_for_tower(conversion: Any) -> bool:
    return is_multimodal(getattr(conversion, "scope_prefix", None) or "")


class Names:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        conversions = get_model_conversion_mapping(model, key_mapping)
        self.renamings = [item for item in conversions if isinstance(item, WeightRenaming)]
        self.converters = [item for item in conversions if isinstance(item, WeightConverter)]
        # A tower's experts may be named otherwise than the language model's.
        own, towers = (self._find_expert_projections(in_tower) for in_tower in (False, True))
        self.expert_projections = own
        self.respelled = {a: b for naming in (*EXPERT_NAMINGS, towers) for a, b in zip(naming, own, strict=True)}
        self._of_first_experts: dict[str, tuple[str, str, str]] = {}
        self.prefix = f"{model.base_model_prefix}."
        self.paths = {name for name, _ in model.named_modules(remove_duplicate=False)} | set(model.state_dict())
        ignored = [*(model._keys_to_ignore_on_load_unexpected or ())]
        if model.get_output_embeddings() is None:
            ignored.append(rf"^({'|'.join(HEADS)})\.")
        if not any(re.search(MULTIMODAL_MODULES, path) for path in self.paths):  # the language part of a larger model
            ignored.append(MULTIMODAL_MODULES)
        self.ignored, self.optional = ignored, model._keys_to_ignore_on_load_missing or ()

    def in_model(self, key: str) -> str:
        """The model's name for a checkpoint's key."""
        expert = EXPERT_KEY.fullmatch(key)
        if expert is None:
            return self._closest(key)
        # A layer's experts are all renamed alike, and each rule costs a search.
        first = f"{expert['experts']}.0.{expert['projection']}.{expert['kind']}"
        if first not in self._of_first_experts:
            self._of_first_experts[first] = self._closest(first).rpartition(".experts.0.")
        parent, found, rest = self._of_first_experts[first]
        return f"{parent}.experts.{expert['index']}.{rest}" if found else self._closest(key)

    def _closest(self, key: str) -> str:
        """The renamed key, with or without the base model's prefix: whichever comes closest to a part of the model."""
        renamed = rename_source_key(key, self.renamings, [])[0]
        expert = EXPERT_KEY.fullmatch(renamed)
        if expert and f"{expert['experts']}.{expert['index']}" not in self.paths:
            projection = self.respelled.get(expert["projection"], expert["projection"])
            renamed = f"{expert['experts']}.{expert['index']}.{projection}.{expert['kind']}"
        candidates = [renamed, renamed.removeprefix(self.prefix), self.prefix + renamed, key]
        candidates.append(self.prefix + renamed.removeprefix("model."))  # a question answerer calls its base otherwise
        return min(candidates, key=self._distance)

    def _distance(self, key: str) -> int:
        steps = 0
        while key not in self.paths:
            key, steps = key.rpartition(".")[0], steps + 1
        return steps

    def converted(self, key: str) -> list[str]:
        """The parameters that a converter makes from this tensor, if one takes it."""
        target, pattern = rename_source_key(key, [], self.converters)
        if pattern is None or target not in self.paths:
            return []
        targets = next(item.target_patterns for item in self.converters if pattern in item.source_patterns)
        return [target.replace(targets[0], other) for other in targets]

    def split_by_rows(self, module: str) -> list[str]:
        """The model's modules whose rows a stored one holds in turn, if a converter does no more than part them."""
        _, pattern = rename_source_key(f"{module}.weight", [], self.converters)
        operations: list[Any] = next(
            (item.operations for item in self.converters if pattern in item.source_patterns), []
        )
        if len(operations) != 1 or type(operations[0]).__name__ not in ("Chunk", "Split") or operations[0].dim != 0:
            return []
        return [key.removesuffix(".weight") for key in self.converted(f"{module}.weight")]

    def is_ignored(self, key: str) -> bool:
        """Whether the dense model has no use for it either."""
        return any(re.search(pattern, key) for pattern in self.ignored)

    def may_be_missing(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self.optional)

    def is_rearranged(self, key: str) -> bool:
        return rename_source_key(key, [], self.converters)[1] is not None

    def stacks_to_join(self, keys: Collection[str]) -> dict[str, list[str]]:
        """Where all gates are one stored stack and all ups another, as in Step 3: the model's stack, and those two."""
        found: dict[str, dict[int, str]] = defaultdict(dict)
        for item in filter(_stacks_experts, self.converters):
            if [(type(step), getattr(step, "dim", None)) for step in item.operations] != [(Concatenate, 1)]:
                continue
            for key in keys:
                target, pattern = item.rename_source_key(key)
                if pattern is not None:
                    found[target][item.source_patterns.index(pattern)] = key
        return {target: [sources[0], sources[1]] for target, sources in found.items() if sources.keys() == {0, 1}}

    def stop_stacking_experts(self, architecture: str) -> None:
        stacking = [item for item in self.converters if _stacks_experts(item)]
        for operation in (operation for item in stacking for operation in item.operations):
            if type(operation) not in (MergeModulelist, Concatenate, Transpose):
                raise CheckpointError(f"qx cannot yet run {architecture}'s experts packed: they need {operation}")
        self.converters = [item for item in self.converters if item not in stacking]

    def _find_expert_projections(self, in_tower: bool) -> tuple[str, str, str]:
        """What this architecture's checkpoints, and so its adapters, call an expert's gate, up and down."""
        leaves = {
            item.target_patterns[0].rpartition(".")[2]: re.findall(r"\*\.(\w+)\.weight", " ".join(item.source_patterns))
            for item in self.converters
            if _stacks_experts(item) and "*" in item.source_patterns[0] and _is_for_tower(item) == in_tower
        }
        found = [*leaves.get("gate_up_proj", ()), *leaves.get("down_proj", ())]
        return (found[0], found[1], found[2]) if len(found) == 3 else EXPERT_PROJECTIONS
