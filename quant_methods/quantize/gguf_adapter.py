"""Writes a PEFT LoRA as the file that llama.cpp's `--lora` takes. `checkpoint/gguf/adapter.py` reads it."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn import functional

from quant_methods.checkpoint import find_checkpoint
from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf import open_header, views
from quant_methods.checkpoint.gguf.adapter import Pair, joined_pair
from quant_methods.checkpoint.gguf.writing.model import Plan, write_plan
from quant_methods.checkpoint.gguf.writing.planned import Planned
from quant_methods.checkpoint.handover import fetch_adapter
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.checkpoint.tensors import MemoryTensor
from quant_methods.dense.adapter import Adapter, Lora, read_adapter
from quant_methods.dense.merging import expert_of, halves_of
from quant_methods.errors import CheckpointError
from quant_methods.families.equivalents import Rewrite, equivalent
from quant_methods.families.names import EMBEDDINGS, EXPERT_STACKS, HEADS, common_name, leaf
from quant_methods.families.spec import Config, Entry, Fused, Shape, Tensor
from quant_methods.families.storage import storage_of
from quant_methods.families.table import require_family
from quant_methods.families.transforms import Columns, RowOrder
from quant_methods.inspection.architecture import text_config

EMBEDDING = "token_embd.weight"
MERGE_INSTEAD = "`qx quantize BASE OUT.gguf --format gguf --adapter ADAPTER` merges it instead"

Stack = list[Pair | None]  # for a matrix, or for each expert; None where it is not adapted


def write_gguf_adapter(path: str | Path, out: Path, base: str | Path | None = None) -> None:
    """Only the config and the headers of `base` are read. By default it is the one that the adapter names."""
    folder = fetch_adapter(path)
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is a GGUF file already")
    base = base or read_json(folder / "adapter_config.json").get("base_model_name_or_path")
    if not base:
        raise CheckpointError(f"{folder}/adapter_config.json has no base_model_name_or_path: pass --base")
    try:
        location, gguf_file = find_checkpoint(base)
    except CheckpointError as error:
        raise CheckpointError(f"the base of {path} cannot be found: {error}. Name it with --base") from error
    checkpoint = preview_checkpoint(location, gguf_file, largest_download=0)
    config = text_config(checkpoint.config)
    adapter = read_adapter(folder, config)
    by_matrix = list(_by_matrix(adapter, config))
    config, rewrites = equivalent(config, [f"{lora.module}.weight" for lora in by_matrix])
    family = require_family(config)
    architecture, names = family.gguf, None
    if gguf_file:
        header = open_header(location.in_ranges(0), gguf_file)
        architecture, names = header.metadata.text("general.architecture"), header.tensors
    has_head = any(key.startswith(("lm_head.", "language_model.lm_head.")) for key in checkpoint.tensors)

    rewritten = (_rewritten(lora, rewrites.get(f"{lora.module}.weight")) for lora in by_matrix)
    loras = {common_name(lora.module): lora for lora in rewritten}
    tensors = []
    try:
        entries = family.tensors(family.with_common_names(config))
    except KeyError as error:
        raise CheckpointError(f"the config of {base} lacks {error}: pass its GGUF file as --base") from None
    for entry in entries:
        for name, shape, stack in _adapted(entry, loras, names):
            stem = name.removesuffix(".weight").split(".", 2)[-1] if name.startswith("blk.") else name.split(".")[0]
            if stem in family.ignores_lora or (name in (EMBEDDING, "output.weight") and not has_head):
                raise CheckpointError(f"{path} adapts {name}, which llama.cpp cannot in this model. {MERGE_INSTEAD}")
            tensors += _planned(name, shape, stack)
    if loras:
        module = next(iter(loras.values())).module
        raise CheckpointError(f"{path} adapts {module}, which llama.cpp cannot, or {base} lacks. {MERGE_INSTEAD}")
    # Each module's own scale is in its B, and an alpha of 0 tells llama.cpp to add no other.
    metadata = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    write_plan(Plan(metadata | {"adapter.lora.alpha": 0.0}, tensors), out)


def _by_matrix(adapter: Adapter, config: Config) -> Iterator[Lora]:
    """With a LoRA on stacked experts as one for each expert and projection."""
    # PEFT saves the base's embedding and head, unchanged, beside a LoRA on either.
    ends = (*EMBEDDINGS, *HEADS)
    saved = ends if any(leaf(lora.module) in ends for lora in adapter.loras) else ()
    replaced = [name for name in adapter.replacements if leaf(name.removesuffix(".weight")) not in saved]
    replaced += [*adapter.copies, *adapter.token_rows]
    if replaced:
        raise CheckpointError(f"{adapter.source} replaces {replaced[0]}, and a llama.cpp LoRA cannot. {MERGE_INSTEAD}")
    interleaved = storage_of(config).interleaved_gate
    for lora in adapter.loras:
        extra = lora.magnitude or lora.bias
        if extra:
            raise CheckpointError(f"{adapter.source} has {extra.name}, and a llama.cpp LoRA cannot. {MERGE_INSTEAD}")
        parent, _, projection = lora.module.rpartition(".")
        if not (parent.endswith(".experts") and projection in EXPERT_STACKS):
            yield lora
            continue
        for index in range(lora.a.shape[0] // lora.rank):
            expert = replace(expert_of(lora, index), module=f"{parent}.{index}.{projection}")
            yield from halves_of(expert, interleaved) if projection == "gate_up_proj" else [expert]


def _rewritten(lora: Lora, rewrite: Rewrite | None) -> Lora:
    """For the weight as the base's GGUF file holds it."""
    if rewrite is None:
        return lora
    lora = replace(lora, module=rewrite.name.removesuffix(".weight"))
    if not rewrite.factors:
        return lora
    if len(rewrite.factors) not in (1, lora.b.shape[0]):
        raise CheckpointError(f"the adapter is for another model: {lora.b} must have {len(rewrite.factors)} rows")
    b = lora.b.read().float() * torch.tensor(rewrite.factors)[:, None]
    return replace(lora, b=MemoryTensor.of(lora.b.name, b))


def _take(loras: dict[str, Lora], name: str, entry: Tensor, rows: int) -> Stack:
    """The pairs of a module, or of each expert, each with its scale in B."""
    stack: Stack = []
    for index in range(entry.shape[0] if entry.is_stack else 1):
        lora = loras.get(common_name(name.format(index).removesuffix(".weight"))) if name else None
        if lora is None or not entry.can_be_packed or (lora.is_embedding and entry.gguf != EMBEDDING):
            stack.append(None)
            continue
        wanted = (entry.shape[-1], rows) if lora.is_embedding else (rows, entry.shape[-1])
        if (lora.b.shape[0], lora.a.shape[1]) != wanted:
            raise CheckpointError(f"the adapter is for another model: {lora.a} and {lora.b} do not make {list(wanted)}")
        del loras[common_name(lora.module)]
        stack.append((lora.a.read().float(), lora.b.read().float() * lora.scale))
    return stack


def _adapted(entry: Entry, loras: dict[str, Lora], names: Container[str] | None) -> Iterator[tuple[str, Shape, Stack]]:
    """Each matrix of the base's file that the adapter changes. `names` are that file's, if it is known."""
    found = []
    if isinstance(entry, Tensor):
        stack = _take(loras, entry.name, entry, entry.shape[entry.is_stack])
        found = [(entry.gguf, entry.shape, [pair and _in_file_order(pair, entry) for pair in stack])]
    elif isinstance(entry, Fused):
        stacks = _parts(entry, loras)
        found = [(part.gguf, part.shape, stack) for part, stack in zip(entry.parts, stacks, strict=True)]
        if (entry.gguf and entry.in_model and entry.in_file) if names is None else entry.gguf in names:
            found = [(entry.gguf, entry.shape, [_joined(pairs, entry) for pairs in zip(*stacks, strict=True)])]
    return ((name, shape, stack) for name, shape, stack in found if any(stack))


def _parts(entry: Fused, loras: dict[str, Lora]) -> list[Stack]:
    wholes = _take(loras, entry.name, entry.parts[0], sum(entry.part_rows))
    rows = views.row_numbers(entry.order, sum(entry.part_rows), to_gguf=True).tolist() if any(wholes) else []
    stacks = []
    for position, part in enumerate(entry.parts):
        own = _take(loras, part.name, part, entry.part_rows[position])
        cut = [whole and (whole[0], whole[1][rows].split(entry.part_rows)[position]) for whole in wholes]
        pairs = [of_whole or of_part for of_whole, of_part in zip(cut, own, strict=True)]
        stacks.append([pair and _in_file_order(pair, part) for pair in pairs])
    return stacks


def _joined(pairs: Sequence[Pair | None], entry: Fused) -> Pair | None:
    adapted = {position: pair for position, pair in enumerate(pairs) if pair}
    return joined_pair(adapted, entry, alpha=0) if adapted else None


def _in_file_order(pair: Pair, entry: Tensor) -> Pair:
    a, b = pair
    for transform in reversed(entry.via):
        if isinstance(transform, RowOrder):
            b = b[views.row_numbers(transform, len(b), to_gguf=True).tolist()]
        elif isinstance(transform, Columns):
            a = a[:, views.row_numbers(transform.order, a.shape[1], to_gguf=True).tolist()]
    return a, b


def _planned(name: str, shape: Shape, stack: Stack) -> list[Planned]:
    """Experts share a rank, so the others are filled up with zeros."""
    first = next(pair for pair in stack if pair)
    rank = max(len(pair[0]) for pair in stack if pair)
    pairs = [pair or (first[0][:0], first[1][:, :0]) for pair in stack]
    a = torch.stack([functional.pad(a, (0, 0, 0, rank - len(a))) for a, _ in pairs])
    b = torch.stack([functional.pad(b, (0, rank - b.shape[1])) for _, b in pairs])
    if len(shape) == 2:
        a, b = a[0].T if name == EMBEDDING else a[0], b[0]
    halves = {f"{name}.lora_a": a, f"{name}.lora_b": b}
    return [
        Planned(key, tuple(half.shape), [views.Typed("float32", MemoryTensor.of(key, half))], [])
        for key, half in halves.items()
    ]
