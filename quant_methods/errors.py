"""The one error that bad input raises. It quotes a stranger's strings, so they stay plain text."""

import re

# C0 and C1 controls but tab and newline, the overrides that reorder text, and surrogates, which cannot be encoded.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """Text with the characters that would steer a terminal spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


class CheckpointError(ValueError):
    """A checkpoint is damaged, ambiguous or unsupported. The message names the file, tensor or key, and the cause."""

    def __str__(self) -> str:
        return plain(super().__str__())
