"""The text of a plain or JSON Lines file. It is read once, from start to end, so it may be a pipe."""

from __future__ import annotations

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jinja2 import TemplateError

from quant_methods.checkpoint.documents import MAX_JSON_BYTES

_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant"}


class Passage(NamedTuple):
    """A plain file is one passage, and so is each record."""

    chunks: Iterator[str]
    is_chat: bool = False  # its special tokens are spelled out, as the chat template wrote them


def read_passages(path: Path, tokenizer: Any, size: int) -> Iterator[Passage]:
    """In chunks of about `size` characters. `-` is standard input."""
    with _open(path) as file:
        head = file.read(size)
        is_prose = path.suffix.lower() in (".txt", ".md") and _only_starts_as_json(head)
        if not is_prose and re.match(r'\s*\[\s*\{\s*"', head):
            raise ValueError(f"{path} is a JSON array. Give one record a line, as `jq -c '.[]'` writes them")
        if is_prose or (path.suffix.lower() not in (".jsonl", ".ndjson") and not re.match(r'\s*\{\s*"', head)):
            blocks = chain([head], iter(partial(file.read, size), ""))
            yield Passage(_cut(_checked(blocks, path), size))
            return
        read_line = partial(file.readline, MAX_JSON_BYTES)
        for number, line in enumerate(chain(io.StringIO(head + read_line()), iter(read_line, "")), 1):
            if not line.strip():
                continue
            try:
                text, is_chat = _record_text(_parse(line), tokenizer)
                text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path}, line {number}: {error}") from error
            if text:
                yield Passage(_cut(iter(partial(io.StringIO(text).read, size), ""), size), is_chat)


def _only_starts_as_json(head: str) -> bool:
    """Whether its first JSON value is followed by words, and not by another record."""
    text = head.lstrip()
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return False
    return text[end:].lstrip()[:1].isalnum()


def _open(path: Path) -> AbstractContextManager[TextIO]:
    """Bytes that are not UTF-8 are let through, so that the error can name their line."""
    options: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape", "newline": None}
    if str(path) != "-":
        return path.open(**options)
    sys.stdin.reconfigure(**options)  # type: ignore[union-attr]
    return nullcontext(sys.stdin)


def _checked(blocks: Iterator[str], path: Path) -> Iterator[str]:
    line = 1
    for block in blocks:
        position = _undecoded(block)
        if position is not None:
            line += block.count("\n", 0, position)
            raise ValueError(f"{path} is not UTF-8 text: see line {line}")
        line += block.count("\n")
        yield block


def _undecoded(text: str) -> int | None:
    match = re.search("[\udc80-\udcff]", text)
    return match.start() if match else None


def _cut(blocks: Iterator[str], size: int) -> Iterator[str]:
    """Cut before a space, where tokenizers also cut."""
    carried = ""
    for fresh in blocks:
        cut = fresh.rfind(" ") if " " in fresh and len(fresh) == size else len(fresh)
        yield carried + fresh[:cut]
        carried = fresh[cut:]
    if carried:
        yield carried


def _parse(line: str) -> dict[str, Any]:
    if len(line) >= MAX_JSON_BYTES:
        raise ValueError(f"it is longer than the limit of {MAX_JSON_BYTES:,} characters")
    if _undecoded(line) is not None:
        raise ValueError("it is not UTF-8 text")
    try:
        record = json.loads(line.removeprefix("\ufeff"))  # files that were joined have each one's byte-order mark
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not a whole record of JSON Lines: {error.msg} at column {error.pos + 1}") from error
    if not isinstance(record, dict):
        raise ValueError('a record of JSON Lines is an object, such as {"text": ...}')
    return record


def _record_text(record: dict[str, Any], tokenizer: Any) -> tuple[str, bool]:
    """The text, and whether the chat template wrote it."""
    match record:
        case {"text": str(text)} if not tokenizer.chat_template:
            return text, False
        case {"messages": list(messages)} | {"conversations": list(messages)}:
            return _chat_text(messages, record.get("tools"), tokenizer), True
        case {"prompt": list(prompt), "completion": list(completion)}:
            return _chat_text(prompt + completion, record.get("tools"), tokenizer), True
        case {"text": str(text)}:
            return text, False
        case {"prompt": str(prompt), "completion": str(completion)}:
            return prompt + completion, False
    found = ", ".join(f"{key} ({type(value).__name__})" for key, value in record.items()) or "no keys"
    raise ValueError(f"a record needs `text`, a list of `messages`, or `prompt` and `completion`; it has {found:.200}")


def _chat_text(messages: list[Any], tools: Any, tokenizer: Any) -> str:
    if not messages:
        return ""
    if not tokenizer.chat_template:
        raise ValueError("it is a conversation, and the model has no chat template: give records of `text`")
    turns = [_turn(message) for message in messages]
    try:
        return tokenizer.apply_chat_template(turns, tools=tools or None, tokenize=False)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template refuses it: {error}") from error


def _turn(message: Any) -> dict[str, Any]:
    match message:
        case {"from": str(speaker), "value": str(content)}:
            return {"role": _SHARE_GPT_ROLES.get(speaker, speaker), "content": content}
        case {"role": str(), "content": str()}:
            return message
        case {"role": str(), "content": list(parts)}:  # most templates would print the list
            return message | {"content": "".join(map(_part_text, parts))}
        case {"role": str(), "tool_calls": list()}:
            return message | {"content": ""}
    raise ValueError(f"a message needs a `role` and text as its `content`, and one is {message!r:.200}")


def _part_text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError(f"only text can be read, and a message has the part {part!r:.200}")
