"""config.json as GGUF metadata, and the check that nothing was lost on the way."""

from __future__ import annotations

import math
from typing import Any

from quant_methods.errors import CheckpointError
from quant_methods.families.rope import usual_magnitude
from quant_methods.families.spec import Config, Family, Keys

# These do not bear on the logits, or show in the tensors.
UNCOMPARED = ("architectures", "dtype", "model_type", "tie_word_embeddings")
IMPLIED_IF_NONE = ("head_dim", "num_key_value_heads", "n_inner", "n_group", "topk_group", "position_embedding_type")
ROPE_COPIES = ("type", "max_position_embeddings", "mrope_interleaved")
ROPE_DEFAULTS = {"partial_rotary_factor": 1, "truncate": True}


def simplified(family: Family, config: Config) -> Config:
    """A config from transformers without its idle settings, under the model type's own names."""
    common = family.with_common_names(config)
    kept = family.simplified(common)
    dropped = {family.renames.get(key, key) for key in common.keys() - kept.keys()}
    renamed = {family.renames[key]: value for key, value in kept.items() if key in family.renames}
    return {key: value for key, value in (kept | renamed).items() if key not in dropped}


def model_metadata(family: Family, config: Config) -> tuple[Keys, dict[str, list[float]]]:
    """The keys, and the vectors that go into tensors."""
    written: Keys = {}
    for setting in family.keys:
        written |= setting.write(config)
    metadata: Keys = {"general.architecture": family.gguf, "general.type": "model", "general.quantization_version": 2}
    vectors = {}
    for key, value in written.items():
        if key.endswith(".weight"):
            vectors[key] = value
        else:
            metadata[key if key.startswith("tokenizer.") else f"{family.gguf}.{key}"] = value
    return metadata, vectors


def check_round_trip(config: Config, reread: Config) -> None:
    """GGUF has no key for some settings, such as the activation. They must be at the value that a reader assumes."""
    for key, value in reread.items():
        if config.get(key) is None and key in IMPLIED_IF_NONE:
            continue
        is_compared = key in config and key not in UNCOMPARED and not key.endswith("_token_id")
        if is_compared and not _same(_without_implied(key, config[key]), value):
            raise CheckpointError(f"GGUF cannot hold {key} = {config[key]!r:.200}: it would be read as {value!r:.200}")


def _without_implied(key: str, value: Any) -> Any:
    """Rotary settings without those that say nothing, or that the file's divisors stand for."""
    if key != "rope_parameters" or not isinstance(value, dict):
        return value
    if value.get("rope_type") == "llama3":
        return {"rope_theta": value["rope_theta"]}
    if value.get("rope_type") == "yarn" and _same(value.get("attention_factor"), usual_magnitude(value)):
        value = value | {"attention_factor": None}
    stated = {name: item for name, item in value.items() if name not in ROPE_COPIES and item is not None}
    return {name: _without_implied(key, item) for name, item in stated.items() if item != ROPE_DEFAULTS.get(name)}


def _same(given: Any, reread: Any) -> bool:
    if isinstance(given, dict) and isinstance(reread, dict):
        # transformers pads the numbers of layers with zeros.
        found = {str(key).lstrip("0"): value for key, value in reread.items()}
        return all(_same(value, found.get(str(key).lstrip("0"))) for key, value in given.items())
    if isinstance(given, list) and isinstance(reread, list):
        return len(given) == len(reread) and all(map(_same, given, reread))
    if isinstance(given, int | float) and isinstance(reread, int | float):
        return math.isclose(given, reread, rel_tol=1e-6)
    return given == reread
