"""A llama.cpp LoRA file as a PEFT adapter.

For a weight of [out, in] the file holds `<weight>.lora_a` [rank, in] and `<weight>.lora_b` [out, rank], with a leading
axis for stacked experts. An embedding of [tokens, width] has `lora_a` [tokens, rank] and `lora_b` [width, rank].
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quant_methods.checkpoint.gguf import views
from quant_methods.checkpoint.gguf.config import read_architecture
from quant_methods.checkpoint.gguf.header import Header, TensorInfo, read_header
from quant_methods.checkpoint.gguf.slots import ARCHITECTURES, Slot, model_slots
from quant_methods.checkpoint.tensors import transposed
from quant_methods.errors import CheckpointError

if TYPE_CHECKING:
    import torch

EMBEDDINGS = ("token_embd", "position_embd")


def read_gguf_adapter(path: str | Path, base_config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """What adapter_config.json and adapter_model.safetensors would hold, given the base model's config.json."""
    header = read_header(path)
    slots = model_slots(base_config)
    _check_kind(header, ARCHITECTURES[base_config["model_type"]])
    tensors: dict[str, torch.Tensor] = {}
    ranks: dict[str, int] = {}
    for stem in _adapted_stems(header, slots):
        for module, a, b in _read_pairs(header, stem, slots[stem]):
            ranks[module] = b.shape[1]
            names = (
                ("lora_embedding_A", "lora_embedding_B") if stem in EMBEDDINGS else ("lora_A.weight", "lora_B.weight")
            )
            tensors |= {f"base_model.model.{module}.{name}": half for name, half in zip(names, (a, b), strict=True)}

    rank = Counter(ranks.values()).most_common(1)[0][0]
    other_ranks = {module: other for module, other in ranks.items() if other != rank}
    alpha = header.metadata.number("adapter.lora.alpha", 0)  # 0 stands for a scale of 1
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": (int(alpha) if alpha.is_integer() else alpha) or rank,
        "rank_pattern": other_ranks,
        "alpha_pattern": {} if alpha else dict(other_ranks),
        "target_modules": list(ranks),
        "bias": "none",
        "fan_in_fan_out": base_config["model_type"] == "gpt2",
        "inference_mode": True,
    }
    return config, tensors


def _check_kind(header: Header, base_architecture: str) -> None:
    metadata = header.metadata
    if read_architecture(header, "adapter") != base_architecture:
        raise metadata.error("general.architecture", f"the base model's is {base_architecture!r}")
    if metadata.text("adapter.type") != "lora":
        raise metadata.error("adapter.type", "qx reads only lora")
    if "adapter.alora.invocation_tokens" in metadata:
        raise CheckpointError(f"{header.path} is an activated LoRA (adapter.alora.*), which qx does not read")
    if not header.tensors:
        raise CheckpointError(f"{header.path} has no tensors")


def _adapted_stems(header: Header, slots: dict[str, Slot]) -> list[str]:
    stems = []
    for name in header.tensors:
        stem, _, half = name.partition(".weight.")
        if half not in ("lora_a", "lora_b"):
            raise CheckpointError(f"{header.path} has the tensor {name}, which is not half of a LoRA pair")
        if stem not in slots or len(slots[stem].shape) == 1:
            raise CheckpointError(f"{header.path} has the tensor {name}, but the base model has no matrix {stem}")
        stems.append(stem)
    return list(dict.fromkeys(stems))


def _read_pairs(header: Header, stem: str, slot: Slot) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each module with its A and B as PEFT holds them."""
    a, b = (_half(header, f"{stem}.weight.lora_{letter}") for letter in "ab")
    *experts, rows, columns = slot.shape
    rank = b.shape[-1]
    wanted = ((rows, rank), (columns, rank)) if stem in EMBEDDINGS else ((rank, columns), (rows, rank))
    for half, shape in zip((a, b), wanted, strict=True):
        if half.shape != (*experts, *shape):
            raise CheckpointError(
                f"{header.path}: {half.name} has the shape {list(half.shape)}, "
                f"but the base model needs {[*experts, *shape]}"
            )
    if stem in EMBEDDINGS:
        yield slot.module, transposed(a.stored()).read(), b.stored().read()
    elif experts:
        for index, (expert_a, expert_b) in enumerate(zip(a.stored().read(), b.stored().read(), strict=True)):
            yield slot.module.format(index), expert_a.clone(), expert_b.clone()
    else:
        yield slot.module, a.stored().read(), views.deinterleaved(b.stored(), *slot.interleaved).read()


def _half(header: Header, name: str) -> TensorInfo:
    if (info := header.tensors.get(name)) is None:
        raise CheckpointError(f"{header.path} has no tensor {name}")
    if info.is_packed:
        raise CheckpointError(
            f"{header.path}: {name} is {info.type_name.upper()}; qx reads adapters written as F32, F16 or BF16"
        )
    return info
