"""What a call to `from_pretrained` names: a checkpoint, and perhaps an adapter for it."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from quant_methods.checkpoint import Checkpoint, find_checkpoint, open_checkpoint
from quant_methods.checkpoint.bases import find_base
from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf_names import weight_files
from quant_methods.checkpoint.handover import ADAPTER_CONFIG, fetch_adapter
from quant_methods.checkpoint.location import HUB_OPTIONS, Location, locate, split_tag
from quant_methods.checkpoint.opening import preview_checkpoint, read_config
from quant_methods.checkpoint.settings import Settings, read_quantization
from quant_methods.errors import CheckpointError
from quant_methods.formats.methods import METHODS
from qx.transformers.batches import collector_paused
from qx.transformers.releases import require_release

FILE_OPTIONS = (*HUB_OPTIONS, "subfolder")


@dataclass
class Source:
    location: Location
    gguf_file: str | None
    adapter: Path | None = None
    mmproj_file: str | None = None

    @property
    def name(self) -> str:
        """A GGUF model is known by its file, so that an adapter or a trainer finds it again."""
        if self.gguf_file is None:
            return self.location.root
        if self.location.is_local:
            return str(self.location.folder / self.gguf_file)
        return f"{self.location.root}:{PurePosixPath(self.location.subfolder, self.gguf_file)}"

    def config(self) -> dict[str, Any]:
        """Downloads no weights, as transformers may yet refuse the model's type."""
        if self.gguf_file is None:
            return copy.deepcopy(read_config(self.location))
        if self.location.is_local:
            return copy.deepcopy(self.checkpoint.config)
        config = preview_checkpoint(self.location, self.gguf_file, mmproj_file=self.mmproj_file).config
        require_release(config, self.name)
        return config

    @cached_property
    def checkpoint(self) -> Checkpoint:
        with collector_paused():
            checkpoint = open_checkpoint(self.location, self.gguf_file, mmproj_file=self.mmproj_file)
        if checkpoint.from_gguf:
            require_release(checkpoint.config, self.name)
        return checkpoint


def file_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in FILE_OPTIONS if kwargs.get(key) is not None}


def drop_file_options(kwargs: dict[str, Any]) -> None:
    for key in (*FILE_OPTIONS, "gguf_file", "adapter_kwargs", "_commit_hash"):
        kwargs.pop(key, None)


def only_qx_reads(path: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is a GGUF file's path or `owner/name:tag`, on both of which transformers would fail."""
    if not isinstance(path, str | os.PathLike) or kwargs.get("gguf_file"):
        return False
    if not Path(path).is_file():
        return split_tag(os.fspath(path))[1] is not None
    with Path(path).open("rb") as file:
        return file.read(4) == b"GGUF"


def is_quantized(path: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it names a GGUF file, a checkpoint in a method that qx reads, or an adapter of either."""
    if not isinstance(path, str | os.PathLike):
        return False
    if kwargs.get("gguf_file") or only_qx_reads(path, kwargs):
        return True
    if Path(path).is_file():  # such as a config
        return False
    try:
        location, _ = locate(os.fspath(path), **file_options(kwargs))
        if location.find(ADAPTER_CONFIG) and not location.find("config.json"):
            return _has_quantized_base(location, kwargs) or _holds_only_gguf(location)
        return _has_known_method(location) or _holds_only_gguf(location)
    except (CheckpointError, OSError):  # transformers finds the same fault, or can do without
        return False


def is_known_method(quantization: dict[str, Any]) -> bool:
    return Settings(quantization).method in METHODS


def _has_known_method(location: Location) -> bool:
    """config.json decides if it can, so that qx's own load reports a side file that disagrees with it."""
    file = location.find("config.json")
    if file is None:
        return False
    config = read_json(file)
    stated = config.get("quantization_config")
    if isinstance(stated, dict) and is_known_method(stated):
        return True
    quantization = read_quantization(location, config)
    return bool(quantization) and is_known_method(quantization)


def _holds_only_gguf(location: Location) -> bool:
    names = location.list_files(or_cached=True)
    has_other_weights = weight_files(names, ".safetensors") or any(name.startswith("pytorch_model") for name in names)
    return bool(weight_files(names, ".gguf")) and not has_other_weights


def _has_quantized_base(adapter: Location, kwargs: dict[str, Any]) -> bool:
    config = read_json(adapter.require(ADAPTER_CONFIG))
    base = config.get("base_model_name_or_path")
    if not base or Path(base, ADAPTER_CONFIG).is_file():
        return False
    return is_quantized(base, kwargs | {"revision": config.get("revision"), "subfolder": None})


def take_source(path: Any, kwargs: dict[str, Any]) -> Source:
    """Removes from `kwargs` those that say where to look."""
    options, gguf_file = file_options(kwargs), kwargs.get("gguf_file")
    for_adapter = kwargs.get("adapter_kwargs") or {}
    drop_file_options(kwargs)
    adapter_options = options | file_options(for_adapter)
    found = for_adapter.get("_adapter_model_path")
    if found:  # an auto class has gone on to the base without qx
        adapter = fetch_adapter(found, **adapter_options)
        return Source(*find_checkpoint(path, gguf_file, **options), adapter)

    location, name = locate(path, gguf_file, **options)
    if not isinstance(path, Location) and (Path(path).is_file() or split_tag(path)[1]):
        home = None  # a file or a tag names one model, whatever else lies there
    elif location.is_local or adapter_options != options:  # a local gguf_file may lie elsewhere
        home = _find_adapter(locate(path, **adapter_options)[0])
    else:
        home = _find_adapter(location)
    if home is None:
        return Source(*find_checkpoint(location, name))
    adapter = fetch_adapter(home)
    if home.is_local and location.find(name or "config.json") and (name is None or home.find(name)):
        return Source(*find_checkpoint(location, name), adapter)  # it lies beside its base
    return Source(*find_base(home, gguf_file, options), adapter)


def _find_adapter(location: Location) -> Location | None:
    """A subfolder that is not there may be meant for the base of an adapter at the top."""
    if location.find(ADAPTER_CONFIG):
        return location
    top = replace(location, subfolder="")
    return top if location.subfolder and not location.list_files(or_cached=True) and top.find(ADAPTER_CONFIG) else None


@contextmanager
def blaming_config(source: Source) -> Iterator[None]:
    """transformers names the key of a wrong value, but not the file."""
    try:
        yield
    except StrictDataclassError as error:
        file = source.name if source.gguf_file else source.location.folder / "config.json"
        raise CheckpointError(f"{file}, or an argument that overrides it: {' '.join(str(error).split())}") from error
