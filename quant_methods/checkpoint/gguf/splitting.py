"""The word splittings of byte-level BPE tokenizers, by their names in `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Splitting(NamedTuple):
    """How text is cut into words before merging. A file only names its scheme."""

    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says
    nfc: bool = False  # likewise


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
GPT2_WORDS = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_GPT4O = rf"(?:{_CASED_WORD})(?i:{_CONTRACTION})?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo"), Splitting((GPT2_WORDS,))),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), Splitting((r"\p{N}", GPT2_WORDS))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), Splitting((_GPT4,), True, adds_bos=True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitting((_GPT4,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), Splitting((_GPT4.replace("{1,3}", ""),), nfc=True)),
    **dict.fromkeys(("tekken", "pixtral"), Splitting((_TEKKEN,), True, adds_bos=True)),
    "gpt-4o": Splitting((_GPT4O,)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
}
