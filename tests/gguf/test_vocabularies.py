"""Every kind of vocabulary: read, saved, and written again."""

import copy
import json
from array import array

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, GenerationConfig

from quant_methods.checkpoint.gguf import read_header
from quant_methods.checkpoint.gguf.vocabulary import generation_config
from quant_methods.errors import CheckpointError
from qx import load_tokenizer
from tests.gguf.vocabularies import (
    KINDS,
    byte_bpe,
    character_bpe,
    ggml,
    stored,
    texts,
    unigram,
    wordpiece,
    write,
    written_again,
)

TEMPLATES = {"tokenizer.chat_template": "{{ messages[0].content }}", "tokenizer.chat_template.tool_use": "tools"}


def opened(folder, keys, **options):
    return load_tokenizer(write(folder / "source.gguf", keys), **options)


def generation(path):
    metadata = read_header(path).metadata
    return generation_config(metadata, len(metadata["tokenizer.ggml.tokens"]))


def encodings(tokenizer):
    return dict(tokenizer(texts(60))), dict(tokenizer(texts(20), texts(40)[20:]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_vocabulary_survives_saving_and_writing(kind, tmp_path):
    keys = KINDS[kind]() | TEMPLATES
    tokenizer = opened(tmp_path, keys)
    again = written_again(tokenizer, tmp_path)
    (tmp_path / "saved" / "config.json").write_text('{"model_type": "llama"}')
    saved = tmp_path / "saved"
    for other in load_tokenizer(again), load_tokenizer(saved), AutoTokenizer.from_pretrained(saved):
        assert encodings(other) == encodings(tokenizer)
        assert other.chat_template == {"default": "{{ messages[0].content }}", "tool_use": "tools"}
    metadata = read_header(again).metadata
    for key, value in keys.items():
        if not key.endswith("scores") or kind.startswith("unigram"):  # only the order of the others matters
            assert (list(metadata[key]) if isinstance(value, list) else metadata[key]) == value, key


@pytest.mark.parametrize("kind", ["bytes", "gemma4", "sentencepiece", "unigram-prefix"])
def test_decoding_gives_the_text_back(kind, tmp_path):
    tokenizer = opened(tmp_path, KINDS[kind]())
    for text in texts(60):
        if not kind.startswith("unigram") or "🦙" not in text:  # it has no bytes to fall back on
            assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_a_copy_is_its_own_tokenizer(tmp_path):
    tokenizer = opened(tmp_path, byte_bpe())
    other = copy.deepcopy(tokenizer)
    other.add_tokens(["<new>"])
    assert len(other) == len(tokenizer) + 1


def test_a_family_s_own_class_adds_no_token_to_a_saved_vocabulary(tmp_path):
    tokenizer = opened(tmp_path, byte_bpe("qwen2"))
    tokenizer.save_pretrained(tmp_path / "saved")
    (tmp_path / "saved" / "config.json").write_text('{"model_type": "qwen2"}')
    stock = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (len(stock), encodings(stock)) == (len(tokenizer), encodings(tokenizer))


def test_a_dense_export_keeps_a_splitting_that_is_not_its_family_s(tmp_path):
    tokenizer = opened(tmp_path, byte_bpe("llama-bpe"))
    tokenizer.save_pretrained(tmp_path / "saved")
    (tmp_path / "saved" / "config.json").write_text('{"model_type": "qwen2"}')
    assert encodings(load_tokenizer(tmp_path / "saved")) == encodings(tokenizer)


@pytest.mark.parametrize(
    ("keys", "pair", "types"),
    [
        (wordpiece, ["[CLS]", "7", "[SEP]", "7", "[SEP]"], [0, 0, 0, 1, 1]),
        (lambda: wordpiece(token_type_count=1), ["[CLS]", "7", "[SEP]", "7", "[SEP]"], [0] * 5),
        (KINDS["roberta"], ["<bos>", "7", "<stop>", "<stop>", "7", "<stop>"], None),
        (unigram, ["7", "</s>", "7", "</s>"], None),
    ],
)
def test_pairs(keys, pair, types, tmp_path):
    tokenizer = opened(tmp_path, keys())
    encoding = tokenizer("7", "7")
    assert (encoding.tokens(), encoding.get("token_type_ids")) == (pair, types)


def test_an_encoder_truncates_to_its_positions(tmp_path):
    tokenizer = opened(tmp_path, wordpiece() | {"general.architecture": "bert", "bert.context_length": 8})
    assert tokenizer("7 " * 20, truncation=True).tokens() == ["[CLS]", *"777777", "[SEP]"]


def test_early_llama_3_files_name_no_splitting(tmp_path):
    wanted = encodings(opened(tmp_path, byte_bpe("llama-bpe", ["<|begin_of_text|>"])))
    assert encodings(opened(tmp_path, byte_bpe(None, ["<|begin_of_text|>"]))) == wanted


def test_tokens_past_the_embedding_are_left_out_only_if_the_source_had_them(tmp_path):
    tokenizer = opened(tmp_path, byte_bpe())
    rows = len(tokenizer) - 1
    assert len(stored(written_again(tokenizer, tmp_path, vocab_size=rows), "tokenizer.ggml.tokens")) == rows
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(CheckpointError, match="cannot hold the token '<new>'"):
        written_again(tokenizer, tmp_path, vocab_size=rows)


def test_unusual_token_types_are_kept(tmp_path):
    keys = byte_bpe(extra=["[PAD3]", "<unused>", "[PAD5]", "<turn|>", "<think>"])
    keys["tokenizer.ggml.token_type"][3:8] = array("i", [5, 5, 2, 4, 4])
    again = written_again(opened(tmp_path, keys), tmp_path)
    assert stored(again, "tokenizer.ggml.token_type") == keys["tokenizer.ggml.token_type"]


@pytest.mark.parametrize(
    ("extra", "stops"),
    [
        (["<end_of_turn>", "<think>"], [1, 3]),
        (["<|end|>", "<|return|>", "<|call|>"], [1, 4, 5]),
        (["</s>"], 1),
    ],
)
def test_markers_typed_as_text(extra, stops, tmp_path):
    tokenizer = opened(tmp_path, byte_bpe(extra=extra))
    assert generation(tmp_path / "source.gguf")["eos_token_id"] == stops
    assert (tokenizer.encode(extra[0]) == [3]) == (extra != ["</s>"])


@pytest.mark.parametrize(
    ("stated", "wanted"),
    [
        ({}, {}),
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05},
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05},
        ),
        ({"temp": 0.0, "top_k": 20}, {"do_sample": False}),
        ({"penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
    ],
)
def test_generation_settings_go_both_ways(stated, wanted, tmp_path):
    keys = byte_bpe(extra=["<user>", "<|im_end|>"], eot_token_id=3, suppress_tokens=array("i", [2, 99999]))
    tokenizer = opened(tmp_path, keys | {f"general.sampling.{key}": value for key, value in stated.items()})
    config = generation(tmp_path / "source.gguf")
    assert config == {"bos_token_id": 0, "eos_token_id": [1, 3, 4], "suppress_tokens": [2], **wanted}
    GenerationConfig(**config).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "generation_config.json").read_text())
    assert generation(written_again(tokenizer, tmp_path, saved)) == config


def test_stop_tokens_take_the_free_keys(tmp_path):
    tokenizer = opened(tmp_path, byte_bpe(extra=["<|im_end|>"]))
    again = written_again(tokenizer, tmp_path, {"eos_token_id": [1, 3, 50, 60]})
    assert generation(again)["eos_token_id"] == [1, 50, 60, 3]
    with pytest.raises(CheckpointError, match=r"no key left for the stop tokens \[70\]"):
        written_again(tokenizer, tmp_path, {"eos_token_id": [1, 50, 60, 70]})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (lambda: unigram(precompiled_charsmap=array("B", [9, 9, 0, 0, 1])), "precompiled_charsmap is cut short"),
        (lambda: unigram(precompiled_charsmap=array("B", [4, 0, 0, 0, 0, 4, 0, 0, 0])), "points outside itself"),
        (lambda: unigram(precompiled_charsmap="x"), "precompiled_charsmap is 'x'"),
        (lambda: unigram(unknown_token_id=99999), "unknown_token_id is 99999"),
        (lambda: wordpiece(seperator_token_id=99999), "seperator_token_id is 99999"),
        (lambda: character_bpe(metaspace__prepend_scheme="always"), "prepend_scheme is 'always'"),
        (lambda: byte_bpe() | ggml(model="plamo2"), "model is 'plamo2'"),
    ],
)
def test_a_damaged_vocabulary_is_refused(keys, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        opened(tmp_path, keys())


TWO_AHEAD = processors.TemplateProcessing("<bos> <mask> $A", special_tokens=[("<bos>", 0), ("<mask>", 2)])
OWN_WORDS = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex("x+"), "isolated"), pre_tokenizers.ByteLevel(False)])


@pytest.mark.parametrize(
    ("kind", "stage", "step", "cause"),
    [
        ("bytes", "normalizer", normalizers.NFKC(), "the step NFKC"),
        ("bytes", "pre_tokenizer", OWN_WORDS, r"splitting words by \['x\+'"),
        ("bytes", "post_processor", TWO_AHEAD, "more than one token on a side"),
        ("sentencepiece", "normalizer", normalizers.Lowercase(), "the step Lowercase"),
        ("unigram", "normalizer", normalizers.NFKD(), "the step NFKD"),
        ("wordpiece", "normalizer", normalizers.BertNormalizer(clean_text=False), "without clean_text"),
    ],
)
def test_a_step_that_gguf_lacks_is_refused(kind, stage, step, cause, tmp_path):
    tokenizer = opened(tmp_path, KINDS[kind]())
    setattr(tokenizer.backend_tokenizer, stage, step)
    with pytest.raises(CheckpointError, match=rf"tokenizer\.json: a GGUF file cannot hold .*{cause}"):
        written_again(tokenizer, tmp_path)


def test_a_token_that_swallows_blanks_is_refused(tmp_path):
    tokenizer = opened(tmp_path, byte_bpe())
    tokenizer.add_tokens([AddedToken("<new>", rstrip=True)])
    with pytest.raises(CheckpointError, match="'<new>', which swallows the blanks"):
        written_again(tokenizer, tmp_path)
