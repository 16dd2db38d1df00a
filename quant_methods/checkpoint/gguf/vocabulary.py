"""The tokens of a GGUF file, and which of them are special."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from quant_methods.checkpoint.gguf.metadata import Metadata

TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPES = "tokenizer.ggml.token_type"
CHAT_TEMPLATE = "tokenizer.chat_template"
TOKEN_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
SPACE = "▁"  # as SentencePiece writes it
# A file has room for few stop ids and often omits the one that ends a chat turn, so llama.cpp knows these by name.
STOP_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
# llama.cpp's ids for a SentencePiece vocabulary that names none.
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def read_tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    """Each token's text and TokenType."""
    tokens = list(metadata.strings(TOKENS))
    if TOKEN_TYPES not in metadata:
        return tokens, [TokenType.NORMAL] * len(tokens)
    return tokens, metadata.numbers(TOKEN_TYPES, len(tokens)).tolist()


def token_id(metadata: Metadata, role: str, vocab_size: int) -> int | None:
    """The id for bos, eos, eot, eom, unknown or padding. Writers mean "none" by one outside the vocabulary."""
    default = SENTENCEPIECE_IDS.get(role, -1) if metadata.get("tokenizer.ggml.model") == "llama" else -1
    found = metadata.integer(f"tokenizer.ggml.{role}_token_id", default, minimum=-1, maximum=2**32 - 1)
    return found if 0 <= found < vocab_size else None


def special_token_ids(metadata: Metadata, vocab_size: int) -> dict[str, Any]:
    """For config.json."""
    roles = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
    return {key: token_id(metadata, role, vocab_size) for key, role in roles.items()}


def generation_config(metadata: Metadata, vocab_size: int) -> dict[str, Any]:
    """The special ids, with every token that ends a text or a turn as an end of sequence."""
    stops = [token_id(metadata, role, vocab_size) for role in ("eos", "eot", "eom")]
    if TOKENS in metadata:
        tokens, types = read_tokens(metadata)
        stops += [
            index
            for index, token in enumerate(tokens[:vocab_size])
            if token in STOP_TOKENS and types[index] in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    unique = [stop for stop in dict.fromkeys(stops) if stop is not None]
    ids = special_token_ids(metadata, vocab_size) | {"eos_token_id": unique[0] if len(unique) == 1 else unique or None}
    return {key: value for key, value in ids.items() if value is not None}
