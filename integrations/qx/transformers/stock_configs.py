"""A config that transformers itself read from a GGUF file, passed as `config=`.

That reader leaves out rope scaling, head sizes, biases and more, and the model would run on defaults in their place.
So qx reads the file again, and keeps only what the caller changed.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from quant_methods.checkpoint.gguf_names import first_part
from qx.transformers.sources import Source


def corrected(config: PreTrainedConfig, source: Source) -> PreTrainedConfig:
    """Any other config comes back as it is."""
    if source.gguf_file is None or not _was_read_by_transformers(config, source):
        return config
    file = source.location.require(first_part(source.gguf_file))
    try:
        unchanged = vars(AutoConfig.from_pretrained(file.parent, gguf_file=file.name))
    except ValueError:  # it does not read this file, so the config has another origin
        return config
    right = AutoConfig.for_model(**source.config())
    for key, value in vars(config).items():
        if key not in unchanged or value != unchanged[key]:
            vars(right)[key] = _changed(vars(right).get(key), unchanged.get(key), value)
    return right


def _was_read_by_transformers(config: PreTrainedConfig, source: Source) -> bool:
    if hasattr(config, "_model_name_or_path"):  # its key for `general.name`
        return True
    name, location = config.name_or_path, source.location
    is_from_there = name == location.root or (name and location.folder.is_relative_to(Path(name).absolute()))
    return bool(is_from_there) and not (config.architectures and location.find("config.json"))


def _changed(right: Any, before: Any, after: Any) -> Any:
    """A new rope_theta keeps the file's scaling, and a new rope_type replaces it."""
    if not all(isinstance(value, dict) for value in (right, before, after)):
        return after
    if before.keys() - after.keys() or before.get("rope_type") != after.get("rope_type"):
        return after
    changes = {key: value for key, value in after.items() if value != before.get(key)}
    return right | {key: _changed(right.get(key), before.get(key), value) for key, value in changes.items()}
