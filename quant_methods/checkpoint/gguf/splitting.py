"""The word splittings of BPE tokenizers, by their names in `tokenizer.ggml.pre`."""

from typing import NamedTuple

SPACE = "▁"  # as SentencePiece writes it
EXTRA_SPACES = r"\A +| +\z|(?<= ) +"  # what its remove_extra_whitespaces drops


class Splitting(NamedTuple):
    """How text is cut into words before merging. A file only names its scheme."""

    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    characters: bool = False  # merges start from characters, not from bytes
    replacements: tuple[tuple[str, str], ...] = ()  # a pattern and its substitute, before any splitting
    lowercase: bool = False
    marks_words: bool = False  # every word starts with SPACE, even the first of a line
    adds_bos: bool = False  # unless the file says
    adds_sep: bool = False  # likewise
    nfc: bool = False  # likewise


def _either(*patterns: str) -> str:
    return "|".join(patterns)


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_CONTRACTION = f"(?i:{_CONTRACTIONS})"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_DIGIT, _THREE_DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three, counted from the right
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SYMBOLS = r" ?[\p{P}\p{S}]+[\r\n]*"
_SPACES = r"\s+(?!\S)|\s+"
_BLANKS = r"\s*[\r\n]+|" + _SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_ANY_CASE_WORD = rf"{_LEAD}[\p{{L}}\p{{M}}]+{_CONTRACTION}?"
_LINES = r"[^\n]+|[\n]+"
_MARKED_SPACES = ((" ", SPACE),)

_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_ASIAN_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    "\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_YOUTU_SCRIPTS = _either(
    "[\uac00-\ud7a3\u3131-\u318e]+",
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+",
    "[\u3105-\u312f]+",
    _HAN_AND_KANA,
)

GPT2_WORDS = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _SPACES
_GPT4 = _either(_CONTRACTION, _WORD, _THREE_DIGITS, _SIGNS, _BLANKS)
_GPT4O = _either(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _THREE_DIGITS, _SIGNS_AND_SLASHES, _BLANKS)
_QWEN2 = _either(_CONTRACTION, _WORD, _DIGIT, _SIGNS, _BLANKS)
_QWEN35 = _either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _BLANKS)
_TEKKEN = _either(*_CASED_WORDS, _DIGIT, _SIGNS_AND_SLASHES, _BLANKS)
_TEKKEN_THOUSANDS = _either(*_CASED_WORDS, _THOUSANDS, _SIGNS_AND_SLASHES, _BLANKS)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_WORDS = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
_DEEPSEEK_V3 = _either(_DEEPSEEK_WORDS, _SYMBOLS, _BLANKS)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # Letters that have case, but for Georgian and the mathematical alphabets.
    "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u10c7-\u10ff\u2d00-\u2d2f\U0001d400-\U0001d7ff]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    _NUMBER,
)
_KIMI = _either(r"\p{Han}+", rf"{_LEAD}[\p{{L}}&&[^\p{{Han}}]]+{_CONTRACTION}?", _THREE_DIGITS, _SIGNS, _BLANKS)
_SEED = _either(_CONTRACTION, _WORD, r"\p{N}{1}", r" ?[^\s\p{L}\p{N}\r\n]+", _BLANKS)
_JAIS2_SPACES = (*(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)", r"\s{1}")
_JAIS2 = _either(_CONTRACTION, _WORD, _THREE_DIGITS, _SIGNS, r"\s*[\r\n]+", *_JAIS2_SPACES)
_EXAONE_PHRASE = _LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+"
_EXAONE_MOE = _either(_CONTRACTION, _EXAONE_PHRASE, _DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]?", r"\s*[\r\n]", _SPACES)
_K2_HORIZON = _either(_CONTRACTION, _LEAD + "[\\p{L}\\p{M}\u200c\u200d]+", _THREE_DIGITS, _SIGNS, _BLANKS)
_SPARK = _either(_DEEPSEEK_WORDS, r" ?[\p{P}\p{S}]+", r"[\r\n]", _SPACES)
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]")

# Where names share a splitting, a tokenizer of unknown origin is written under the first.
_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert "
    "jina-es jina-de jina-v2-es jina-v2-de": Splitting((GPT2_WORDS,)),
    "roberta-bpe jina-v1-en jina-v2-code": Splitting((GPT2_WORDS,), adds_sep=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, GPT2_WORDS)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": Splitting((_GPT4,), True, adds_bos=True),
    "glm4 glm5": Splitting((_GPT4,), True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_GPT4,)),
    "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge": Splitting((_QWEN2,), nfc=True),
    "stablelm2 hunyuan solar-open grok-2 bailingmoe bailingmoe2 llada-moe": Splitting((_QWEN2,)),
    "qwen35": Splitting((_QWEN35,), nfc=True),
    "tekken pixtral": Splitting((_TEKKEN,), True, adds_bos=True),
    "tekken-num3": Splitting((_TEKKEN_THOUSANDS,), True, adds_bos=True),
    "nemotron-3.5-embed": Splitting((_TEKKEN,), True, replacements=(("(?<=[\\[<])\u200c", ""),), adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitting((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": Splitting((_GPT4O,), True),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Splitting((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
    "kimi-k2": Splitting((_KIMI,)),
    "seed-coder": Splitting((_SEED,)),
    "jais-2": Splitting((_JAIS2,)),
    "exaone-moe": Splitting((_EXAONE_MOE,)),
    "k2-horizon": Splitting((_K2_HORIZON,)),
    "laguna": Splitting((_LINES, _QWEN2)),
    "ufakzeka": Splitting((_either(_WORD, _DIGIT, _SIGNS, _BLANKS),)),
    "minicpm5": Splitting((_THREE_DIGITS, _either(_CONTRACTION, _WORD, _NUMBER, _SIGNS, _BLANKS)), True),
    "spark2_5": Splitting((_THREE_DIGITS, _HAN_AND_KANA, _SPARK, _DIGIT)),
    "flint": Splitting((_THREE_DIGITS, _HAN_AND_KANA, _either(_ANY_CASE_WORD, _SYMBOLS, _BLANKS))),
    "youtu": Splitting((_YOUTU_SCRIPTS, _either(_ANY_CASE_WORD, _DIGIT, _SIGNS_AND_SLASHES, _BLANKS)), True),
    "tiny_aya cohere2moe": Splitting((_THOUSANDS, _either(_ANY_CASE_WORD, _THREE_DIGITS, _SIGNS_AND_SLASHES, _BLANKS))),
    "afmoe": Splitting((_THOUSANDS, _ASIAN_SCRIPTS, _DEEPSEEK_V3)),
    "superbpe": Splitting((_NUMBER, "[0-9]{3}(?=(?:[0-9]{3})*(?![0-9]))")),
    "zonos3": Splitting((_either(_THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)"),)),
    "chameleon": Splitting((*_CHAMELEON, GPT2_WORDS), adds_bos=True),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, _NUMBER, "[0-9]{3}")),
    "gemma4 granite-embed-multi-311m sarvam-moe domyn-small": Splitting(
        (_LINES,), characters=True, replacements=_MARKED_SPACES
    ),
    "mmbert": Splitting((), characters=True, replacements=_MARKED_SPACES, marks_words=True),
    "soprano": Splitting(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
        characters=True,
        replacements=((r"\s+", " "),),
        lowercase=True,
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
ALWAYS_BOS = ("gemma4", "granite-embed-multi-311m")  # whatever the file says: early ones say otherwise by mistake
