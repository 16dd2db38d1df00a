"""Plans a model's GGUF file, and writes it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.gguf.config import GgufFile, read_config
from quant_methods.checkpoint.gguf.header import Header
from quant_methods.checkpoint.gguf.key_parameters import take_key_parameters
from quant_methods.checkpoint.gguf.metadata import Metadata
from quant_methods.checkpoint.gguf.reading import read_tensors
from quant_methods.checkpoint.gguf.writing.container import Outgoing, write_container
from quant_methods.checkpoint.gguf.writing.planned import Planned, vector
from quant_methods.checkpoint.gguf.writing.settings import check_round_trip, model_metadata, simplified
from quant_methods.checkpoint.gguf.writing.tensors import plan_tensors
from quant_methods.checkpoint.gguf.writing.tokenizer import generation_metadata, tokenizer_metadata
from quant_methods.checkpoint.location import Location
from quant_methods.errors import CheckpointError
from quant_methods.families.spec import Config, Keys
from quant_methods.families.table import require_family


@dataclass
class Plan:
    """All that a file will hold. No weight has been read."""

    metadata: Keys
    tensors: list[Planned]
    vectors: dict[str, list[float]] = field(default_factory=dict)  # parts of the config that GGUF keeps in tensors
    config: Config = field(default_factory=dict)  # what a reader will make of it

    def outgoing(self, encode: Callable[[Planned], Outgoing] = Planned.unchanged) -> list[Outgoing]:
        tensors = [part for tensor in self.tensors for part in (encode(tensor), *tensor.sidecars())]
        return [*tensors, *(vector(name, values) for name, values in self.vectors.items())]


class _PlannedFile(GgufFile):
    """Reads a plan as if it had been written."""

    def __init__(self, plan: Plan, path: Path) -> None:
        self._vectors = plan.vectors
        tensors = {info.name: info for info, _ in plan.outgoing()}
        super().__init__(Header(path, Metadata(path, plan.metadata), tensors), plan.metadata["general.architecture"])

    def factors(self, name: str, length: int) -> list[float]:
        self.read_tensors.add(self.info(name).name)
        return self._vectors[name]

    def texts(self, key: str) -> list[str]:
        self.metadata.consulted.add(self._key(key))
        return self.metadata[self._key(key)]


def plan_gguf(checkpoint: Checkpoint, location: Location | None = None, like: Container[str] | None = None) -> Plan:
    """`checkpoint` has the names that opening a GGUF file gives, and may be packed or dense.

    `location` is where the tokenizer is saved. Without one the file has no vocabulary, and takes token ids only.
    `like` holds the tensor names of a file whose fused tensors are to be fused here too.
    """
    family = require_family(checkpoint.config)
    try:
        given = simplified(family, checkpoint.config)
        config = family.with_common_names(given)
        entries = family.tensors(config)
        metadata, vectors = model_metadata(family, config)
    except KeyError as error:
        raise CheckpointError(f"config.json lacks {error}, which a GGUF file needs") from None
    tensors = dict(checkpoint.tensors)
    metadata |= take_key_parameters(tensors, family, config["num_hidden_layers"])
    plan = Plan(metadata, plan_tensors(tensors, entries, like), vectors)

    file = _PlannedFile(plan, Path("the GGUF file"))
    family, reread = read_config(file)
    plan.config = family.with_own_names(reread)
    check_round_trip(given, plan.config)
    read_tensors(file, family.tensors(reread), family.unused, family.model_class)  # names any that is missing

    metadata |= tokenizer_metadata(location, config["vocab_size"]) if location else {"tokenizer.ggml.model": "none"}
    metadata |= generation_metadata(checkpoint.generation_config, metadata)
    return plan


def write_plan(plan: Plan, out: Path, encode: Callable[[Planned], Outgoing] = Planned.unchanged) -> None:
    """The file appears whole or not at all."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".qx-") as stage:
        with Path(stage, out.name).open("wb") as file:
            write_container(file, plan.metadata, plan.outgoing(encode))
        Path(stage, out.name).replace(out)
