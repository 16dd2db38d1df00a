"""A saved tokenizer and a generation config as GGUF metadata."""

from __future__ import annotations

import re
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quant_methods.checkpoint.documents import read_json, read_text
from quant_methods.checkpoint.gguf.splitting import ALWAYS_BOS, SPACE
from quant_methods.checkpoint.gguf.vocabulary import (
    CHAT_TEMPLATE,
    FILLER_TOKEN,
    GGUF_ONLY_ROLES,
    ORIGIN,
    PHI3_PLAIN_TOKENS,
    REPEAT_PENALTY,
    SAMPLING_KEYS,
    STOP_ROLES,
    SUPPRESSED,
    TOKEN_ROLES,
    TOKEN_TYPES,
    TOKENS,
    TokenType,
    id_key,
    stop_ids,
)
from quant_methods.checkpoint.gguf.writing.tokenizer_steps import Inexpressible, model_kind, pipeline_keys, steps_of
from quant_methods.checkpoint.handover import tokenizer_folder
from quant_methods.checkpoint.location import Location
from quant_methods.errors import CheckpointError

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def tokenizer_metadata(location: Location, vocab_size: int) -> dict[str, Any]:
    path = location.find("tokenizer.json")
    if path is None:
        raise CheckpointError(f"{location} has no tokenizer.json, and a GGUF file needs one: save the tokenizer there")
    tokenizer = read_json(path)
    settings_path = location.find("tokenizer_config.json")
    settings = read_json(settings_path) if settings_path else {}
    try:
        with tokenizer_folder(location) as folder:
            return _vocabulary(tokenizer, settings, vocab_size) | _chat_templates(folder, settings)
    except Inexpressible as error:
        raise CheckpointError(f"{path}: a GGUF file cannot hold {error}") from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise CheckpointError(f"{path} and its config do not describe a tokenizer: {error!r}") from error


def generation_metadata(config: Mapping[str, Any] | None, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The stop tokens and sampling defaults of a generation config. `metadata` holds the tokenizer's keys."""
    config = config or {}
    keys = _stops(config.get("eos_token_id"), metadata)
    if config.get("do_sample"):
        given = {name: config[name] for name in SAMPLING_KEYS if config.get(name) is not None} or {"temperature": 1.0}
        for name, value in given.items():
            keys[SAMPLING_KEYS[name]] = max(int(value), 0) if name == "top_k" else float(value)
    elif config.get("do_sample") is False:
        keys[SAMPLING_KEYS["temperature"]] = 0.0
    if config.get("repetition_penalty") is not None:
        keys[REPEAT_PENALTY] = float(config["repetition_penalty"])
    if config.get("suppress_tokens"):
        keys[SUPPRESSED] = array("i", config["suppress_tokens"])
    return keys


def _stops(wanted: int | list[int] | None, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Those that llama.cpp would not find take the free keys."""
    wanted = [wanted] if isinstance(wanted, int) else wanted or []
    stated = [metadata[id_key(role)] for role in STOP_ROLES if id_key(role) in metadata]
    found = stop_ids(metadata, stated, metadata.get(TOKENS, []), metadata.get(TOKEN_TYPES, []))
    missing = [stop for stop in dict.fromkeys(wanted) if stop not in found and stop >= 0]
    free = [id_key(role) for role in ("eos", "eot", "eom") if id_key(role) not in metadata]
    if TOKENS in metadata and len(missing) > len(free):
        raise CheckpointError(
            f"a GGUF file has no key left for the stop tokens {missing[len(free) :]}: "
            "shorten eos_token_id in generation_config.json"
        )
    return dict(zip(free, missing, strict=False))


def _vocabulary(tokenizer: dict[str, Any], settings: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    origin = settings.get(ORIGIN, {})
    tokens, types = _tokens(tokenizer, vocab_size, origin)
    keys = pipeline_keys(tokenizer, tokens, origin.get("pre"))
    roles = {role: _text(settings.get(name)) for name, role in TOKEN_ROLES.items()}
    roles |= {role: origin.get(role) for role in GGUF_ONLY_ROLES}
    roles["unknown"] = _unknown(tokenizer["model"]) or roles["unknown"]
    framing, flags = _framing(tokenizer, roles, keys)
    keys |= flags | {"clean_spaces": bool(settings.get("clean_up_tokenization_spaces"))}
    ids = {id_key(role): tokens.index(text) for role, text in (roles | framing).items() if text in tokens}
    name = _name_for_blanks(tokenizer["added_tokens"], tokens, roles["mask"], keys["model"])
    if keys["model"] == "bert":
        tokens = [_first_pieces_marked(token, kind) for token, kind in zip(tokens, types, strict=True)]
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return name | named | ids | {TOKENS: tokens, TOKEN_TYPES: array("i", types)}


def _text(token: str | dict[str, Any] | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _unknown(model: dict[str, Any]) -> str | None:
    return model["vocab"][model["unk_id"]][0] if model.get("unk_id") is not None else model.get("unk_token")


def _tokens(tokenizer: dict[str, Any], vocab_size: int, origin: dict[str, Any]) -> tuple[list[str], list[TokenType]]:
    """One for each row of the embedding, as llama.cpp wants. The source's list may have been longer."""
    model = tokenizer["model"]
    kind = model_kind(model)
    ids = {token: index for index, (token, _) in enumerate(model["vocab"])} if kind == "Unigram" else model["vocab"]
    has_bytes = kind == "Unigram" or model.get("byte_fallback")
    found, unusual = {}, origin.get("token_types", {})
    for token, index in ids.items():
        if has_bytes and BYTE_TOKEN.fullmatch(token):
            found[index] = token, TokenType.BYTE
        else:
            is_unused = FILLER_TOKEN.fullmatch(token) or unusual.get(token) == TokenType.UNUSED
            found[index] = token, TokenType.UNUSED if is_unused else TokenType.NORMAL
    if not origin and kind != "WordPiece":
        unusual = {_unknown(model): TokenType.UNKNOWN}
    for added in tokenizer["added_tokens"]:
        added_type = unusual.get(added["content"])
        if added_type not in (TokenType.UNKNOWN, TokenType.USER_DEFINED):
            added_type = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        found[added["id"]] = added["content"], TokenType(added_type)
    if max(found) >= max(vocab_size, origin.get("token_count", 0)):
        raise Inexpressible(f"the token {found[max(found)][0]!r}: its id is {max(found)}, of {vocab_size} embeddings")
    entries = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(vocab_size)]
    return [token for token, _ in entries], [token_type for _, token_type in entries]


def _first_pieces_marked(token: str, kind: TokenType) -> str:
    if kind in (TokenType.CONTROL, TokenType.UNKNOWN):
        return token
    return token.removeprefix("##") if token.startswith("##") else SPACE + token


def _frame(tokenizer: dict[str, Any]) -> tuple[list[str], list[str], list[str]]:
    """The tokens before a text, between the two of a pair, and after a text."""
    for step in steps_of(tokenizer["post_processor"]):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            return [step["cls"][0]], [step["sep"][0]] * (1 if step["type"] == "BertProcessing" else 2), [step["sep"][0]]
        if step["type"] == "TemplateProcessing":
            single, pair = _around_texts(step["single"]), _around_texts(step["pair"])
            return single[0], pair[1], single[-1]
    return [], [], []


def _around_texts(template: list[dict[str, Any]]) -> list[list[str]]:
    runs: list[list[str]] = [[]]
    for piece in template:
        if "Sequence" in piece:
            runs.append([])
        else:
            runs[-1].append(piece["SpecialToken"]["id"])
    return runs


def _framing(
    tokenizer: dict[str, Any], roles: dict[str, str | None], keys: dict[str, Any]
) -> tuple[dict[str, str], dict[str, bool]]:
    """The roles and the flags that make llama.cpp surround a text as the tokenizer does."""
    first, between, last = _frame(tokenizer)
    if len(first) > 1 or len(last) > 1:
        raise Inexpressible(f"more than one token on a side of a text: {first} and {last}")
    is_bert = keys["model"] == "bert"
    if (not first and (is_bert or keys["pre"] in ALWAYS_BOS)) or (not last and is_bert):
        raise Inexpressible(f"a {keys['model']} vocabulary that does not add its tokens around a text")
    framing = dict(zip(["bos"], first, strict=False)) | dict(zip(["eos"], last, strict=False))
    if is_bert:
        framing["seperator"] = last[0]
    adds_sep = between == [*last, roles["seperator"]] and between != [*last, *first]
    return framing, {"add_bos_token": bool(first), "add_eos_token": bool(last), "add_sep_token": adds_sep}


def _name_for_blanks(added: list[dict[str, Any]], tokens: list[str], mask: str | None, kind: str) -> dict[str, str]:
    """llama.cpp lets markers swallow blanks only in a model that is named Phi-3. Blanks before a mask are let pass."""
    for token in added:
        if (token["lstrip"] and token["content"] not in (mask, "<mask>")) or (token["rstrip"] and kind != "llama"):
            raise Inexpressible(f"the token {token['content']!r}, which swallows the blanks beside it")
    # It fails on a model of that name that lacks one of these tokens.
    if any(token["rstrip"] for token in added) and {*PHI3_PLAIN_TOKENS, "</s>"} <= set(tokens):
        return {"general.name": "Phi-3"}
    return {}


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    stated = settings.get("chat_template") or []
    templates = {"default": stated} if isinstance(stated, str) else {each["name"]: each["template"] for each in stated}
    path = folder / "chat_template.jinja"
    if path.is_file():
        templates["default"] = read_text(path)
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = read_text(path)
    keys: dict[str, Any] = {CHAT_TEMPLATE: templates.pop("default")} if "default" in templates else {}
    for name, template in templates.items():
        if not name.replace("_", "").isalnum():
            raise Inexpressible(f"the chat template name {name!r}, which is not made of letters and digits")
        keys[f"{CHAT_TEMPLATE}.{name}"] = template
    return keys | ({"tokenizer.chat_templates": list(templates)} if templates else {})
