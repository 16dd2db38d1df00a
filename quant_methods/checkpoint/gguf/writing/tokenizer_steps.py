"""The steps of a tokenizer.json as the keys that make llama.cpp take them. A step that has no key is refused."""

from __future__ import annotations

import base64
import reprlib
from array import array
from collections.abc import Iterator
from typing import Any

from quant_methods.checkpoint.gguf.splitting import EXTRA_SPACES, GPT2_WORDS, SPACE, SPLITTINGS, Splitting

Step = dict[str, Any]


class Inexpressible(Exception):
    """Its message names the part of a tokenizer that GGUF has no place for."""


def steps_of(stage: Step | None) -> Iterator[Step]:
    if stage and stage["type"] == "Sequence":
        for step in stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or ():
            yield from steps_of(step)
    elif stage:
        yield stage


def pipeline_keys(tokenizer: dict[str, Any], tokens: list[str], known_pre: str | None) -> dict[str, Any]:
    """The keys, without `tokenizer.ggml.`. `known_pre` is preferred to other names for the same splitting."""
    model = tokenizer["model"]
    steps = [*steps_of(tokenizer["normalizer"]), *steps_of(tokenizer["pre_tokenizer"])]
    nfc = {"normalizer.nfc": any(step["type"] == "NFC" for step in steps)}
    steps = [step for step in steps if step["type"] != "NFC"]
    kind = model_kind(model)
    if kind == "Unigram":
        return _unigram(model, steps, len(tokens)) | nfc
    if kind == "WordPiece":
        return _wordpiece(model, steps) | {"pre": known_pre or "default"} | nfc
    for option in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model.get(option):
            raise Inexpressible(f"{option} = {model[option]!r}")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    cuts_words = any("Regex" in step.get("pattern", ()) or step.get("split") for step in steps)
    if model.get("byte_fallback") and not cuts_words:
        return _sentencepiece(tokens, merges, steps) | nfc
    return _bpe(merges, steps, bool(model.get("ignore_merges")), known_pre) | nfc


def model_kind(model: dict[str, Any]) -> str:
    """Old files leave it to be told from the fields."""
    implied = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    kind = model.get("type", implied)
    if kind not in ("BPE", "Unigram", "WordPiece"):
        raise Inexpressible(f"a {kind} model")
    return kind


def _refusal(step: Step) -> Inexpressible:
    details = {key: value for key, value in step.items() if key != "type"}
    return Inexpressible(f"the step {step['type']} {reprlib.repr(details) if details else ''}".strip())


def _pattern(step: Step) -> str | None:
    return next(iter(step.get("pattern", {}).values()), None)


def _adds_space(steps: list[Step]) -> bool:
    """Of steps that may do nothing but mark spaces."""
    adds = False
    for step in steps:
        if step["type"] == "Prepend" and step["prepend"] == SPACE:
            adds = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE:
            adds |= step.get("prepend_scheme", "always") != "never" and step.get("add_prefix_space", True)
        # Gemma's own tokenizer splits at spaces after it has replaced them all, which does nothing.
        elif step["type"] not in ("Replace", "Split") or (_pattern(step), step.get("content", SPACE)) != (" ", SPACE):
            raise _refusal(step)
    return adds


def _sentencepiece(tokens: list[str], merges: list[list[str]], steps: list[Step]) -> dict[str, Any]:
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault("".join(merge), len(ranks))
    scores = array("f", (-ranks.get(token, len(ranks)) for token in tokens))
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": _adds_space(steps)}


def _unigram(model: dict[str, Any], steps: list[Step], count: int) -> dict[str, Any]:
    if model.get("byte_fallback"):
        raise Inexpressible("byte_fallback in a Unigram model")
    scores = [score for _, score in model["vocab"][:count]]
    scores += [min(scores)] * (count - len(scores))
    keys = {"model": "t5", "pre": "default", "scores": array("f", scores), "remove_extra_whitespaces": False}
    marking = []
    for step in steps:
        merges_spaces = step["type"] == "Replace" and _pattern(step) in (EXTRA_SPACES, " {2,}")
        if step["type"] == "Precompiled":
            keys["precompiled_charsmap"] = array("B", base64.b64decode(step["precompiled_charsmap"]))
        elif merges_spaces or step["type"] in ("WhitespaceSplit", "Strip"):
            keys["remove_extra_whitespaces"] = True
        else:
            marking.append(step)
    keys["add_space_prefix"] = _adds_space(marking)
    if keys["remove_extra_whitespaces"] and not keys["add_space_prefix"]:
        raise Inexpressible("merging spaces without adding one at the start")
    return keys


def _wordpiece(model: dict[str, Any], steps: list[Step]) -> dict[str, Any]:
    if model["continuing_subword_prefix"] != "##":
        raise Inexpressible(f"continuing_subword_prefix = {model['continuing_subword_prefix']!r}")
    if [step["type"] for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
        raise Inexpressible(f"WordPiece with the steps {[step['type'] for step in steps]}")
    cleaning = steps[0]
    for option in "clean_text", "handle_chinese_chars":
        if not cleaning[option]:
            raise Inexpressible(f"a BertNormalizer without {option}")
    strip_accents = cleaning["lowercase"] if cleaning["strip_accents"] is None else cleaning["strip_accents"]
    return {"model": "bert", "normalizer.lowercase": cleaning["lowercase"], "normalizer.strip_accents": strip_accents}


def _bpe(merges: list[list[str]], steps: list[Step], whole_words: bool, known_pre: str | None) -> dict[str, Any]:
    found = _splitting(steps, whole_words)
    names = [name for name, each in SPLITTINGS.items() if _rules(each) == _rules(found)]
    if not names:
        raise Inexpressible(f"splitting words by {list(found.patterns)}, with ignore_merges = {whole_words}")
    spaced = next((merge for merge in merges if " " in "".join(merge)), None)
    if spaced:
        raise Inexpressible(f"a space in the merge {spaced}")
    pre = known_pre if known_pre in names else names[0]
    keys = {"model": "gemma4" if pre == "gemma4" else "gpt2", "pre": pre, "merges": list(map(" ".join, merges))}
    if any(step.get("prepend_scheme") == "first" for step in steps):
        keys["metaspace.prepend_scheme"] = "first"
    return keys


def _rules(splitting: Splitting) -> Splitting:
    """Without the defaults, which keys override, and with line ends spelled one way."""
    patterns = tuple(pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in splitting.patterns)
    return splitting._replace(patterns=patterns, adds_bos=False, adds_sep=False, nfc=False)


def _splitting(steps: list[Step], whole_words: bool) -> Splitting:
    found = Splitting((), whole_words, characters=True)
    for step in steps:
        kind, regex = step["type"], step.get("pattern", {}).get("Regex")
        if kind == "ByteLevel" and not step["add_prefix_space"]:
            words = (GPT2_WORDS,) if step.get("use_regex", True) else ()
            found = found._replace(patterns=(*found.patterns, *words), characters=False)
        elif kind == "Digits":
            found = found._replace(patterns=(*found.patterns, r"\p{N}" if step["individual_digits"] else r"\p{N}+"))
        elif (
            kind == "Split" and regex and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True))
        ):
            found = found._replace(patterns=(*found.patterns, regex))
        elif kind == "Replace":
            found = found._replace(replacements=(*found.replacements, (_pattern(step) or "", step["content"])))
        elif kind == "Lowercase":
            found = found._replace(lowercase=True)
        elif kind == "Metaspace" and (step.get("prepend_scheme"), step.get("split")) in (
            ("always", True),
            ("first", False),
        ):
            found = found._replace(marks_words=step["split"])
        else:
            raise _refusal(step)
    return found
