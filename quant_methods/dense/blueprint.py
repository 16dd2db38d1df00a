"""What a dense checkpoint must look like, as far as its config and the table of model types tell.

`qx.transformers.blueprint` has a subclass that asks the model's own class.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable
from typing import Any

from quant_methods.dense import experts
from quant_methods.dense.adapter import Adapter
from quant_methods.dense.naming import as_the_table_names
from quant_methods.dense.views import Tensors
from quant_methods.errors import CheckpointError
from quant_methods.families.names import (
    EMBEDDINGS,
    EXPERT_KEY,
    EXPERT_PROJECTIONS,
    HEAD,
    HEADS,
    NUMBERED_PROJECTIONS,
    find_module,
    leaf,
)
from quant_methods.families.storage import is_conv1d, storage_of
from quant_methods.families.table import family_of_config
from quant_methods.formats.stacked import StackedExpert
from quant_methods.formats.stored import StoredWeight
from quant_methods.inspection.architecture import true_shape


class Blueprint:
    """Its methods are in the order in which an export calls them."""

    keeps_unused = True  # tensors that the model has no place for

    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self._storage = config, storage_of(config)

    def shape_of(self, weight: StoredWeight) -> tuple[int, int]:
        """Outputs and inputs, without the padding that a writer such as EXL3's adds."""
        return true_shape(weight, self.config)

    def is_conv1d(self, module: str) -> bool:
        return is_conv1d(module, self.config)

    def arranged(self, tensors: Tensors, weights: Iterable[StoredWeight]) -> Tensors:
        """Fused, split and stacked as transformers reads them. `weights` are those that were dequantized."""
        tensors = as_the_table_names(tensors, self.config)
        parents = {match["experts"] for match in map(EXPERT_KEY.fullmatch, tensors) if match}
        if self._storage.stacked_experts:
            return experts.stacked(tensors, {parent: self.stacking(parent) for parent in parents})
        if self._storage.numbered_experts:
            return experts.separated(tensors, dict.fromkeys(parents, NUMBERED_PROJECTIONS))
        if family_of_config(self.config):
            return experts.separated(tensors, dict.fromkeys(parents, EXPERT_PROJECTIONS))
        # Of any other type, only the way in which it came is known.
        stackings = {}
        for weight in weights:
            if isinstance(weight, StackedExpert):
                parent = weight.name.rsplit(".", 2)[0]
                stackings[parent] = experts.Stacking(weight.stacks[f"{weight.name}.weight"].is_transposed)
        return experts.stacked(tensors, stackings)

    def stacking(self, module: str) -> experts.Stacking:
        storage = self._storage
        return experts.Stacking(storage.inputs_first, storage.lora_inputs_first, storage.interleaved_gate)

    def for_merging(self, tensors: Tensors, adapter: Adapter) -> Tensors:
        """With the values that the loaded model has, wherever the adapter changes them."""
        return tensors

    def in_model(self, name: str) -> str:
        """A name of any spelling, as `arranged` has it."""
        return name

    def ties(self, tensors: Tensors) -> list[list[str]]:
        """Groups of keys that are one parameter, unless the checkpoint has a tensor for each."""
        embedding = find_module(tensors, EMBEDDINGS)
        if not embedding or find_module(tensors, HEADS):
            return []
        prefix = "language_model." if embedding.startswith("language_model.") else ""
        return [[embedding, f"{prefix}{HEAD}.weight"]]

    def is_new_head(self, name: str) -> bool:
        """Whether the tensor is one that an adapter brings for another task than the checkpoint's."""
        return False

    def has_a_row_for_each_token(self, key: str) -> bool:
        return leaf(key.rpartition(".")[0]) in HEADS + EMBEDDINGS

    def config_for(self, tensors: Tensors, changed: Collection[str]) -> dict[str, Any]:
        """The config, with the ties and the vocabulary that are left after dequantizing and merging."""
        config = copy.deepcopy(self.config)
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        embedding, head = find_module(tensors, EMBEDDINGS), find_module(tensors, HEADS)
        if not embedding or not head or not (embedding in changed or head in changed):
            return config
        if not config.get("is_encoder_decoder"):  # where the flag also scales the decoder's output
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = False  # a stored head wins over the flag
        if tensors[head].shape[0] != tensors[embedding].shape[0]:
            raise CheckpointError(f"{tensors[head]} and {tensors[embedding]} differ in their number of tokens")
        text["vocab_size"] = tensors[head].shape[0]  # an adapter may have added tokens
        return config

    def finished(self, tensors: Tensors, config: dict[str, Any], packed: Collection[str]) -> Tensors:
        """Under the keys to write, and checked against `config`. `packed` names the modules that were quantized."""
        return tensors

    def stays_float32(self, key: str) -> bool:
        """Whether the model keeps this tensor in float32 in any dtype."""
        return False
