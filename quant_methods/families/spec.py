"""What an entry of the family table is made of. Each piece works in both directions, from GGUF and to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from quant_methods.families.transforms import Indices, RowOrder, Transform, ValueTransform

Config = dict[str, Any]  # as in config.json
Keys = dict[str, Any]  # GGUF metadata, without the architecture's name. A name ending in .weight is a vector of floats.
Shape = tuple[int, ...]

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def without(config: Config, *names: str) -> Config:
    return {name: value for name, value in config.items() if name not in names}


class File(Protocol):
    """A GGUF model's header. Keys are named without the architecture. A getter with no default needs its key."""

    layers: int  # without the blocks that predict further tokens

    def has_key(self, key: str) -> bool: ...
    def integer(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = 2**31 - 1) -> int: ...
    def number(self, key: str, default: float | None = None) -> float: ...
    def flag(self, key: str, default: bool) -> bool: ...
    def text(self, key: str, default: str | None = None) -> str: ...
    def texts(self, key: str) -> list[str]: ...
    def integers(self, key: str, length: int) -> list[int]: ...
    def floats(self, key: str) -> list[float]: ...
    def is_array(self, key: str) -> bool: ...
    def per_layer(self, key: str, default: int | None = None, *, may_be_longer: bool = False) -> list[int]: ...
    def has_tensor(self, name: str) -> bool: ...
    def first_block_with(self, name: str) -> int | None: ...
    def shape(self, name: str) -> Shape: ...
    def factors(self, name: str, length: int) -> list[float]: ...
    def error(self, key: str, cause: str) -> Exception: ...
    def fault(self, cause: str) -> Exception: ...


class Setting(Protocol):
    """A part of the config, and the keys that hold it. `read` also sees what earlier settings have read."""

    def read(self, file: File, config: Config) -> Config: ...
    def write(self, config: Config) -> Keys: ...


@dataclass(frozen=True)
class Tensor:
    gguf: str
    name: str  # in transformers. A stack of experts has `{}` for the number. Empty if only a fused one is held.
    shape: Shape  # in the file, slowest axis first
    via: Sequence[Transform] = ()  # in the order of reading
    optional: bool = False
    expands: bool = False  # llama-quantize packs it, but the model holds a bare parameter, which must be dense

    @property
    def is_stack(self) -> bool:
        return "{}" in self.name

    @property
    def can_be_packed(self) -> bool:
        """Whether it is the weight of a module, or a part of one, and its values stay as they are."""
        is_matrix = len(self.shape) == 2 + self.is_stack and (self.name or self.gguf).endswith(".weight")
        return (
            is_matrix and not self.expands and not any(isinstance(transform, ValueTransform) for transform in self.via)
        )

    @property
    def holds_integers(self) -> bool:
        return any(isinstance(transform, Indices) for transform in self.via)

    def within(self, block: str, layer: str) -> Tensor:
        return replace(self, gguf=block + self.gguf, name=self.name and layer + self.name)


@dataclass(frozen=True)
class Fused:
    """Tensors whose rows the file, transformers or both may hold as one."""

    parts: Sequence[Tensor]
    gguf: str = ""  # the file's name for the whole, which some files have in place of the parts
    name: str = ""  # transformers' name for the whole
    in_model: bool = False  # the model holds the whole. Otherwise `name` is only a way to store the parts.
    in_file: bool = True  # False if new files hold the parts
    order: RowOrder | None = None  # of the whole's rows, if they are not the parts one after another
    via: Sequence[Transform] = ()  # applied to the whole

    @property
    def part_rows(self) -> list[int]:
        return [part.shape[part.is_stack] for part in self.parts]

    @property
    def shape(self) -> Shape:
        """Of the whole, in a file that has it."""
        first = self.parts[0]
        return (*first.shape[: first.is_stack], sum(self.part_rows), *first.shape[first.is_stack + 1 :])

    def within(self, block: str, layer: str) -> Fused:
        parts = [part.within(block, layer) for part in self.parts]
        return replace(self, parts=parts, gguf=self.gguf and block + self.gguf, name=self.name and layer + self.name)


@dataclass(frozen=True)
class LatentHeads:
    """Latent attention's `kv_b_proj`, which the file cuts into each head's keys, transposed, and its values."""

    keys: Tensor  # [heads, rank, key size]
    values: Tensor  # [heads, value size, rank]
    module: str

    def within(self, block: str, layer: str) -> LatentHeads:
        return LatentHeads(self.keys.within(block, layer), self.values.within(block, layer), layer + self.module)


@dataclass(frozen=True)
class Unused:
    """A tensor that some files hold, and that changes no result."""

    gguf: str
    shape: Shape = ()  # set if llama.cpp insists on the tensor. It is then written as zeros.

    def within(self, block: str, layer: str) -> Unused:
        return replace(self, gguf=block + self.gguf)


Entry = Tensor | Fused | LatentHeads | Unused
Entries = list[Entry]


@dataclass(frozen=True)
class Family:
    """One GGUF architecture as one model type of transformers.

    Settings and tensors use Llama's names for sizes, and `num_experts`. `renames` gives the model type's own.
    """

    gguf: str
    model_type: str
    model_class: str
    keys: Sequence[Setting]
    tensors: Callable[[Config], Entries]
    renames: dict[str, str] = field(default_factory=dict)
    # Where families share an architecture or a model type, one whose test passes comes before one without a test.
    if_file: Callable[[File], bool] | None = None
    if_config: Callable[[Config], bool] | None = None
    unused: tuple[str, ...] = ()  # how the names of keys and tensors start that change no result
    # Parameters of one number each, which the file keeps in a key with an item for each layer: by the whole name of
    # the key, their name with `{}` for the layer, and their shape.
    in_keys: dict[str, tuple[str, Shape]] = field(default_factory=dict)
    ignores_lora: tuple[str, ...] = ()  # stems of the matrices that llama.cpp multiplies without adapters
    # Turns a config from transformers, under the common names, into the equivalent one that reading would give.
    # It may be applied to its own result.
    simplified: Callable[[Config], Config] = lambda config: config
    # The first release of transformers that computes a file with this config rightly, if older supported ones do not.
    needs_transformers: Callable[[Config], str | None] = lambda config: None
    # If set, safetensors checkpoints whose config states these sizes are compared with `tensors` too.
    checks_safetensors_with: tuple[str, ...] | None = None

    def derive(self, gguf: str, model_type: str, model_class: str, **changes: Any) -> Family:
        """Another family with the same settings and tensors, but for `changes`."""
        own: dict[str, Any] = {"if_file": None, "if_config": None, "checks_safetensors_with": None}
        return replace(self, gguf=gguf, model_type=model_type, model_class=model_class, **own | changes)

    def alias(self, gguf: str, **changes: Any) -> Family:
        """Another architecture that this family's class computes. It is written back as this one."""
        return self.derive(gguf, self.model_type, self.model_class, if_config=lambda config: False, **changes)

    def with_own_names(self, config: Config) -> Config:
        return {self.renames.get(key, key): value for key, value in config.items()}

    def with_common_names(self, config: Config) -> Config:
        common = config | {key: config[own] for key, own in self.renames.items() if own in config}
        if "layer_types" in common:  # some classes save only this list
            common.setdefault("num_hidden_layers", len(common["layer_types"] or ()))
        # transformers saves the count under whichever of these its class prefers.
        counts = [config[key] for key in EXPERT_COUNTS if config.get(key)]
        return common | {"num_experts": counts[0]} if counts else common
