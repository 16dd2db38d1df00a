"""Vocabularies against llama.cpp itself, and against the tokenizers of real models."""

import re
import shutil

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from benchmarks import llama_cpp
from quant_methods.checkpoint.gguf.splitting import SPLITTINGS
from quant_methods.checkpoint.gguf.vocabulary import FIM_TOKENS, HARMONY_TOKENS, STOP_TOKENS
from qx import load_tokenizer
from tests.gguf import llama
from tests.gguf.test_vocabularies import generation
from tests.gguf.vocabularies import (
    BYTES,
    FRAGMENTS,
    KINDS,
    byte_bpe,
    character_bpe,
    stored,
    texts,
    write,
    written_again,
)

pytestmark = pytest.mark.slow

# Where llama.cpp departs from the models' own tokenizers, and qx does not: see docs/tokenizers.md.
DEPARTURES = {
    r"\p{Lu}": "[\u0400-\u04ff]",  # it knows the case of ASCII letters only
    r"\p{N}{1,3}(?=": r"\s[0-9½]",  # it leaves the blanks before a number joined to it
}
HANGUL = "한국어"  # it strips a syllable down to its first letter, as if the others were accents


def assert_same_ids(path, samples, folder):
    tokenizer, wanted = load_tokenizer(path), llama.tokenize(path, samples)
    for sample, ids in zip(samples, wanted, strict=True):
        assert tokenizer.encode(sample) == ids, sample
    again = written_again(tokenizer, folder, generation(path))
    assert llama.tokenize(again, samples) == wanted
    if stored(path, "tokenizer.ggml.model") != "bert":  # there [SEP] is written as eos too, as today's converter does
        assert llama.stop_ids(again) == llama.stop_ids(path)


def test_every_splitting_that_llama_cpp_names_is_known():
    names = re.findall(r'tokenizer_pre == "(.+?)"', (llama_cpp.source() / "src" / "llama-vocab.cpp").read_text())
    assert set(names) - {"whitespace"} == set(SPLITTINGS)


@pytest.mark.filterwarnings("ignore:.*does not say how")
@pytest.mark.parametrize("name", SPLITTINGS)
def test_a_splitting_gives_llama_cpp_s_ids(name, tmp_path):
    splitting = SPLITTINGS[name]
    byte_tokens = () if name == "soprano" else BYTES
    keys = character_bpe(byte_tokens, model="gpt2", pre=name) if splitting.characters else byte_bpe(name)
    samples = texts(200, (*FRAGMENTS, " jumps", "<stop>", "<mask>"))
    for part, avoided in DEPARTURES.items():
        if part in "".join(splitting.patterns[:1]):
            samples = [sample for sample in samples if not re.search(avoided, sample)]
    if splitting.marks_words:  # line ends are tokens here, of three at most, which the mask does not swallow
        samples = [sample for sample in samples if not re.search(r"\n{4}|\n\s*<mask>", sample)]
    assert len(samples) > 100
    path = write(tmp_path / "source.gguf", keys)
    assert load_tokenizer(path)(samples).input_ids == llama.tokenize(path, samples)


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_gives_llama_cpp_s_ids_before_and_after_writing(kind, tmp_path):
    samples = texts(200, (*FRAGMENTS, "<bos>", "</s>", "[MASK]"))
    if kind == "unigram-prefix":  # unlike SentencePiece, llama.cpp puts no space before a text that is all spaces
        samples = [sample for sample in samples if not any(map(str.isspace, sample.split("</s>")))]
    assert_same_ids(write(tmp_path / "source.gguf", KINDS[kind]()), samples, tmp_path)


@pytest.mark.parametrize(
    "markers",
    [
        sorted(STOP_TOKENS),
        ["<|end|>", "<|user|>", "<|start|>"],
        ["<|end|>", "<|calls|>", "<|flush|>"],
        *([names[index % len(names)] for names in FIM_TOKENS.values()] for index in range(8)),
    ],
)
def test_markers_typed_as_text_are_found_as_by_llama_cpp(markers, tmp_path):
    markers = [*markers, *HARMONY_TOKENS]
    path = write(tmp_path / "source.gguf", byte_bpe(extra=markers))
    stops = generation(path)["eos_token_id"]
    assert sorted(stops) == llama.stop_ids(path)
    assert_same_ids(path, markers, tmp_path)


@pytest.mark.parametrize("name", ["phi-3", "bert-bge", pytest.param("nomic-bert-moe", marks=pytest.mark.models)])
def test_real_vocabularies_give_llama_cpp_s_ids_before_and_after_writing(name, tmp_path):
    fragments = [*(each for each in FRAGMENTS if each != HANGUL), "<|user|>", "<mask>", "[MASK]", "\ufb01", "\u00a0"]
    assert_same_ids(llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf", texts(200, fragments), tmp_path)


def test_gemma_4_chats_and_stops():
    path = llama_cpp.source() / "models" / "ggml-vocab-gemma-4.gguf"
    tokenizer = load_tokenizer(path)
    chat = [{"role": "user", "content": "Hi"}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert text.startswith("<bos><|turn>user\nHi<turn|>\n<|turn>model\n")
    assert tokenizer.encode(text, add_special_tokens=False) == llama.tokenize(path, text, add_special_tokens=False)
    assert sorted(generation(path)["eos_token_id"]) == llama.stop_ids(path)


@pytest.mark.parametrize(
    ("model", "files"),
    [("sentence-transformers/all-MiniLM-L6-v2", ["vocab.txt"]), ("google/flan-t5-small", ["spiece.model"])],
)
def test_a_converted_vocabulary_acts_like_the_model_s_own(model, files, tmp_path):
    def convert(out):
        (tmp_path / "model").mkdir()
        for name in "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *files:
            shutil.copy(hf_hub_download(model, name), tmp_path / "model" / name)
        llama_cpp.convert(tmp_path / "model", out, "f32", "--vocab-only")

    path = llama_cpp.cached(f"vocabularies/{model.partition('/')[2]}.gguf", convert)
    ours, theirs = load_tokenizer(path), AutoTokenizer.from_pretrained(model)
    samples = texts(200, (*FRAGMENTS, "\ufb01", "\u00a0", "cafe\u0301"))
    assert dict(ours(samples)) == dict(theirs(samples))
    assert dict(ours(samples[:100], samples[100:])) == dict(theirs(samples[:100], samples[100:]))
    ids = theirs("The quick fox is unbelievable, isn't it?").input_ids
    assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)
    # The model's own tokenizer.json spells its steps differently from qx.
    again = written_again(theirs, tmp_path, vocab_size=len(ours))
    plain = [sample for sample in samples if HANGUL not in sample]
    assert llama.tokenize(again, plain) == llama.tokenize(path, plain) == ours(plain).input_ids
