"""Settings that differ from module to module, chosen by a stranger's regular expressions."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

import regex

from quant_methods.checkpoint.settings import Settings
from quant_methods.errors import CheckpointError

MAX_SECONDS_A_MATCH = 1.0
MAX_SECONDS_IN_ALL = 20.0
MAX_PATTERN_SIZE = 2_000_000  # of all together: characters, times every counted repeat, which compiling unrolls


class Overrides:
    """The first pattern that matches the start of a module's name wins."""

    def __init__(self, base: Settings, by_pattern: Mapping[str, Settings], key: str) -> None:
        self.base, self.key, self.size = base, key, 0.0
        self.deadline = time.process_time() + MAX_SECONDS_IN_ALL
        self.rules = [(self._compile(pattern), base.updated(settings)) for pattern, settings in by_pattern.items()]

    def _compile(self, pattern: str) -> regex.Pattern[str]:
        repeats = (max(1.0, float(count)) for count in regex.findall(r"\{\s*(\d+)", pattern))
        self.size += len(pattern) * math.prod(repeats)
        if self.size > MAX_PATTERN_SIZE or time.process_time() > self.deadline:
            raise CheckpointError(f"the patterns in {self.key} are too large, at {pattern!r:.200}")
        try:
            return regex.compile(pattern)
        except (regex.error, ValueError, RecursionError) as error:
            raise CheckpointError(f"the pattern {pattern!r:.200} in {self.key} is not valid: {error}") from None

    def __call__(self, name: str) -> Settings:
        for pattern, settings in self.rules:
            if time.process_time() > self.deadline:
                raise CheckpointError(f"the patterns in {self.key} take too long to match")
            try:
                if pattern.match(name, timeout=MAX_SECONDS_A_MATCH):
                    return settings
            except (TimeoutError, MemoryError):
                raise CheckpointError(
                    f"the pattern {pattern.pattern!r:.200} in {self.key} takes too long to match"
                ) from None
        return self.base
