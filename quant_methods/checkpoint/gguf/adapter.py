"""A llama.cpp LoRA file as a PEFT adapter.

For a weight of [out, in] the file holds `<weight>.lora_a` [rank, in] and `<weight>.lora_b` [out, rank], with a leading
axis for stacked experts. An embedding of [tokens, width] has `lora_a` [tokens, rank] and `lora_b` [width, rank].
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quant_methods.checkpoint.gguf import views
from quant_methods.checkpoint.gguf.config import read_architecture
from quant_methods.checkpoint.gguf.header import Header, TensorInfo, read_header
from quant_methods.errors import CheckpointError
from quant_methods.families.names import common_name, is_expert
from quant_methods.families.projectors import projector_of_config
from quant_methods.families.spec import Entries, Entry, Fused, Shape, Tensor
from quant_methods.families.storage import storage_of
from quant_methods.families.table import families, require_family
from quant_methods.families.transforms import Columns, RowOrder

if TYPE_CHECKING:
    import torch

Pair = tuple["torch.Tensor", "torch.Tensor"]  # A and B

EMBEDDINGS = ("token_embd.weight", "position_embd.weight")


def read_gguf_adapter(
    path: str | Path, base_config: dict[str, Any], modules: Iterable[str] = ()
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """What adapter_config.json and adapter_model.safetensors would hold, given the base model's config.json.

    `modules` are the loaded model's, which may have other names for an expert's projections than the family table.
    """
    spellings = {common_name(module): module for module in modules if is_expert(module)}
    header = read_header(path)
    projector = projector_of_config(base_config)
    base_config = projector.text_config(base_config) if projector else base_config
    family = require_family(base_config)
    _check_kind(header, family.gguf)
    entries = family.tensors(family.with_common_names(base_config))
    _check_names(header, entries)
    alpha = header.metadata.number("adapter.lora.alpha", 0)  # 0 stands for a scale of 1

    tensors: dict[str, torch.Tensor] = {}
    ranks: dict[str, int] = {}
    for entry in entries:
        for own_name, a, b in _read_entry(header, entry, alpha):
            module = projector.module_name(own_name) if projector else own_name
            module = spellings.get(common_name(module), module)
            ranks[module] = b.shape[1]
            is_embedding = isinstance(entry, Tensor) and entry.gguf in EMBEDDINGS
            names = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
            for name, half in zip(names, (a, b), strict=True):
                tensors[f"base_model.model.{module}.{name}"] = half.contiguous().clone()  # parts may share their A

    rank = Counter(ranks.values()).most_common(1)[0][0]
    other_ranks = {module: other for module, other in ranks.items() if other != rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if family.model_class.endswith(("CausalLM", "LMHeadModel")) else None,
        "r": rank,
        "lora_alpha": (int(alpha) if alpha.is_integer() else alpha) or rank,
        "rank_pattern": other_ranks,
        "alpha_pattern": {} if alpha else dict(other_ranks),
        "target_modules": list(ranks),
        "bias": "none",
        "fan_in_fan_out": storage_of(base_config).conv1d,
        "inference_mode": True,
    }
    return config, tensors


def _check_kind(header: Header, base_architecture: str) -> None:
    metadata = header.metadata
    # A model type may stand for several architectures that compute the same.
    model_types = {family.model_type for family in families() if family.gguf == base_architecture}
    architectures = {family.gguf for family in families() if family.model_type in model_types}
    if read_architecture(header, "adapter") not in architectures:
        raise metadata.error("general.architecture", f"the base model's is {base_architecture!r}")
    if metadata.text("adapter.type") != "lora":
        raise metadata.error("adapter.type", "qx reads only lora")
    if "adapter.alora.invocation_tokens" in metadata:
        raise CheckpointError(f"{header.path} is an activated LoRA (adapter.alora.*), which qx does not read")
    if not header.tensors:
        raise CheckpointError(f"{header.path} has no tensors")


def _check_names(header: Header, entries: Entries) -> None:
    matrices = {entry.gguf for entry in entries if isinstance(entry, Tensor) and entry.can_be_packed}
    for entry in entries:
        if isinstance(entry, Fused) and entry.parts[0].can_be_packed:
            is_whole = f"{entry.gguf}.lora_a" in header.tensors
            matrices |= {entry.gguf} if is_whole else {part.gguf for part in entry.parts}
    for name in header.tensors:
        stem, _, half = name.partition(".weight.")
        if half not in ("lora_a", "lora_b"):
            raise CheckpointError(f"{header.path} has the tensor {name}, which is not half of a LoRA pair")
        if f"{stem}.weight" not in matrices:
            raise CheckpointError(f"{header.path} has the tensor {name}, but the base model has no matrix {stem}")


def _read_entry(header: Header, entry: Entry, alpha: float) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each module with its A and B as PEFT holds them."""
    if isinstance(entry, Tensor):
        for index, pair in enumerate(_read_pairs(header, entry.gguf, entry.shape)):
            yield _module(entry.name, index), *_in_model_order(pair, entry)
    elif isinstance(entry, Fused):
        stacks = _read_parts(header, entry)
        for index in range(max(map(len, stacks))):
            pairs = {
                position: _in_model_order(stack[index], part)
                for position, (stack, part) in enumerate(zip(stacks, entry.parts, strict=True))
                if stack
            }
            if entry.in_model:
                yield _module(entry.name, index), *joined_pair(pairs, entry, alpha)
            else:
                yield from ((_module(entry.parts[position].name, index), *pair) for position, pair in pairs.items())


def _module(name: str, expert: int) -> str:
    return name.format(expert).removesuffix(".weight")


def _read_parts(header: Header, entry: Fused) -> list[list[Pair]]:
    """The pairs of each part. Where the file adapts the whole, the parts share its A."""
    wholes = _read_pairs(header, entry.gguf, entry.shape)
    if not wholes:
        return [_read_pairs(header, part.gguf, part.shape) for part in entry.parts]
    rows = views.row_numbers(entry.order, sum(entry.part_rows), to_gguf=True).tolist()
    return [[(a, b[rows].split(entry.part_rows)[position]) for a, b in wholes] for position in range(len(entry.parts))]


def joined_pair(pairs: dict[int, Pair], entry: Fused, alpha: float) -> Pair:
    """One pair for the whole, from those of some parts. Different As go side by side, which adds up their ranks."""
    import torch

    inputs = list({id(a): a for a, _ in pairs.values()}.values())
    rank = sum(map(len, inputs))
    outputs = [inputs[0].new_zeros(rows, rank) for rows in entry.part_rows]
    for position, (a, b) in pairs.items():
        start = sum(map(len, inputs[: list(map(id, inputs)).index(id(a))]))
        outputs[position][:, start : start + len(a)] = b * (rank / len(a) if alpha else 1)  # the scale is alpha / rank
    return torch.cat(inputs), torch.cat(outputs)[views.row_numbers(entry.order, sum(entry.part_rows)).tolist()]


def _in_model_order(pair: Pair, entry: Tensor) -> Pair:
    a, b = pair
    for transform in entry.via:
        if isinstance(transform, RowOrder):
            b = b[transform.stored_rows(len(b))]
        elif isinstance(transform, Columns):
            a = a[:, transform.order.stored_rows(a.shape[1])]
    return (a, b) if entry.gguf not in EMBEDDINGS else (a.T, b)


def _read_pairs(header: Header, name: str, shape: Shape) -> list[Pair]:
    """A matrix's pair, or that of each expert. There is none if the file does not adapt it."""
    if not any(f"{name}.lora_{letter}" in header.tensors for letter in "ab"):
        return []
    a, b = (_half(header, f"{name}.lora_{letter}") for letter in "ab")
    *experts, rows, columns = shape
    rank = b.shape[-1]
    wanted = ((rows, rank), (columns, rank)) if name in EMBEDDINGS else ((rank, columns), (rows, rank))
    for half, half_shape in zip((a, b), wanted, strict=True):
        if half.shape != (*experts, *half_shape):
            raise CheckpointError(
                f"{header.path}: {half.name} has the shape {list(half.shape)}, "
                f"but the base model needs {[*experts, *half_shape]}"
            )
    pair = a.stored().read(), b.stored().read()
    return list(zip(*pair, strict=True)) if experts else [pair]


def _half(header: Header, name: str) -> TensorInfo:
    if (info := header.tensors.get(name)) is None:
        raise CheckpointError(f"{header.path} has no tensor {name}")
    if info.is_packed:
        raise CheckpointError(
            f"{header.path}: {name} is {info.type_name.upper()}; qx reads adapters written as F32, F16 or BF16"
        )
    return info
