"""The tokens of a GGUF file, which of them are special, and how generation uses them."""

from __future__ import annotations

import re
from array import array
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from quant_methods.checkpoint.gguf.metadata import Metadata

KIND = "tokenizer.ggml.model"
PRE_TOKENIZER = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPES = "tokenizer.ggml.token_type"
SUPPRESSED = "tokenizer.ggml.suppress_tokens"
CHAT_TEMPLATE = "tokenizer.chat_template"
# The entry of tokenizer_config.json for what only a GGUF file has a place for, so that it can be written again.
ORIGIN = "gguf_vocabulary"
FILLER_TOKEN = re.compile(r"\[PAD\d+\]")  # llama.cpp's name for a row of the embedding that has no token

# transformers' names for the roles of tokens, and GGUF's.
TOKEN_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",
    "mask_token": "mask",
}
STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
GGUF_ONLY_ROLES = (*STOP_ROLES[1:], "fim_pre", "fim_suf", "fim_mid")
# llama.cpp's ids for a vocabulary that names none.
DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102, "mask": 103},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}

# A file has room for few stop ids and often omits the one that ends a chat turn, so llama.cpp knows these by name.
STOP_TOKENS = frozenset(
    (
        *("<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>"),
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "<|im_end|>", "<|ifm|im_end|>", "<|end|>"),
        *("<end_of_turn>", "<turn|>", "<end_of_utterance>", "[e~["),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    )
)
# The markers of filling in the middle, where the file gives no id for the role.
FIM_TOKENS = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim▁begin\uff5c>", "<PRE>", "▁<PRE>"),
        *("<|code_prefix|>", "<|prefix|>"),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<\uff5cfim▁hole\uff5c>", "<SUF>", "▁<SUF>"),
        *("<|code_suffix|>", "<|suffix|>"),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<\uff5cfim▁end\uff5c>", "<MID>", "▁<MID>"),
        *("<|code_middle|>", "<|middle|>"),
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
# Phi-3's markers swallow the blanks that follow them, except these. No key says so: llama.cpp goes by the model's name.
PHI3_PLAIN_TOKENS = ("<unk>", "<s>", "<|endoftext|>")

# transformers' names for the settings of sampling, and GGUF's.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
}
REPEAT_PENALTY = "general.sampling.penalty_repeat"


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def id_key(role: str) -> str:
    return f"tokenizer.ggml.{role}_token_id"


def read_array(metadata: Metadata, key: str) -> array:
    """An array of numbers, of any length."""
    values = metadata.get(key)
    return metadata.numbers(key, len(values) if isinstance(values, array) else 0)


def read_tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    """Each token's text and TokenType. A known marker is a control token even where the file types it as text."""
    tokens = list(metadata.strings(TOKENS))
    types = _stated_types(metadata)
    markers = STOP_TOKENS.union(HARMONY_TOKENS, _fim_tokens(metadata, tuple(FIM_TOKENS)))
    for index, token in enumerate(tokens):
        if token in markers and types[index] not in (TokenType.UNKNOWN, TokenType.USER_DEFINED):
            types[index] = TokenType.CONTROL
    return tokens, types


def _stated_types(metadata: Metadata) -> list[int]:
    count = len(metadata.strings(TOKENS))
    return metadata.numbers(TOKEN_TYPES, count).tolist() if TOKEN_TYPES in metadata else [TokenType.NORMAL] * count


def token_id(metadata: Metadata, role: str, vocab_size: int) -> int | None:
    """The id for a role, such as bos or padding. Writers mean "none" by one outside the vocabulary."""
    default = DEFAULT_IDS.get(metadata.text(KIND, "none"), {}).get(role, -1)
    found = metadata.integer(id_key(role), default, minimum=-1, maximum=2**32 - 1)
    return found if 0 <= found < vocab_size else None


def special_token_ids(metadata: Metadata, vocab_size: int) -> dict[str, Any]:
    """For config.json."""
    roles = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
    return {key: token_id(metadata, role, vocab_size) for key, role in roles.items()}


def generation_config(metadata: Metadata, vocab_size: int) -> dict[str, Any]:
    """The special ids, every token that ends a text or a turn as an end of sequence, and the defaults of sampling."""
    found = metadata.strings(TOKENS).find(_stop_names(metadata)) if TOKENS in metadata else {}
    named = {token: index for index, token in found.items() if index < vocab_size}
    types = _stated_types(metadata) if TOKENS in metadata else []
    stated = [token_id(metadata, role, vocab_size) for role in STOP_ROLES]
    stops = _stops([stop for stop in stated if stop is not None], named, types)
    config = special_token_ids(metadata, vocab_size) | {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}
    if SUPPRESSED in metadata:
        suppressed = read_array(metadata, SUPPRESSED)
        config["suppress_tokens"] = [int(index) for index in suppressed if 0 <= index < vocab_size] or None
    return {key: value for key, value in config.items() if value is not None} | _sampling(metadata)


def stop_ids(metadata: Mapping[str, Any], stated: list[int], tokens: Sequence[str], types: Sequence[int]) -> list[int]:
    """The ids that a file states, then those that llama.cpp knows by name."""
    names = _stop_names(metadata)
    return _stops(stated, {token: index for index, token in enumerate(tokens) if token in names}, types)


def _stop_names(metadata: Mapping[str, Any]) -> set[str]:
    names = {"</s>", *STOP_TOKENS, *_fim_tokens(metadata, ("fim_pad", "fim_rep", "fim_sep"))}
    if metadata.get(PRE_TOKENIZER) == "flint":
        names |= {"<|user|>", "<|observation|>"}
    return names


def _stops(stated: list[int], named: dict[str, int], types: Sequence[int]) -> list[int]:
    # llama.cpp stops at any </s>, but for Qwen and Gemma that is a tag of HTML.
    if "</s>" in named and types[named["</s>"]] != TokenType.CONTROL:
        del named["</s>"]
    stops = list(dict.fromkeys((*stated, *named.values())))
    # In the chats of gpt-oss and Solar, <|end|> closes one message of a turn, such as the reasoning.
    if "<|end|>" in named and named.keys() & {"<|call|>", "<|calls|>"} and named.keys() & {"<|return|>", "<|flush|>"}:
        stops.remove(named["<|end|>"])
    return stops


def _fim_tokens(metadata: Mapping[str, Any], roles: tuple[str, ...]) -> list[str]:
    return [token for role in roles if id_key(role) not in metadata for token in FIM_TOKENS[role]]


def _sampling(metadata: Metadata) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, key in SAMPLING_KEYS.items():
        if key in metadata and name == "top_k":
            found[name] = max(metadata.integer(key, minimum=-(2**31)), 0)  # 0 and below turn it off
        elif key in metadata:
            found[name] = _decimal(metadata, key) if name == "temperature" else min(_decimal(metadata, key), 1.0)
    if found:
        # transformers ignores these settings without do_sample, and refuses to save them.
        found = {"do_sample": False} if found.get("temperature") == 0 else {"do_sample": True, **found}
    if REPEAT_PENALTY in metadata and _decimal(metadata, REPEAT_PENALTY) > 0:
        found["repetition_penalty"] = _decimal(metadata, REPEAT_PENALTY)
    return found


def _decimal(metadata: Metadata, key: str) -> float:
    """The 0.6 that was meant, not the float32 nearest to it."""
    return float(f"{metadata.number(key):.6g}")
