"""A GGUF file's key-value pairs, read with the type that the caller expects."""

from __future__ import annotations

import math
import reprlib
import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from quant_methods.checkpoint.remote import File
from quant_methods.errors import CheckpointError

LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class StringArray:
    """Length-prefixed strings as the file holds them. A vocabulary is decoded only by those who need it."""

    count: int
    data: bytes = field(repr=False)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        data, end = self.data, 0
        for _ in range(self.count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(data, end)[0]
            yield data[start:end].decode(errors="replace")

    def find(self, texts: Iterable[str]) -> dict[int, str]:
        """Where these texts are. It decodes nothing, which would take most of `qx inspect`'s time."""
        wanted = {text.encode(): text for text in texts}
        data, end, read_length = self.data, 0, LENGTH.unpack_from
        found = {}
        for index in range(self.count):
            start = end + 8
            end = start + read_length(data, end)[0]
            if data[start:end] in wanted:
                found[index] = wanted[data[start:end]]
        return found


class Metadata(Mapping[str, Any]):
    """Values are int, float, bool, str, `array.array` or `StringArray`.

    A typed getter raises if the key is absent and there is no default, and notes the key in `consulted`.
    """

    def __init__(self, path: File, values: dict[str, Any]) -> None:
        self.path = path
        self.consulted: set[str] = set()
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
        value = self._typed(key, default, (int,), "an integer")
        if key in self and not minimum <= value <= maximum:
            raise self.error(key, f"must lie between {minimum} and {maximum}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._typed(key, default, (int, float), "a number")
        if not math.isfinite(value) or value < 0:
            raise self.error(key, "must be finite and not negative")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return self._typed(key, default, (bool,), "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, default, (str,), "a string")

    def strings(self, key: str) -> StringArray:
        return self._typed(key, None, (StringArray,), "an array of strings")

    def numbers(self, key: str, length: int) -> array:
        values = self._typed(key, None, (array,), "an array of numbers")
        if len(values) != length:
            raise CheckpointError(f"{self.path}: {key} has {len(values)} items, but must have {length}")
        return values

    def error(self, key: str, cause: str) -> CheckpointError:
        value = f"is {reprlib.repr(self[key])}" if key in self else "is absent"
        return CheckpointError(f"{self.path}: {key} {value}, but {cause}")

    def _typed(self, key: str, default: object, kinds: tuple[type, ...], description: str) -> Any:
        self.consulted.add(key)
        value = self.get(key, default)
        if type(value) not in kinds:
            raise self.error(key, f"must be {description}")
        return value
