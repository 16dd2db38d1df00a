import json
import random
import shutil

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks import llama_cpp
from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.gguf import read_header
from quant_methods.errors import CheckpointError
from qx import load_tokenizer
from tests.corpus import corpus_folder
from tests.gguf.files import edited, model_file

FRAGMENTS = [
    *(
        "the",
        "The",
        " quick",
        "fox",
        "dog's",
        "DON'T",
        "HelloWorld",
        "naïve",
        "7",
        "2024",
        "3.14159",
        "½",
        "...",
        "(x)",
    ),
    *(" ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "/", "日本語", "привет", "🦙", "<|endoftext|>", "<|im_start|>"),
]
CHAT = [{"role": "user", "content": "the fox"}]
TEMPLATE = "{{ bos_token }}{% for message in messages %}[{{ message['content'] }}]{% endfor %}"


def texts(count=300):
    choose = random.Random(0)
    return ["".join(choose.choices(FRAGMENTS, k=choose.randint(1, 12))) for _ in range(count)]


def assert_same_tokens(ours, theirs):
    for text in texts():
        ids = theirs(text)["input_ids"]
        assert ours(text)["input_ids"] == ids, text
        assert ours.decode(ids) == theirs.decode(ids, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_text_survives_encoding(name):
    tokenizer = load_tokenizer(model_file(name))
    for text in texts():
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


def test_sentencepiece_agrees_with_the_library():
    metadata = read_header(model_file("llama")).metadata
    model = ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.remove_extra_whitespaces = False
    columns = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
    for piece, score, kind in zip(*columns, strict=True):
        model.pieces.add(piece=piece, score=score, type=kind)
    peer = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    tokenizer = load_tokenizer(model_file("llama"))
    for text in texts():
        assert tokenizer.encode(text) == peer.encode(text, add_bos=True)


@pytest.mark.parametrize(("bos", "eos"), [(True, False), (False, True), (False, False)])
def test_the_file_decides_which_tokens_surround_a_text(bos, eos, tmp_path):
    path = edited(tmp_path, "llama", {"tokenizer.ggml.add_bos_token": bos, "tokenizer.ggml.add_eos_token": eos})
    tokenizer = load_tokenizer(path)
    assert tokenizer.encode("fox") == [1] * bos + tokenizer.encode("fox", add_special_tokens=False) + [2] * eos


def test_chat_templates_and_options(tmp_path):
    path = edited(tmp_path, "llama", {"tokenizer.chat_template": TEMPLATE, "tokenizer.chat_template.rag": "RAG"})
    tokenizer = load_tokenizer(tmp_path, gguf_file=path.name, padding_side="left", local_files_only=True)
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "<s>[the fox]"
    assert tokenizer.apply_chat_template(CHAT, tokenize=False, chat_template="rag") == "RAG"
    assert tokenizer.padding_side == "left"


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3", "phi3", "gpt2"])
def test_a_tokenizer_saved_beside_its_model_reloads_the_same(name, tmp_path):
    path = edited(tmp_path, name, {"tokenizer.chat_template": TEMPLATE})
    tokenizer, saved = load_tokenizer(path), tmp_path / "saved"
    tokenizer.save_pretrained(saved)
    checkpoint = open_checkpoint(path)
    (saved / "config.json").write_text(json.dumps(checkpoint.config | {"quantization_config": checkpoint.quantization}))
    reloaded = load_tokenizer(saved)
    assert_same_tokens(reloaded, tokenizer)
    assert reloaded.chat_template == TEMPLATE


def test_a_folder_gives_its_own_tokenizer():
    folder = corpus_folder("dense-llama")
    assert_same_tokens(load_tokenizer(folder), AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("name", ["dense-llama", "awq-gemm-g32-qwen2-bias"])
def test_a_folder_without_a_tokenizer_is_refused(name, tmp_path):
    shutil.copy(corpus_folder(name) / "config.json", tmp_path)
    with pytest.raises(CheckpointError, match="has no tokenizer"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "metadata", "cause"),
    [
        ("llama", {"tokenizer.ggml.model": "rwkv"}, "tokenizer.ggml.model is 'rwkv'"),
        ("llama", {"tokenizer.ggml.scores": [0.0]}, "tokenizer.ggml.scores has 1 items, but must have 320"),
        ("llama", {"tokenizer.chat_template.../x": "x"}, "chat template name '../x'"),
        ("gpt2", {"tokenizer.ggml.pre": "whitespace"}, "tokenizer.ggml.pre is 'whitespace'"),
        ("gpt2", {"tokenizer.ggml.merges": None}, "tokenizer.ggml.merges is absent"),
    ],
)
def test_a_vocabulary_that_cannot_be_followed_is_refused(name, metadata, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        load_tokenizer(edited(tmp_path, name, metadata))


def test_unstated_word_splitting_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="does not say how its tokenizer splits words"):
        load_tokenizer(edited(tmp_path, "gpt2", {"tokenizer.ggml.pre": "default"}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "phi-3", "llama-bpe", "qwen2", "qwen35", "gpt-2", "mpt", "starcoder", "refact", "command-r"),
        *("deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "bert-bge"),
    ],
)
def test_llama_cpp_s_vocabularies_give_its_tokens(name):
    path = llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    samples = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    answers = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(samples) > 40
    tokenizer = load_tokenizer(path)
    if name == "qwen35":  # its samples have loose accents, which llama.cpp does not compose
        assert tokenizer.encode("e\u0301") == tokenizer.encode("é")
        tokenizer.backend_tokenizer.normalizer = None
    assert [tokenizer.encode(sample, add_special_tokens=False) for sample in samples] == answers
    if name != "bert-bge":  # which keeps neither case nor blanks
        assert [tokenizer.decode(ids) for ids in answers] == samples


@pytest.mark.slow
def test_gpt2_tokenizes_like_its_own_tokenizer():
    ours = load_tokenizer(llama_cpp.source() / "models" / "ggml-vocab-gpt-2.gguf")
    assert_same_tokens(ours, AutoTokenizer.from_pretrained("openai-community/gpt2"))


@pytest.mark.slow
def test_smollm2_tokenizes_and_chats_like_its_own_tokenizer():
    ours = load_tokenizer(llama_cpp.smollm2_gguf("BF16"))
    # AutoTokenizer would drop the splitting of digits that SmolLM2's tokenizer.json has.
    theirs = PreTrainedTokenizerFast.from_pretrained(llama_cpp.SMOLLM2)
    assert_same_tokens(ours, theirs)
    assert ours.apply_chat_template(CHAT, add_generation_prompt=True) == theirs.apply_chat_template(
        CHAT, add_generation_prompt=True
    )
    assert (ours.bos_token_id, ours.eos_token_id, ours.pad_token_id) == (1, 2, 2)


def test_splits_in_a_hub_repository_s_subfolder_open_from_the_cache(tmp_path):
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    folder = repository / "snapshots" / commit / "Q8_0"
    folder.mkdir(parents=True)
    first = edited(folder, "llama", split_max_tensors=12)
    options = {"gguf_file": f"Q8_0/{first.name}", "revision": commit, "cache_dir": tmp_path, "local_files_only": True}
    assert_same_tokens(load_tokenizer("owner/name", **options), load_tokenizer(model_file("llama")))
    assert (
        open_checkpoint("owner/name", **options).tensors.keys() == open_checkpoint(model_file("llama")).tensors.keys()
    )
