"""A GGUF file's vocabulary as a transformers tokenizer: byte-level BPE or SentencePiece."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from quant_methods.checkpoint.gguf.metadata import Metadata
from quant_methods.checkpoint.gguf.splitting import SPLITTINGS, Splitting
from quant_methods.checkpoint.gguf.vocabulary import CHAT_TEMPLATE, SPACE, TOKEN_ROLES, TokenType, read_tokens, token_id
from quant_methods.errors import CheckpointError

PRE_TOKENIZER = "tokenizer.ggml.pre"
MAX_PIECE_LENGTH = 1024  # finding a SentencePiece token's merges takes time quadratic in its length


def gguf_tokenizer(metadata: Metadata, **settings: Any) -> PreTrainedTokenizerFast:
    kind = metadata.text("tokenizer.ggml.model", "none")
    if kind not in ("gpt2", "llama"):
        raise metadata.error("tokenizer.ggml.model", "qx builds only gpt2 (BPE) and llama (SentencePiece) tokenizers")
    tokens, types = read_tokens(metadata)
    ids = {name: token_id(metadata, role, len(tokens)) for name, role in TOKEN_ROLES.items()}
    named = {name: tokens[index] for name, index in ids.items() if index is not None}
    if kind == "gpt2":
        splitting = _splitting(metadata)
        backend, adds_bos = _byte_level(metadata, tokens, splitting), splitting.adds_bos
    else:
        backend, adds_bos = _sentencepiece(metadata, tokens, types, named.get("unk_token")), True
    backend.add_tokens(_added_tokens(metadata, tokens, types, set(named.values())))
    stated = {
        "add_bos_token": metadata.flag("tokenizer.ggml.add_bos_token", adds_bos),
        "add_eos_token": metadata.flag("tokenizer.ggml.add_eos_token", False),
        "chat_template": _chat_template(metadata),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, **(named | stated | settings))


def _splitting(metadata: Metadata) -> Splitting:
    name = metadata.text(PRE_TOKENIZER, "gpt-2" if metadata.get("general.architecture") == "gpt2" else "default")
    if name not in SPLITTINGS:
        raise metadata.error(PRE_TOKENIZER, f"qx knows only {', '.join(SPLITTINGS)}. Use the base model's tokenizer")
    if name == "default":
        warnings.warn(
            f"{metadata.path} does not say how its tokenizer splits words, so llama.cpp's default is used. "
            "The base model's tokenizer may give better results.",
            stacklevel=4,
        )
    return SPLITTINGS[name]


def _byte_level(metadata: Metadata, tokens: list[str], splitting: Splitting) -> Tokenizer:
    vocabulary = _ids(tokens)
    merges = []
    for merge in metadata.strings("tokenizer.ggml.merges"):
        left, _, right = merge.rpartition(" ")
        # llama.cpp tolerates a merge that leads out of the vocabulary; the tokenizers library does not.
        if left in vocabulary and right in vocabulary and left + right in vocabulary:
            merges.append((left, right))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if metadata.flag("tokenizer.ggml.normalizer.nfc", splitting.nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Metadata, tokens: list[str], types: list[int], unknown: str | None) -> Tokenizer:
    vocabulary = _ids(tokens)
    merges = _merges_by_score(metadata, vocabulary, types)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.flag("tokenizer.ggml.add_space_prefix", True):
        # This marks the start of the text and whatever follows a special token, as llama.cpp does.
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), tokenizer.normalizer])
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _merges_by_score(metadata: Metadata, vocabulary: dict[str, int], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scoring piece, and the leftmost among equals."""
    pieces = {piece: index for piece, index in vocabulary.items() if types[index] == TokenType.NORMAL}
    scores: Sequence[float] = range(0, -len(types), -1)
    if "tokenizer.ggml.scores" in metadata:
        stored = metadata.numbers("tokenizer.ggml.scores", len(types))
        # A vocabulary converted from tokenizer.json has one dummy score, but is still in the order of its merges.
        if len({stored[index] for index in pieces.values()}) > 1:
            scores = stored
    if (longest := max(map(len, pieces), default=0)) > MAX_PIECE_LENGTH:
        raise CheckpointError(f"{metadata.path} has a token of {longest} characters; the limit is {MAX_PIECE_LENGTH}")
    ranked = sorted(
        (-scores[index], -cut, -len(piece), piece[:cut], piece[cut:])
        for piece, index in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    )
    return [(left, right) for *_, left, right in ranked]


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _added_tokens(metadata: Metadata, tokens: list[str], types: list[int], named: set[str]) -> list[AddedToken]:
    """Those that are matched in the raw text, before anything else."""
    # Phi-3's role markers swallow the blanks that follow them, which its files have no key for.
    strips = (metadata.get("general.architecture"), metadata.get("tokenizer.ggml.model")) == ("phi3", "llama")
    added = []
    for token, kind in zip(tokens, types, strict=True):
        is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or token in named
        if token and (is_special or kind == TokenType.USER_DEFINED):
            rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=is_special, normalized=False, rstrip=rstrip))
    return added


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    templates = {
        key.removeprefix(CHAT_TEMPLATE).removeprefix(".") or "default": metadata.text(key)
        for key in metadata
        if key == CHAT_TEMPLATE or key.startswith(f"{CHAT_TEMPLATE}.")
    }
    for name in templates:
        # Saving a tokenizer makes a file name of each.
        if not name.replace("_", "").isalnum():
            raise CheckpointError(f"{metadata.path}: the chat template name {name!r} is not made of letters and digits")
    return templates if templates.keys() - {"default"} else templates.get("default")
