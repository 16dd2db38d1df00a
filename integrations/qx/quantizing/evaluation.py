"""How far models' predictions lie from a reference's, on a text that is read a row at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.checkpoint.bases import find_model
from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.handover import fetch_adapter
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.dense.dequantizing import check_device
from qx.quantizing.text import as_rows, read_tokens
from qx.transformers import QxConfig
from qx.transformers.tokenizer import load_tokenizer

POSITIONS = 32  # whose probabilities are compared at a time


class Score(NamedTuple):
    """What `evaluate` measured of one model.

    Attributes:
        model: its name.
        size: the bytes of all its tensors.
        bits: a weight, outside the embeddings and the head.
        perplexity: on the text.
        kl_divergence: the mean over tokens of KL(reference || model), in nats. None without a reference.
        top_token_agreement: the share of positions at which both have the same likeliest token.
        tokens: how many were scored.
    """

    model: str
    size: int
    bits: float
    perplexity: float
    kl_divergence: float | None
    top_token_agreement: float | None
    tokens: int


def load_model(path: str | Path | Location, dtype: torch.dtype | str, device: str, **options: Any) -> Any:
    """Any checkpoint, packed if it is stored so."""
    location, gguf_file = find_checkpoint(path, options.pop("gguf_file", None), revision=options.pop("revision", None))
    options |= {"gguf_file": gguf_file, "dtype": dtype, "device_map": device, "trust_remote_code": False}
    return _auto_class(location, gguf_file).from_pretrained(location, quantization_config=QxConfig(), **options)


def _auto_class(location: Location, gguf_file: str | None) -> Any:
    """Scores are of the next token, so the model must predict that from text alone."""
    config = preview_checkpoint(location, gguf_file).config
    kind = config.get("model_type")
    # transformers can put a causal head on an encoder, which then sees the token that it is asked for.
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder")
    if is_encoder or config.get("is_encoder_decoder"):
        raise ValueError(f"{location} is an encoder or an encoder-decoder ({kind}), and only a decoder can be scored")
    sees_images = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    is_causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForImageTextToText if sees_images and not is_causal else AutoModelForCausalLM


@torch.no_grad()
def evaluate(
    models: Sequence[str | Path],
    reference: str | Path | None,
    text: str | Path,
    *,
    adapter: str | Path | None = None,
    gguf_file: str | None = None,
    revision: str | None = None,
    row_length: int = 512,
    max_tokens: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    progress: Callable[[int], None] = lambda tokens: None,
) -> list[Score]:
    """Score models on a text: perplexity and size, and how far their predictions lie from a reference's.

    Args:
        models: each a folder, a GGUF file, a Hub id, or an adapter's folder. They share one tokenizer.
        reference: the model that they were made from, or None.
        text: a file of text or JSON Lines.
        adapter: a PEFT adapter or a llama.cpp LoRA file, which each of `models` gets. Sizes leave adapters out.
        gguf_file: which GGUF file, where `models` hold several.
        revision: the branch, tag or commit of `models` on the Hub.
        row_length: the tokens that a model sees at a time.
        max_tokens: how many to score. The default is the whole text.
        dtype: of activations.
        device: where to run.
        progress: called with the number of tokens so far.

    Returns:
        The score of `reference`, if there is one, and then that of each model.

    Example:
        ```python
        dense, small = evaluate(["model-Q4_K_M.gguf"], reference="model", text="unseen.txt")
        print(small.perplexity, small.kl_divergence)
        ```
    """
    check_device(device)
    if row_length < 3 or (max_tokens is not None and max_tokens < 1):
        raise ValueError("a row needs at least three tokens, and max_tokens is at least 1")
    paths = list(models)
    named = [find_model(path, gguf_file, revision=revision) for path in models]
    if adapter and any(model.adapter for model in named):
        raise ValueError("one of the models is an adapter already: with `adapter`, name the base")
    adapters = [adapter or model.adapter for model in named]
    if reference is not None:
        paths.insert(0, reference)
        named.insert(0, find_model(reference))
        adapters.insert(0, named[0].adapter)
    if not paths:
        raise ValueError("there is no model to score")
    adapter_paths = [fetch_adapter(name) if name else None for name in adapters]
    places = [(model.location, model.gguf_file) for model in named]
    tokenizer = load_tokenizer(places[0][0], gguf_file=places[0][1])
    runs = read_tokens(Path(text), tokenizer)
    for place in places:  # before any is downloaded
        _auto_class(*place)
    checkpoints = [open_checkpoint(*place) for place in places]
    loaded = [load_model(location, dtype, device, gguf_file=name) for location, name in places]
    outer, weights = _outer_modules(loaded[0])
    for model, adapter_path in zip(loaded, adapter_paths, strict=True):
        if adapter_path:
            model.load_adapter(str(adapter_path))
    configs = [model.config.get_text_config() for model in loaded]
    for path, config in zip(paths, configs, strict=True):
        if config.vocab_size != configs[0].vocab_size:
            raise ValueError(f"{path} has {config.vocab_size} tokens, and {paths[0]} has {configs[0].vocab_size}")
        row_length = min(row_length, getattr(config, "max_position_embeddings", None) or row_length)

    sums, tokens = torch.zeros(len(paths), 3, dtype=torch.float64), 0
    for row in as_rows(runs, tokenizer, row_length):
        ids = torch.tensor(row if max_tokens is None else row[: max_tokens - tokens + 1], device=device)
        for index, model in enumerate(loaded):
            logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
            if index == 0:
                wanted = logits
            sums[index] += _compare(logits, wanted, ids[1:])
            if not sums[index].isfinite().all():
                raise ValueError(f"{paths[index]} gives logits that are not finite")
        tokens += len(ids) - 1
        progress(tokens)
        if tokens == max_tokens:
            break

    scores = []
    for path, checkpoint, (loss, kl, same) in zip(paths, checkpoints, (sums / tokens).tolist(), strict=True):
        bits = 8 * _size(checkpoint, outer) / weights
        score = Score(str(path), _size(checkpoint), bits, math.exp(loss), max(kl, 0.0), same, tokens)
        if reference is None:
            score = score._replace(kl_divergence=None, top_token_agreement=None)
        scores.append(score)
    return scores


def _compare(logits: Tensor, wanted: Tensor, labels: Tensor) -> Tensor:
    """Sums over positions: the loss, the divergence, and the top tokens that agree."""
    sums = torch.zeros(3, dtype=torch.float64)
    for ours, theirs, label in zip(*(tensor.split(POSITIONS) for tensor in (logits, wanted, labels)), strict=True):
        ours, theirs = ours.float().log_softmax(1), theirs.float().log_softmax(1)
        loss, same = -ours.gather(1, label[:, None]).sum(), (ours.argmax(1) == theirs.argmax(1)).sum()
        sums += torch.stack([loss, (theirs.exp() * (theirs - ours)).sum(), same]).cpu()
    return sums


def _outer_modules(model: Any) -> tuple[set[str], int]:
    """The last part of the names of the embeddings and the head, and the number of weights outside them."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    modules = dict(model.named_modules())
    outer = {name for name, module in modules.items() if module in ends or isinstance(module, torch.nn.Embedding)}
    weights = 0
    for name, module in modules.items():
        if name not in outer:
            weights += sum(p.numel() for p in module.parameters(recurse=False) if p.is_floating_point())
            if layout := getattr(module, "layout", None):
                weights += layout.in_features * layout.out_features
    return {name.rpartition(".")[2] for name in outer}, weights


def _size(checkpoint: Checkpoint, without: set[str] | frozenset[str] = frozenset()) -> int:
    return sum(tensor.nbytes for key, tensor in checkpoint.tensors.items() if without.isdisjoint(key.split(".")))
