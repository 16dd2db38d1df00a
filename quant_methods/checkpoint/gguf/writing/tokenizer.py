"""A saved tokenizer as GGUF metadata."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator
from typing import Any

from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf.splitting import GPT2_WORDS, SPLITTINGS
from quant_methods.checkpoint.gguf.vocabulary import CHAT_TEMPLATE, TOKEN_ROLES, TOKEN_TYPES, TOKENS, TokenType
from quant_methods.checkpoint.location import Location
from quant_methods.errors import CheckpointError

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def tokenizer_metadata(location: Location, vocab_size: int) -> dict[str, Any]:
    if (path := location.find("tokenizer.json")) is None:
        raise CheckpointError(f"{location} has no tokenizer.json, and a GGUF file needs one: save the tokenizer there")
    tokenizer = read_json(path)
    settings = read_json(found) if (found := location.find("tokenizer_config.json")) else {}
    if tokenizer["model"].get("type") != "BPE":
        raise CheckpointError(f"{path}: qx writes only BPE tokenizers to GGUF")
    tokens, types = _tokens(tokenizer, vocab_size, location)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]
    steps = [*_steps(tokenizer["normalizer"]), *_steps(tokenizer["pre_tokenizer"])]
    if tokenizer["model"].get("byte_fallback"):
        keys = _sentencepiece(tokens, merges, steps)
    else:
        keys = _byte_level(merges, steps, bool(tokenizer["model"].get("ignore_merges")), location)
    for name, role in TOKEN_ROLES.items():
        token = settings.get(name)
        if (text := token["content"] if isinstance(token, dict) else token) in tokens:
            keys[f"{role}_token_id"] = tokens.index(text)
    template: list[dict] = next(
        (step["single"] for step in _steps(tokenizer["post_processor"]) if "single" in step), [{}]
    )
    keys |= {"add_bos_token": "SpecialToken" in template[0], "add_eos_token": "SpecialToken" in template[-1]}
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return named | {TOKENS: tokens, TOKEN_TYPES: array("i", types)} | _chat_template(location, settings)


def _tokens(tokenizer: dict[str, Any], vocab_size: int, location: Location) -> tuple[list[str], list[TokenType]]:
    model = tokenizer["model"]
    found = {}
    for token, index in model["vocab"].items():
        is_byte = model.get("byte_fallback") and BYTE_TOKEN.fullmatch(token)
        found[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        found[added["id"]] = added["content"], TokenType.UNKNOWN if added["content"] == model["unk_token"] else kind
    if max(found) >= vocab_size:
        raise CheckpointError(f"{location}: the tokenizer has the id {max(found)}, but the model {vocab_size} tokens")
    entries = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(vocab_size)]
    return [token for token, _ in entries], [kind for _, kind in entries]


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        for step in stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or ():
            yield from _steps(step)
    elif stage:
        yield stage


def _sentencepiece(tokens: list[str], merges: list[list[str]], steps: list[dict[str, Any]]) -> dict[str, Any]:
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault("".join(merge), len(ranks))
    adds_space = any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    scores = array("f", (-ranks.get(token, len(ranks)) for token in tokens))
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": adds_space}


def _byte_level(
    merges: list[list[str]], steps: list[dict[str, Any]], whole_words: bool, location: Location
) -> dict[str, Any]:
    patterns: list[str | None] = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(r"\p{N}")
        elif step["type"] != "NFC":
            patterns.append(step["pattern"].get("Regex") if step.get("behavior") == "Isolated" else None)
    for name, splitting in SPLITTINGS.items():
        if (splitting.patterns, splitting.whole_words) == (tuple(patterns), whole_words):
            nfc = any(step["type"] == "NFC" for step in steps)
            return {"model": "gpt2", "pre": name, "merges": list(map(" ".join, merges)), "normalizer.nfc": nfc}
    raise CheckpointError(f"{location}: tokenizer.json splits words in a way for which qx knows no name in llama.cpp")


def _chat_template(location: Location, settings: dict[str, Any]) -> dict[str, str]:
    path = location.find("chat_template.jinja")
    template = path.read_text(encoding="utf-8") if path else settings.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return {CHAT_TEMPLATE: template} if template else {}
