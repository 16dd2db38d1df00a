"""The types of the keys that most models' JSON files share, so that every command treats a wrong one alike."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from quant_methods.errors import CheckpointError

_QUOTED_VALUE = re.compile(r"[Tt]rue|[Ff]alse|-?(0|[1-9][0-9]{0,39})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?")


class Kind(NamedTuple):
    description: str
    types: tuple[type, ...]
    item_types: tuple[type, ...] = ()  # a list of these will do too

    def admits(self, value: Any) -> bool:
        if type(value) is list and self.item_types:
            return all(type(item) in self.item_types for item in value)
        return value is None or type(value) in self.types


WHOLE = Kind("a whole number", (int,))
NUMBER = Kind("a number", (int, float))
FLAG = Kind("true or false", (bool, int))
TEXT = Kind("a string", (str,))
OBJECT = Kind("an object", (dict,))
NAMES = Kind("a list of strings", (), (str,))
PATTERN_OR_NAMES = Kind("a string or a list of strings", (str,), (str,))
TOKEN = Kind("a string or an object", (str, dict))
TOKEN_IDS = Kind("a whole number or a list of them", (int,), (int,))
# Some models give these for each layer or stage.
SIZES = Kind("a whole number", (int,), (int, list, type(None)))
NUMBERS = Kind("a number", (int, float), (int, float))


def _keys(*groups: tuple[Kind, str]) -> dict[str, Kind]:
    return {key: kind for kind, keys in groups for key in keys.split()}


_TOKEN_IDS = TOKEN_IDS, "bos_token_id eos_token_id pad_token_id decoder_start_token_id"
_CONFIG = _keys(
    _TOKEN_IDS,
    (SIZES, "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"),
    (SIZES, "head_dim max_position_embeddings n_embd n_head n_layer n_positions n_inner"),
    (SIZES, "moe_intermediate_size num_experts num_local_experts n_routed_experts num_experts_per_tok"),
    (NUMBERS, "rms_norm_eps layer_norm_eps layer_norm_epsilon rope_theta partial_rotary_factor attention_dropout"),
    (FLAG, "tie_word_embeddings attention_bias mlp_bias use_cache use_sliding_window norm_topk_prob"),
    (SIZES._replace(types=(int, bool)), "sliding_window"),  # false, in some models that have none
    (TEXT, "model_type"),
    (Kind("a string", (str, dict)), "dtype torch_dtype hidden_act"),
    (NAMES, "architectures"),
    (OBJECT, "rope_scaling rope_parameters text_config auto_map"),
)
_GENERATION = _keys(
    _TOKEN_IDS,
    (WHOLE, "top_k num_beams max_length max_new_tokens min_length min_new_tokens no_repeat_ngram_size"),
    (NUMBER, "temperature top_p min_p typical_p repetition_penalty length_penalty"),
    (FLAG, "do_sample use_cache"),
    (PATTERN_OR_NAMES, "stop_strings"),
)
_TOKENIZER = _keys(
    (TOKEN, "bos_token eos_token unk_token pad_token sep_token cls_token mask_token"),
    (Kind("a list of tokens", (dict,), (str, dict)), "additional_special_tokens extra_special_tokens"),
    (Kind("a string, or a list of named templates", (str, dict), (dict,)), "chat_template"),
    (FLAG, "add_bos_token add_eos_token add_prefix_space clean_up_tokenization_spaces do_lower_case legacy"),
    (NUMBER, "model_max_length"),
    (TEXT, "tokenizer_class padding_side truncation_side"),
    (OBJECT, "added_tokens_decoder"),
)
_ADAPTER = _keys(
    (WHOLE, "r"),
    (NUMBER, "lora_alpha lora_dropout"),
    (FLAG, "use_rslora use_dora fan_in_fan_out lora_bias inference_mode"),
    (TEXT, "peft_type task_type base_model_name_or_path revision bias"),
    (PATTERN_OR_NAMES, "target_modules exclude_modules"),
    (NAMES, "modules_to_save target_parameters"),
    (OBJECT, "rank_pattern alpha_pattern"),
)
_SCHEMAS = {
    "config.json": _CONFIG,
    "generation_config.json": _GENERATION,
    "tokenizer_config.json": _TOKENIZER,
    "special_tokens_map.json": _TOKENIZER,
    "chat_template.json": _TOKENIZER,
    "adapter_config.json": _ADAPTER,
}


def has_schema(path: Path) -> bool:
    return path.name in (*_SCHEMAS, "added_tokens.json")


def with_checked_types(path: Path, document: dict[str, Any]) -> dict[str, Any]:
    """The document itself, or a copy if a value had to be respelled.

    The file's name tells which keys it may have. Any of them may be absent or null.
    """
    schema = dict.fromkeys(document, WHOLE) if path.name == "added_tokens.json" else _SCHEMAS.get(path.name, {})
    if schema is _CONFIG and document.get("text_config"):
        # Beside a language model's config the key is another part's, and Music Flamingo's is a float.
        changes = _respellings(path, document, schema | {"max_position_embeddings": NUMBERS}, "")
        inner = _respellings(path, document["text_config"], schema, "text_config.")
        if inner:
            changes["text_config"] = document["text_config"] | inner
    else:
        changes = _respellings(path, document, schema, "")
    return document | changes if changes else document


def _respellings(path: Path, section: dict[str, Any], schema: dict[str, Kind], prefix: str) -> dict[str, Any]:
    changes = {key: _meant(section[key]) for key, kind in schema.items() if not kind.admits(section.get(key))}
    for key, value in changes.items():
        if not schema[key].admits(value):
            shown = json.dumps(section[key])[:80]
            raise CheckpointError(f"{path}: {prefix}{key} is {shown}, but must be {schema[key].description}")
    return changes


def _meant(value: Any) -> Any:
    """What can have only one meaning: 4096.0, "16" or "false"."""
    if isinstance(value, list):
        return list(map(_meant, value))
    if isinstance(value, str) and _QUOTED_VALUE.fullmatch(value):
        value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else value
