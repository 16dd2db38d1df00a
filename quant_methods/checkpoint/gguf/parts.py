"""The headers of a GGUF model in a folder or on the Hub. Each part is parsed once for a location."""

from __future__ import annotations

from pathlib import PurePosixPath

from quant_methods.checkpoint.gguf.header import Header, join_splits, read_one_header
from quant_methods.checkpoint.gguf_names import first_part
from quant_methods.checkpoint.location import SMALL_FILE_BYTES, Location


def open_header(location: Location, file_name: str) -> Header:
    """The header of a file, with those of its other splits."""

    def read_part(name: str) -> Header | None:
        file = location.find_weights(str(PurePosixPath(file_name).with_name(name)))
        return location.once(read_one_header, file) if file else None

    given = location.once(read_one_header, location.require_weights(file_name))
    return join_splits(given, lambda names: location.map(read_part, names))


def open_first_header(location: Location, file_name: str) -> Header:
    """All of the metadata, but only the first split's tensors. A large file on the Hub is not downloaded."""
    location = location.in_ranges(min(location.largest_download, SMALL_FILE_BYTES))
    file = location.find_weights(first_part(file_name))
    return location.once(read_one_header, file) if file else open_header(location, file_name)
