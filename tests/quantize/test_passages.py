"""Calibration and scoring text as people have it: JSON Lines, and pipes."""

import io
import json
import os
import sys
import threading
from pathlib import Path

import pytest

from qx import load_tokenizer
from qx.cli import main
from qx.quantizing import text as texts
from tests.corpus import corpus_folder
from tests.transformers.helpers import tiny_dense

DENSE = corpus_folder("dense-llama")
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "It rained.\u2028Much."}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = load_tokenizer(DENSE)
    tokenizer.chat_template, tokenizer.add_bos_token = TEMPLATE, True
    return tokenizer


def tokens(path, tokenizer):
    (row,) = texts.token_rows(Path(path), tokenizer, 10**6)
    return row


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "63"])
@pytest.mark.parametrize("chunk", [30, 1000])
def test_each_record_is_a_document(tmp_path, tokenizer, name, chunk, monkeypatch):
    monkeypatch.setattr(texts, "CHUNK", chunk)
    first, second = 'She said "{no}".\nThen the river rose, and the town woke up.', "Café"
    content = lines({"id": 1, "text": first}, {"text": ""}) + "\n\ufeff" + lines({"prompt": "Ca", "completion": "fé"})
    (tmp_path / name).write_text(content.rstrip(), encoding="utf-8-sig", newline="\r\n")
    assert tokens(tmp_path / name, tokenizer) == tokenizer(first).input_ids + tokenizer(second).input_ids


def test_records_end_with_the_end_token_where_none_starts_a_text(tmp_path):
    tokenizer = load_tokenizer(DENSE)
    tokenizer.add_bos_token = False
    (tmp_path / "a.jsonl").write_text(lines({"text": "one two"}, {"text": "three"}))
    wanted = [*tokenizer("one two").input_ids, tokenizer.eos_token_id, *tokenizer("three").input_ids]
    assert tokens(tmp_path / "a.jsonl", tokenizer) == wanted


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [QUESTION, ANSWER], "prompt": "Why?"},
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"messages": [QUESTION | {"content": [{"type": "text", "text": "Why?"}]}, ANSWER]},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": ANSWER["content"]}]},
    ],
)
def test_a_conversation_goes_through_the_chat_template(tmp_path, tokenizer, record):
    (tmp_path / "a.jsonl").write_text(lines(record, record))
    assert tokens(tmp_path / "a.jsonl", tokenizer) == 2 * tokenizer.apply_chat_template([QUESTION, ANSWER]).input_ids


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a",}', "not a whole record"),
        (b'"text"', "is an object"),
        (b'{"body": "a"}', r"it has body \(str\)"),
        (b'{"text": 3}', r"it has text \(int\)"),
        (b'{"messages": ["hi"]}', "needs a `role`"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "only text"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud800"}', "surrogates"),
        (b"[" * 10**5, "recursion"),
    ],
    ids=range(9),
)
def test_a_bad_record_is_refused_by_file_and_line(tmp_path, tokenizer, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*{message}"):
        tokens(tmp_path / "a.jsonl", tokenizer)


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no chat template"), ("{{ raise_exception('no turns') }}", "refuses it: no turns")]
)
def test_a_conversation_that_the_model_cannot_spell_is_refused(tmp_path, tokenizer, template, message, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", template)
    (tmp_path / "a.jsonl").write_text(lines({"messages": [QUESTION]}))
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        tokens(tmp_path / "a.jsonl", tokenizer)


def test_json_that_is_not_in_lines_is_refused_and_prose_in_brackets_is_read(tmp_path, tokenizer):
    path = tmp_path / "a.txt"
    for value, message in ([{"text": "a"}], "JSON array"), ({"text": "a"}, "line 1"):
        path.write_text(json.dumps(value, indent=2))
        with pytest.raises(ValueError, match=message):
            tokens(path, tokenizer)
    for prose in "{{Infobox}} A town.", "[1] A note.":
        path.write_text(prose)
        assert tokens(path, tokenizer) == tokenizer(prose).input_ids


@pytest.mark.parametrize("content", ["The river rose in the night. " * 9, lines({"text": "The river rose."}) * 9])
def test_eval_scores_all_of_a_fifo_or_of_standard_input(tmp_path, content, capsys, monkeypatch):
    monkeypatch.setattr(texts, "CHUNK", 50)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode("utf-8-sig")), "latin-1"))
    (tmp_path / "file").write_text(content)
    os.mkfifo(tmp_path / "fifo")
    threading.Thread(target=(tmp_path / "fifo").write_text, args=[content], daemon=True).start()
    scores = []
    for text in tmp_path / "file", tmp_path / "fifo", "-":
        assert main(["eval", str(DENSE), "--reference", str(DENSE), "--json", "--text", str(text)]) == 0
        scores.append(json.loads(capsys.readouterr().out))
    assert scores[0] == scores[1] == scores[2] and scores[0][0]["tokens"] > 30


def test_eval_refuses_an_encoder_which_would_see_the_answer(tmp_path, capsys):
    tiny_dense(tmp_path / "bert", "bert")
    (tmp_path / "a.txt").write_text("The river rose in the night.")
    assert main(["eval", str(tmp_path / "bert"), "--reference", str(DENSE), "--text", str(tmp_path / "a.txt")]) == 1
    assert "is an encoder or an encoder-decoder (bert)" in capsys.readouterr().err


@pytest.mark.parametrize("start", ['{"name": "x"} ', '{\n "a": 1\n}\n', '[{"a": 1}] '])
def test_prose_may_begin_with_json(tmp_path, tokenizer, start):
    text = f"{start}is an example of JSON."
    (tmp_path / "a.txt").write_text(text)
    assert tokens(tmp_path / "a.txt", tokenizer) == tokenizer(text).input_ids
