"""Small vocabularies of each kind, as GGUF files without tensors, and texts that tell their rules apart."""

import json
import random
from array import array
from functools import cache, partial

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from quant_methods.checkpoint import find_checkpoint
from quant_methods.checkpoint.gguf import read_header
from quant_methods.checkpoint.gguf.writing.container import write_container
from quant_methods.checkpoint.gguf.writing.tokenizer import generation_metadata, tokenizer_metadata

WORDS = ("the", "The", " quick", "fox", "dog's", "DON'T", "HelloWorld", "naïve", " café", "Привет", " мир", "a_b")
NUMBERS = ("7", "2024", "1234567", "3.14159", "½")
SIGNS = ("...", "(x)", "/", "!\n", " $", "`", "'", "<a>", "🦙", "。")
BLANKS = (" ", "  ", "     ", "\t", "\n", "\n\n", "\n\n\n", "\r\n")
SCRIPTS = ("日本語", "ひらがな", "한국어", "ไทย")
FRAGMENTS = (*WORDS, *NUMBERS, *SIGNS, *BLANKS, *SCRIPTS)
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def texts(count=200, fragments=FRAGMENTS):
    choose = random.Random(0)
    return ["".join(choose.choices(fragments, k=choose.randint(1, 10))) for _ in range(count)]


def write(path, keys):
    with path.open("wb") as file:
        write_container(file, {"general.architecture": "llama", **keys}, [])
    return path


def ggml(**keys):
    return {f"tokenizer.ggml.{key.replace('__', '.')}": value for key, value in keys.items() if value is not None}


@cache
def _trained(alphabet):
    """Trained on uncut texts, so that its merges cross every boundary that a splitting may draw."""
    tokenizer, corpus, initial = Tokenizer(models.BPE()), texts(), []
    if alphabet == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        initial = pre_tokenizers.ByteLevel.alphabet()
    else:
        lines = [line for text in corpus for line in text.replace(" ", "▁").replace("🦙", "").split("\n")]
        corpus = [*lines, *["\n\n", "\n\n\n"] * 20]
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=initial, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(merge) for merge in model["merges"]]


def _listed(control, plain, byte_tokens=()):
    types = [3] * len(control) + [6] * len(byte_tokens) + [1] * len(plain)
    return ggml(tokens=[*control, *byte_tokens, *plain], token_type=array("i", types))


def byte_bpe(pre="gpt-2", extra=(), **keys):
    """`extra` are typed as text. No merge makes the last token, which shows whether whole words are looked up."""
    tokens, merges = _trained("bytes")
    plain = dict.fromkeys([*extra, *tokens, "Ġjumps"])
    stated = {"model": "gpt2", "pre": pre, "merges": merges, "bos_token_id": 0, "eos_token_id": 1} | keys
    return _listed(["<bos>", "<stop>", "<mask>"], list(plain)) | ggml(**stated)


def character_bpe(byte_tokens=BYTES, **keys):
    tokens, merges = _trained("characters")
    stated = {"model": "gemma4", "merges": merges, "bos_token_id": 0, "eos_token_id": 1, "unknown_token_id": 2} | keys
    return _listed(["<bos>", "<stop>", "<unk>", "<mask>"], tokens, byte_tokens) | ggml(**stated)


def sentencepiece(**keys):
    listed = _listed(["<unk>", "<s>", "</s>"], _trained("characters")[0], BYTES)
    scores = array("f", range(0, -len(listed["tokenizer.ggml.tokens"]), -1))
    return listed | ggml(model="llama", scores=scores, **keys)


def unigram(**keys):
    listed = _listed(["<pad>", "</s>", "<unk>"], _trained("characters")[0])
    choose = random.Random(0)
    scores = array("f", (choose.uniform(-12, -3) for _ in listed["tokenizer.ggml.tokens"]))
    return listed | ggml(model="t5", scores=scores, **keys)


def wordpiece(**keys):
    pieces = [token for token in _trained("characters")[0] if "▁" not in token]
    listed = _listed(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], [*pieces, *(f"▁{piece}" for piece in pieces)])
    roles = ("padding", "unknown", "bos", "seperator", "mask")
    return listed | ggml(**{"model": "bert", **{f"{role}_token_id": index for index, role in enumerate(roles)}} | keys)


KINDS = {
    "bytes": partial(byte_bpe, "lfm2"),
    "roberta": partial(byte_bpe, "roberta-bpe", seperator_token_id=1, add_bos_token=True, add_eos_token=True),
    "gemma4": character_bpe,
    "first-word": partial(character_bpe, model="gpt2", pre="domyn-small", metaspace__prepend_scheme="first"),
    "sentencepiece": sentencepiece,
    "unigram": unigram,
    "unigram-prefix": partial(unigram, add_space_prefix=True),
    "unigram-trimmed": partial(unigram, add_space_prefix=True, remove_extra_whitespaces=True),
    "wordpiece": wordpiece,
    "wordpiece-cased": partial(wordpiece, normalizer__lowercase=False),
}


def written_again(tokenizer, folder, generation=None, vocab_size=None):
    """Saved by transformers, and from there to a GGUF file."""
    tokenizer.save_pretrained(folder / "saved")
    (folder / "saved" / "config.json").write_text("{}")
    keys = tokenizer_metadata(find_checkpoint(folder / "saved")[0], vocab_size or len(tokenizer))
    return write(folder / "again.gguf", keys | generation_metadata(generation, keys))


def stored(path, key):
    return read_header(path).metadata.get(key)
