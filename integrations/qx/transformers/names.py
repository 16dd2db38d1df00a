"""From a checkpoint's names to a model's, by transformers' own rules."""

from __future__ import annotations

import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

OTHER_SENSES = r"(^|\.)\w*(vision|visual|audio|multi_modal)\w*\."


def stacks_experts(conversion: Any) -> bool:
    return isinstance(conversion, WeightConverter) and "experts" in conversion.target_patterns[0]


class Names:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        conversions = get_model_conversion_mapping(model, key_mapping)
        self.renamings = [item for item in conversions if isinstance(item, WeightRenaming)]
        self.converters = [item for item in conversions if isinstance(item, WeightConverter)]
        self.prefix = f"{model.base_model_prefix}."
        self.paths = {name for name, _ in model.named_modules(remove_duplicate=False)} | set(model.state_dict())
        ignored = [*(model._keys_to_ignore_on_load_unexpected or ())]
        if model.get_output_embeddings() is None:
            ignored.append(r"^(lm_head|embed_out)\.")
        if not any(re.search(OTHER_SENSES, path) for path in self.paths):  # the language part of a larger model
            ignored.append(OTHER_SENSES)
        self.ignored, self.optional = ignored, model._keys_to_ignore_on_load_missing or ()

    def in_model(self, key: str) -> str:
        """The renamed key, with or without the base model's prefix: whichever comes closest to a part of the model."""
        renamed = rename_source_key(key, self.renamings, [])[0]
        candidates = [renamed, renamed.removeprefix(self.prefix), self.prefix + renamed]
        return min(candidates + [key] * (key in self.paths), key=self._distance)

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

    def is_ignored(self, key: str) -> bool:
        """Whether the dense model has no use for it either."""
        return any(re.search(pattern, key) for pattern in self.ignored)

    def may_be_missing(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self.optional)

    def expert_projections(self) -> tuple[str, str, str]:
        """What this architecture's checkpoints, and so its adapters, call an expert's gate, up and down."""
        patterns = [pattern for item in self.converters for pattern in item.source_patterns]
        is_numbered = any(".w1." in pattern for pattern in patterns)
        return ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
