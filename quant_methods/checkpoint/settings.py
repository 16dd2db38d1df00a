"""A checkpoint's quantization config: where writers put it, and how they spell it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.harmless_keys import HARMLESS_KEYS
from quant_methods.checkpoint.location import Location
from quant_methods.errors import CheckpointError

T = TypeVar("T")

# With the method that each implies when it names none.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
    "hf_quant_config.json": "modelopt",
}
KEY_SYNONYMS = {
    **dict.fromkeys(("w_bit", "wbits", "w_bits", "num_bits"), "bits"),
    **dict.fromkeys(("q_group_size", "groupsize"), "group_size"),
    **dict.fromkeys(("method", "quantization_method"), "quant_method"),
    "checkpoint_format": "format",
    "symmetric": "sym",
    "act_order": "desc_act",
}
METHOD_SYNONYMS = {
    **dict.fromkeys(("autoround", "intel/auto-round"), "auto-round"),
    **dict.fromkeys(("bitsandbytes-4bit", "bitsandbytes-8bit", "bnb"), "bitsandbytes"),
    **dict.fromkeys(("modelopt-fp4", "modelopt-fp8"), "modelopt"),
    "sparseml": "compressed-tensors",
    "exllamav3": "exl3",
}
# The keys that say how tensors are to be read. Two configs must agree on them.
DECISIVE_KEYS = (
    *("quant_method", "format", "format_version", "bits", "group_size", "sym", "zero_point", "desc_act", "dynamic"),
    *("rotation", "packing_format", "extra_config", "weight_block_size", "quant_algo", "config_groups", "mode"),
    *("weight_scale_semantics", "weight_scale_method", "expert_dtype"),
)
HINT_KEYS = ("is_marlin_format", "model_file_base_name", "provider")  # these often go stale, so the first config wins
_TYPE_NAMES = {int: "a whole number", bool: "true or false", str: "text", dict: "an object", list: "a list"}


class Settings:
    """A config object under canonical keys, with words in lower case and numbers and booleans parsed."""

    def __init__(self, written: Mapping[str, Any], source: str = "the quantization config") -> None:
        self.source = source
        self.values: dict[str, Any] = {}
        self.spellings: dict[str, str] = {}
        for spelling, value in written.items():
            key = spelling.strip().lower().replace("-", "_")
            self._add(KEY_SYNONYMS.get(key, key), spelling, value)
        if self.method == "awq" and "version" in self.values:  # to other writers it is their own release
            self._add("format", self.spellings["version"], self.values["version"])

    def _add(self, key: str, spelling: str, value: Any) -> None:
        value = value if key == "model_file_base_name" else _parsed(value)
        if key in ("quant_method", "format") and isinstance(value, str):
            value = value.rpartition(".")[2].replace("_", "-")  # an enum may be written as `Class.MEMBER`
            value = METHOD_SYNONYMS.get(value, value)
        if value is None or value == "" or value == {}:
            return
        if key in DECISIVE_KEYS and key in self.values and self.values[key] != value:
            earlier = f"{self.spellings[key]} is {self.values[key]!r}"
            raise CheckpointError(f"{self.source} contradicts itself: {earlier}, but {spelling} is {value!r}")
        self.values[key], self.spellings[key] = value, spelling

    @property
    def method(self) -> str:
        return self.get("quant_method", "")

    def get(self, key: str, default: T) -> T:
        """The value, which must be of the default's type."""
        value = self.values.get(key, default)
        kind = type(default)
        if kind is bool and value in (0, 1):
            value = bool(value)
        if type(value) is not kind:
            wanted = _TYPE_NAMES[kind]
            raise CheckpointError(f"{self.source}: {self.spellings[key]} is {value!r:.80}, but should be {wanted}")
        return value

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        """One of the choices; the first if the key is absent."""
        value = self.get(key, choices[0])
        if value not in choices:
            supported = ", ".join(filter(None, choices))
            raise CheckpointError(f"{self.source}: {self.spellings[key]} {value!r} is not supported, only {supported}")
        return value

    def block(self, key: str) -> tuple[int, int]:
        """Rows and columns."""
        value = self.values.get(key)
        match _parsed(value.split("x")) if isinstance(value, str) else value:
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
        raise CheckpointError(f"{self.source}: {key} is {value!r:.80}, but should be two positive whole numbers")

    def section(self, key: str) -> Settings:
        return Settings(self.get(key, {}), f"{key} in {self.source}")

    def sections(self, key: str) -> dict[str, Settings]:
        """An object of objects, whose own keys stay as written."""
        found = {}
        entries: dict[str, Any] = self.get(key, {})
        for name, entry in entries.items():
            if not isinstance(entry, dict | None):
                raise CheckpointError(f"{self.source}: the entry {name!r} of {key} is not an object")
            found[name] = Settings(entry or {}, f"the entry {name!r} of {key}")
        return found

    def updated(self, overrides: Settings) -> Settings:
        merged = Settings({}, self.source)
        merged.values = self.values | overrides.values
        merged.spellings = self.spellings | overrides.spellings
        return merged


def _parsed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [item if isinstance(item, str) and not item.strip().isdecimal() else _parsed(item) for item in value]
    if isinstance(value, str):
        value = value.strip().lower()
        if not re.fullmatch(r"[-+]?\d{1,18}(\.\d{1,18})?", value):
            return {"true": True, "false": False, "none": None, "null": None}.get(value, value)
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_quantization(location: Location, config: dict[str, Any]) -> dict[str, Any]:
    """The first config found, as written, with any key that only a later one has and that may matter."""
    merged: dict[str, Any] = {}
    implied_method = None
    known: dict[str, Settings] = {}  # by key, the config that gave it first
    for source, written, method in _configs(location, config):
        settings = Settings(written, source)
        merged = merged or dict(written)
        implied_method = implied_method or method
        for key in filter(_may_matter, settings.values):
            first = known.setdefault(key, settings)
            if first is settings:
                merged[settings.spellings[key]] = written[settings.spellings[key]]
            elif key in DECISIVE_KEYS and _comparable(first.values[key]) != _comparable(settings.values[key]):
                said = [
                    f"{one.source} says {one.spellings[key]} is {one.values[key]!r:.200}" for one in (first, settings)
                ]
                raise CheckpointError(f"{location} has two configs that disagree: {said[0]}, but {said[1]}")
        if settings.method == "exl3":  # its tensors say everything, and its side file is large and often stale
            break
    if merged and "quant_method" not in known:
        merged["quant_method"] = _unnamed_method(Settings(merged), implied_method, location)
    return merged


def _may_matter(key: str) -> bool:
    return key in DECISIVE_KEYS or key in HINT_KEYS or key not in HARMLESS_KEYS


def _comparable(value: Any) -> Any:
    return {key: _comparable(item) for key, item in value.items()} if isinstance(value, dict) else _parsed(value)


def _configs(location: Location, config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str | None]]:
    text_config = config.get("text_config")
    for source, holder in ("config.json", config), ("text_config in config.json", text_config):
        if not isinstance(holder, dict):
            continue
        for key, written in holder.items():
            if key.strip().lower() in ("quantization_config", "compression_config") and written:
                if not isinstance(written, dict):
                    raise CheckpointError(f"{location}: {key} in {source} is not an object")
                yield source, written, None
                inner = written.get("quantization")
                if isinstance(inner, dict):  # as in ModelOpt's side file
                    yield f"quantization in {source}", inner, None
    written = config.get("quantization")
    if isinstance(written, dict) and {"bits", "group_size"} <= written.keys():
        yield "quantization in config.json", written, "mlx"
    for name, method in SIDE_FILES.items():
        path = location.find(name)
        written = read_json(path) if path else None
        if written:
            inner = written.get("quantization") or written.get("quantization_config")
            yield name, inner if isinstance(inner, dict) else written, method


def _unnamed_method(settings: Settings, implied: str | None, location: Location) -> str:
    if "quant_algo" in settings.values:
        return "modelopt"
    if "config_groups" in settings.values:
        return "compressed-tensors"
    if settings.values.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if str(settings.values.get("version", settings.values.get("format"))).startswith(("gem", "llm")):
        return "awq"
    if "desc_act" in settings.values:
        return "gptq"
    if implied is None:
        raise CheckpointError(f"{location}: the quantization config has no quant_method")
    return implied
