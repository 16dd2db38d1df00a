"""A GGUF model's metadata as the config.json of the same model in transformers."""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Sequence

from quant_methods.checkpoint.contents import MAX_LAYERS
from quant_methods.checkpoint.gguf.header import Header, TensorInfo
from quant_methods.errors import CheckpointError
from quant_methods.families.spec import Config, Family, Setting, Shape
from quant_methods.families.table import architectures, family_of_file

# Keys under the architecture's name that change no logit where a family does not read them: whatever their value...
IRRELEVANT_KEYS = (
    *("vocab_size", "rope.scaling.finetuned", "pooling_type", "classifier.output_labels"),
    *("attention.layer_norm_epsilon", "use_parallel_residual"),
)
# ...or at the values listed.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_scale": (1,),
    "leading_dense_block_count": (0,),
    "rope.scaling.yarn_ext_factor": (1,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
# llama.cpp rotates activations to match the weights of a file that has these.
ROTATION_PREFIX = "prism."
BLOCK = re.compile(r"blk\.(\d{1,9})\.")


class GgufFile:
    """A header as the family table reads it: see `families.spec.File`. It notes what has been read."""

    def __init__(self, header: Header, architecture: str, block_count: str = "block_count") -> None:
        self.header = header
        self.metadata = header.metadata
        self.architecture = architecture
        self.read_tensors: set[str] = set()
        self.blocks = self.metadata.integer(self._key(block_count), maximum=MAX_LAYERS)
        # transformers has no place for the last blocks, which predict further tokens.
        self.layers = self.blocks - self.integer("nextn_predict_layers", 0, minimum=0, maximum=self.blocks - 1)

    def has_key(self, key: str) -> bool:
        return self._key(key) in self.metadata

    def is_array(self, key: str) -> bool:
        return isinstance(self.metadata.get(self._key(key)), array)

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
        """llama.cpp also takes a value for each layer. They must then be equal."""
        if not self.is_array(key):
            return self.metadata.integer(self._key(key), default, minimum=minimum, maximum=maximum)
        values = set(self.per_layer(key))
        if len(values) > 1 or not minimum <= min(values) <= maximum:
            raise self.error(key, f"must be an integer between {minimum} and {maximum}, the same in every layer")
        return values.pop()

    def number(self, key: str, default: float | None = None) -> float:
        return self.metadata.number(self._key(key), default)

    def flag(self, key: str, default: bool) -> bool:
        return self.metadata.flag(self._key(key), default)

    def text(self, key: str, default: str | None = None) -> str:
        return self.metadata.text(self._key(key), default)

    def texts(self, key: str) -> list[str]:
        return list(self.metadata.strings(self._key(key)))

    def integers(self, key: str, length: int) -> list[int]:
        values = self.metadata.numbers(self._key(key), length).tolist()
        if not all(type(value) is int and 0 <= value < 2**31 for value in values):
            raise self.error(key, "must hold integers that are not negative")
        return values

    def floats(self, key: str) -> list[float]:
        """A number for each layer."""
        return self.metadata.numbers(self._key(key), self._array_length(key)).tolist()[: self.layers]

    def per_layer(self, key: str, default: int | None = None, *, may_be_longer: bool = False) -> list[int]:
        if not self.is_array(key):
            return [self.integer(key, default, minimum=0)] * self.layers
        length = max(len(self.metadata[self._key(key)]), self.layers) if may_be_longer else self._array_length(key)
        return self.integers(key, length)[: self.layers]

    def _array_length(self, key: str) -> int:
        """An array may leave out the blocks that predict further tokens."""
        covers_layers = self.is_array(key) and len(self.metadata[self._key(key)]) == self.layers
        return self.layers if covers_layers else self.blocks

    def has_tensor(self, name: str) -> bool:
        return name in self.header.tensors

    def first_block_with(self, name: str) -> int | None:
        return next((index for index in range(self.layers) if self.has_tensor(f"blk.{index}.{name}")), None)

    def info(self, name: str) -> TensorInfo:
        if name not in self.header.tensors:
            raise CheckpointError(f"{self.header.path} has no tensor {name}")
        return self.header.tensors[name]

    def shape(self, name: str) -> Shape:
        return self.info(name).shape

    def factors(self, name: str, length: int) -> list[float]:
        """A small tensor that belongs in the config."""
        info = self.info(name)
        if (info.type_name, info.shape) != ("float32", (length,)):
            raise self.fault(f"{name} is {info.type_name} {list(info.shape)}, but must be float32 [{length}]")
        with info.path.open("rb") as file:  # not through the tensor, which would import NumPy
            file.seek(info.offset)
            factors = array("f", file.read(info.nbytes)).tolist()
        if not all(0 < factor < math.inf for factor in factors):
            raise self.fault(f"{name} holds a value that is not finite and positive")
        self.read_tensors.add(name)
        return factors

    def is_skipped(self, tensor: str) -> bool:
        """Whether a tensor has its place, or lies in a block that predicts further tokens."""
        block = BLOCK.match(tensor)
        return tensor in self.read_tensors or (block is not None and self.layers <= int(block[1]) < self.blocks)

    def error(self, key: str, cause: str) -> CheckpointError:
        return self.metadata.error(self._key(key), cause)

    def fault(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.header.path}: {cause}")

    def read_settings(self, settings: Sequence[Setting], config: Config) -> Config:
        for setting in settings:
            config = config | setting.read(self, config)
        return config

    def refuse_unread_keys(self, unused: tuple[str, ...]) -> None:
        """`unused` is how the names start of those that are known to change no result."""
        for key, value in self.metadata.items():
            if key in self.metadata.consulted or not key.startswith((self._key(""), ROTATION_PREFIX)):
                continue
            name = key.removeprefix(self._key(""))
            if not (name in IRRELEVANT_KEYS or name.startswith(unused) or value in NEUTRAL_VALUES.get(name, ())):
                raise self.metadata.error(key, "qx does not apply this setting, and it may change the model's output")

    def _key(self, name: str) -> str:
        return f"{self.architecture}.{name}"


def read_config(file: GgufFile) -> tuple[Family, Config]:
    """The family, and all of its config but the token ids, under the table's common names."""
    family = family_of_file(file.architecture, file)
    config = {"architectures": [family.model_class], "dtype": "bfloat16", "model_type": family.model_type}
    config = file.read_settings(family.keys, config)
    # A model that has experts after all is refused for their tensors.
    file.refuse_unread_keys(family.unused if config.get("num_experts") else (*family.unused, "expert_"))
    return family, config


def read_architecture(header: Header, kind: str = "model") -> str:
    """llama.cpp's name for the architecture of a file of this `general.type`."""
    architecture = header.metadata.text("general.architecture")
    found = header.metadata.text("general.type", "model")
    if architecture == "clip" or found in ("mmproj", "clip-vision", "projector"):
        raise CheckpointError(f"{header.path} is a multimodal projector: name the language model's GGUF file")
    if found != kind:
        raise CheckpointError(f"{header.path} is not a GGUF {kind}: its general.type is {found[:80]!r}")
    if architecture not in architectures():
        raise CheckpointError(
            f"{header.path} has the architecture {architecture[:80]!r}, which qx has not been tested on. "
            f"It reads GGUF files of {', '.join(architectures())}"
        )
    return architecture
