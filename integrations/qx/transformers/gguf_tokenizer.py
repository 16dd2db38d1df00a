"""A GGUF file's vocabulary as a transformers tokenizer, with its special tokens and chat templates."""

from __future__ import annotations

import warnings
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors
from transformers import PreTrainedTokenizerFast

from quant_methods.checkpoint.gguf.metadata import Metadata
from quant_methods.checkpoint.gguf.splitting import ALWAYS_BOS, SPLITTINGS
from quant_methods.checkpoint.gguf.vocabulary import (
    CHAT_TEMPLATE,
    FILLER_TOKEN,
    GGUF_ONLY_ROLES,
    KIND,
    ORIGIN,
    PHI3_PLAIN_TOKENS,
    PRE_TOKENIZER,
    STOP_TOKENS,
    TOKEN_ROLES,
    TokenType,
    id_key,
    read_tokens,
    token_id,
)
from quant_methods.errors import CheckpointError
from qx.transformers import gguf_backends as backends

KINDS = ("gpt2", "gemma4", "llama", "t5", "bert")
# Where the mask swallows the blanks before it, by splitting or architecture. No key says so.
GREEDY_MASKS = ("jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert", "nomic-bert-moe", "jina-bert-v3")


def gguf_tokenizer(metadata: Metadata, **settings: Any) -> PreTrainedTokenizerFast:
    kind = metadata.text(KIND, "none")
    if kind not in KINDS:
        raise metadata.error(KIND, f"qx builds only these tokenizers: {', '.join(KINDS)}")
    tokens, types = read_tokens(metadata)
    if kind == "bert":
        tokens = backends.wordpiece_tokens(tokens, types)
    named = _named_tokens(metadata, kind, tokens)
    pre = _splitting_name(metadata, kind, tokens)
    backend = _backend(metadata, kind, pre, tokens, types, named.get("unk_token"))
    backend.add_tokens(_added_tokens(metadata, kind, pre, tokens, types, named))
    stated: dict[str, Any] = {
        # Saved as absent, so that a family's own class does not add its usual ones past the embedding's end.
        **dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token")),
        "chat_template": _chat_template(metadata),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        ORIGIN: _origin(metadata, pre, tokens, types, named),
    }
    if "tokenizer.ggml.token_type_count" in metadata or kind == "bert":  # an encoder, which cannot read past its end
        length = f"{metadata.text('general.architecture', '')}.context_length"
        stated |= {"model_max_length": metadata.integer(length)} if length in metadata else {}
    if kind == "bert":
        backend.post_processor = _bert_frame(metadata, backend, named)
        stated["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        return _wrapped(backend, stated | named | settings)
    stated |= _surrounding(metadata, kind, pre)
    tokenizer = _wrapped(backend, stated | named | settings)
    adds_sep = metadata.flag("tokenizer.ggml.add_sep_token", pre in SPLITTINGS and SPLITTINGS[pre].adds_sep)
    if "sep_token" in named and (adds_sep or tokenizer.add_eos_token):
        # transformers would frame the second text of a pair like the first.
        first = [tokenizer.bos_token] if tokenizer.add_bos_token else []
        last = [tokenizer.eos_token] if tokenizer.add_eos_token else []
        between = [*last, tokenizer.sep_token] if adds_sep else last
        tokenizer.backend_tokenizer.post_processor = _frame(tokenizer.backend_tokenizer, first, between, last)
    return tokenizer


def _wrapped(backend: Tokenizer, settings: dict[str, Any]) -> PreTrainedTokenizerFast:
    # transformers copies what it is given, through JSON, which takes seconds for a large vocabulary.
    vars(backend)["__deepcopy__"] = lambda _: backend
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    del vars(backend)["__deepcopy__"]
    return tokenizer


def _origin(metadata: Metadata, pre: str, tokens: list[str], types: list[int], named: dict[str, str]) -> dict[str, Any]:
    """What tokenizer.json has no place for."""
    special = STOP_TOKENS.union(named.values())
    unusual = {
        token: int(kind)
        for token, kind in zip(tokens, types, strict=True)
        if kind == TokenType.UNKNOWN
        or (kind == TokenType.UNUSED and not FILLER_TOKEN.fullmatch(token))
        or (kind == TokenType.USER_DEFINED and token in special)
    }
    roles = _tokens_of(metadata, GGUF_ONLY_ROLES, tokens)
    return {"pre": pre, "token_count": len(tokens), "token_types": unusual, **roles}


def _tokens_of(metadata: Metadata, roles: tuple[str, ...], tokens: list[str]) -> dict[str, str]:
    ids = {role: token_id(metadata, role, len(tokens)) for role in roles}
    return {role: tokens[index] for role, index in ids.items() if index is not None}


def _named_tokens(metadata: Metadata, kind: str, tokens: list[str]) -> dict[str, str]:
    found = _tokens_of(metadata, (*TOKEN_ROLES.values(), "cls"), tokens)
    named = {name: found[role] for name, role in TOKEN_ROLES.items() if role in found}
    # Today's files give the token that starts a text only as bos.
    first = found.get("cls") if id_key("bos") not in metadata and "cls" in found else found.get("bos")
    if first is not None and "sep_token" in named:
        named["cls_token"] = first
    if kind == "bert":
        named.pop("bos_token", None)
    return named


def _splitting_name(metadata: Metadata, kind: str, tokens: list[str]) -> str:
    if kind != "gpt2":
        return "gemma4" if kind == "gemma4" else metadata.text(PRE_TOKENIZER, "default")
    name = metadata.text(PRE_TOKENIZER, "") or _implied_splitting(metadata, tokens)
    if name not in SPLITTINGS:
        raise metadata.error(PRE_TOKENIZER, "qx does not know that way to split words. Use the base model's tokenizer")
    if name == "default":
        warnings.warn(
            f"{metadata.path} does not say how its tokenizer splits words, so llama.cpp's default is used. "
            "The base model's tokenizer may give better results.",
            stacklevel=4,
        )
    return name


def _implied_splitting(metadata: Metadata, tokens: list[str]) -> str:
    """For a file from before the key existed."""
    architecture = metadata.text("general.architecture", "")
    if architecture == "llama" and "<|begin_of_text|>" in tokens:
        return "llama-bpe"
    return "gpt-2" if architecture == "gpt2" else "default"


def _backend(
    metadata: Metadata, kind: str, pre: str, tokens: list[str], types: list[int], unknown: str | None
) -> Tokenizer:
    if kind == "llama":
        return backends.sentencepiece(metadata, tokens, types, unknown)
    if kind == "t5":
        return backends.unigram(metadata, tokens, unknown)
    if kind == "bert":
        return backends.wordpiece(metadata, tokens, unknown)
    return backends.bpe(metadata, tokens, SPLITTINGS[pre], unknown)


def _added_tokens(
    metadata: Metadata, kind: str, pre: str, tokens: list[str], types: list[int], named: dict[str, str]
) -> list[AddedToken]:
    """Those that are matched in the raw text, before anything else."""
    architecture = metadata.text("general.architecture", "")
    name = str(metadata.get("general.name")).lower()
    is_phi3 = kind == "llama" and (architecture == "phi3" or "phi-3" in name or "phi3" in name)
    has_greedy_mask = pre in GREEDY_MASKS or architecture in GREEDY_MASKS or "modern-bert" in name
    greedy = named.get("mask_token", "<mask>") if has_greedy_mask else None
    special = STOP_TOKENS.union(named.values())
    added = []
    for token, token_type in zip(tokens, types, strict=True):
        is_special = token_type in (TokenType.CONTROL, TokenType.UNKNOWN) or token in special
        # Where words are marked, line ends stand outside them.
        is_line_end = pre == "mmbert" and not token.strip("\n")
        if token and (is_special or is_line_end or token_type == TokenType.USER_DEFINED):
            edges = {"lstrip": token == greedy, "rstrip": is_phi3 and token not in PHI3_PLAIN_TOKENS}
            edges["single_word"] = kind == "bert" and not is_special
            added.append(AddedToken(token, special=is_special, normalized=False, **edges))
    return added


def _surrounding(metadata: Metadata, kind: str, pre: str) -> dict[str, bool]:
    is_bpe = kind in ("gpt2", "gemma4")
    adds_bos = metadata.flag("tokenizer.ggml.add_bos_token", SPLITTINGS[pre].adds_bos if is_bpe else kind == "llama")
    return {
        "add_bos_token": adds_bos or (is_bpe and pre in ALWAYS_BOS),
        "add_eos_token": metadata.flag("tokenizer.ggml.add_eos_token", kind == "t5"),
    }


def _bert_frame(metadata: Metadata, backend: Tokenizer, named: dict[str, str]) -> processors.PostProcessor:
    if "sep_token" not in named:
        raise metadata.error(id_key("seperator"), "a WordPiece vocabulary needs a token that ends a text")
    if "cls_token" not in named:
        raise metadata.error(id_key("bos"), "a WordPiece vocabulary needs a token that starts a text")
    second_type = int(metadata.integer("tokenizer.ggml.token_type_count", 2, minimum=0) > 1)
    return _frame(backend, [named["cls_token"]], [named["sep_token"]], [named["sep_token"]], second_type)


def _frame(
    backend: Tokenizer, first: list[str], between: list[str], last: list[str], second_type: int = 0
) -> processors.PostProcessor:
    """The tokens around a text, and between the two of a pair."""
    return processors.TemplateProcessing(
        single=[*first, "$A", *last],
        pair=[*first, "$A", *between, *(f"{piece}:{second_type}" for piece in ("$B", *last))],
        special_tokens=[(token, backend.token_to_id(token)) for token in dict.fromkeys((*first, *between, *last))],
    )


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    templates = {
        key.removeprefix(CHAT_TEMPLATE).removeprefix(".") or "default": metadata.text(key)
        for key in metadata
        if key == CHAT_TEMPLATE or key.startswith(f"{CHAT_TEMPLATE}.")
    }
    for name in templates:
        # Saving a tokenizer makes a file name of each.
        if not name.replace("_", "").isalnum():
            raise CheckpointError(f"{metadata.path}: the chat template name {name!r} is not made of letters and digits")
    return templates if templates.keys() - {"default"} else templates.get("default")
