"""Each kind of GGUF vocabulary as a pipeline of the tokenizers library, without its special tokens."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from quant_methods.checkpoint.gguf.metadata import Metadata
from quant_methods.checkpoint.gguf.splitting import EXTRA_SPACES, SPACE, Splitting
from quant_methods.checkpoint.gguf.vocabulary import TokenType, id_key, read_array
from quant_methods.errors import CheckpointError

SCORES = "tokenizer.ggml.scores"
CHARSMAP = "tokenizer.ggml.precompiled_charsmap"
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
MAX_PIECE_LENGTH = 1024  # finding a SentencePiece token's merges takes time quadratic in its length


def bpe(metadata: Metadata, tokens: list[str], splitting: Splitting, unknown: str | None) -> Tokenizer:
    """Listed merges, over bytes or over characters."""
    vocabulary = _ids(tokens)
    merges = _listed_merges(metadata, vocabulary)
    rewriting: list[normalizers.Normalizer] = [
        normalizers.Replace(Regex(pattern), text) for pattern, text in splitting.replacements
    ]
    rewriting += [normalizers.Lowercase()] if splitting.lowercase else []
    cutting: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns
    ]
    if splitting.characters:
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
        scheme = "always" if splitting.marks_words else _prepend_scheme(metadata)
        if scheme != "never":
            cutting.insert(0, pre_tokenizers.Metaspace(SPACE, scheme, split=splitting.marks_words))
        tokenizer.decoder = _character_decoder(strips_space=scheme != "never")
    else:
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
        cutting.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        tokenizer.decoder = decoders.ByteLevel()
    steps = [*_composing(metadata, splitting.nfc), *rewriting]
    if steps:
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cutting)
    return tokenizer


def sentencepiece(metadata: Metadata, tokens: list[str], types: list[int], unknown: str | None) -> Tokenizer:
    """Merges in the order of the pieces' scores."""
    vocabulary = _ids(tokens)
    merges = _merges_by_score(metadata, vocabulary, types)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence([*_composing(metadata), *_marking_spaces(adds_space)])
    tokenizer.decoder = _character_decoder(adds_space)
    return tokenizer


def unigram(metadata: Metadata, tokens: list[str], unknown: str | None) -> Tokenizer:
    """The pieces whose scores have the greatest sum."""
    if unknown is None:
        raise metadata.error(id_key("unknown"), "a unigram vocabulary needs a token for unknown text")
    scores = metadata.numbers(SCORES, len(tokens))
    if not all(map(math.isfinite, scores)):
        raise CheckpointError(f"{metadata.path}: {SCORES} must be finite")
    tokenizer = Tokenizer(models.Unigram(list(zip(tokens, map(float, scores), strict=True)), tokens.index(unknown)))
    rewriting = [*_composing(metadata), *_mapping_characters(metadata)]
    merges_spaces = metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False)
    rewriting += [normalizers.Replace(Regex(EXTRA_SPACES), "")] if merges_spaces else []
    adds_space = merges_spaces or metadata.flag("tokenizer.ggml.add_space_prefix", False)
    tokenizer.normalizer = normalizers.Sequence([*rewriting, *_marking_spaces(adds_space)])
    # If no piece spans two words, cutting changes no id and tells the caller which tokens form a word.
    if not any(SPACE in token[1:] for token in tokens):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "never", split=True)
    tokenizer.decoder = _character_decoder(adds_space)
    return tokenizer


def wordpiece(metadata: Metadata, tokens: list[str], unknown: str | None) -> Tokenizer:
    """The longest piece at each step. `tokens` are marked as `wordpiece_tokens` gives them."""
    if unknown is None:
        raise metadata.error(id_key("unknown"), "a WordPiece vocabulary needs a token for unknown words")
    tokenizer = Tokenizer(models.WordPiece(_ids(tokens), unk_token=unknown))
    lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase", True)
    strip_accents = metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase)
    cleaning = normalizers.BertNormalizer(strip_accents=strip_accents, lowercase=lowercase)
    tokenizer.normalizer = normalizers.Sequence([*_composing(metadata), cleaning])
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def wordpiece_tokens(tokens: list[str], types: list[int]) -> list[str]:
    """GGUF marks a word's first piece; BERT marks the others."""
    marked = []
    for token, kind in zip(tokens, types, strict=True):
        # Old files leave every token in brackets unmarked.
        is_whole = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or (token.startswith("[") and token.endswith("]"))
        marked.append(token.removeprefix(SPACE) if is_whole or token.startswith(SPACE) else f"##{token}")
    return marked


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _composing(metadata: Metadata, default: bool = False) -> list[normalizers.Normalizer]:
    return [normalizers.NFC()] if metadata.flag("tokenizer.ggml.normalizer.nfc", default) else []


def _marking_spaces(adds_space: bool) -> list[normalizers.Normalizer]:
    # Prepend marks the start of the text and whatever follows a special token, as llama.cpp does.
    return [*([normalizers.Prepend(SPACE)] if adds_space else []), normalizers.Replace(" ", SPACE)]


def _mapping_characters(metadata: Metadata) -> list[normalizers.Normalizer]:
    if CHARSMAP not in metadata:
        return []
    table = read_array(metadata, CHARSMAP).tobytes()
    # The size of a trie, the trie, and the texts that it points to.
    size = int.from_bytes(table[:4], "little")
    if size % 4 or not 0 < size < len(table) - 4:
        raise CheckpointError(f"{metadata.path}: {CHARSMAP} is cut short")
    if not _stays_inside(array("I", table[4 : 4 + size]), table[4 + size :]):
        raise CheckpointError(f"{metadata.path}: {CHARSMAP} is damaged: it points outside itself")
    try:
        return [normalizers.Precompiled(table)]
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise CheckpointError(f"{metadata.path}: {CHARSMAP} is damaged: {error}") from None


def _stays_inside(trie: array, texts: bytes) -> bool:
    """The tokenizers library follows the links of this double array unchecked, and panics in the middle of a text."""
    for index, unit in enumerate(trie):
        if unit >> 31 and index:  # a value, not a node
            continue
        children = index ^ ((unit >> 10) << (8 if unit & 0x200 else 0))
        if children | 0xFF >= len(trie):
            return False
        if unit & 0x100:  # a key ends here
            start = trie[children] & 0x7FFFFFFF
            if start >= len(texts) or texts[start] & 0xC0 == 0x80:
                return False
    return True


def _prepend_scheme(metadata: Metadata) -> str:
    scheme = metadata.text(PREPEND_SCHEME, "never")
    if scheme not in ("never", "first"):
        raise metadata.error(PREPEND_SCHEME, "must be 'never' or 'first' in a BPE vocabulary")
    return scheme


def _character_decoder(strips_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips_space else steps)


def _listed_merges(metadata: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    # Of a merge that is listed twice, llama.cpp takes the first rank and the tokenizers library the last.
    for merge in dict.fromkeys(metadata.strings("tokenizer.ggml.merges")):
        left, _, right = merge.rpartition(" ")
        # llama.cpp tolerates a merge that leads out of the vocabulary; the tokenizers library does not.
        if left in vocabulary and right in vocabulary and left + right in vocabulary:
            merges.append((left, right))
    return merges


def _merges_by_score(metadata: Metadata, vocabulary: dict[str, int], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scoring piece, and the leftmost among equals."""
    pieces = {piece: index for piece, index in vocabulary.items() if types[index] == TokenType.NORMAL}
    scores: Sequence[float] = range(0, -len(types), -1)
    if SCORES in metadata:
        stored = metadata.numbers(SCORES, len(types))
        # A vocabulary converted from tokenizer.json has one dummy score, but is still in the order of its merges.
        if len({stored[index] for index in pieces.values()}) > 1:
            scores = stored
    longest = max(map(len, pieces), default=0)
    if longest > MAX_PIECE_LENGTH:
        raise CheckpointError(f"{metadata.path} has a token of {longest} characters; the limit is {MAX_PIECE_LENGTH}")
    ranked = sorted(
        (-scores[index], -cut, -len(piece), piece[:cut], piece[cut:])
        for piece, index in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    )
    return [(left, right) for *_, left, right in ranked]
