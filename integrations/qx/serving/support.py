"""The flag that selects qx, and what it refuses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

NAME = "qx"  # the value of --quantization
FLAG_NEEDED = "this checkpoint is read by qx: start the server with `--quantization qx`"


def is_read_by_engine(module: str) -> bool:
    """Whether the engines make other weights from a layer's values, which must therefore be dense."""
    return module.endswith(".kv_b_proj")


def mmproj_option(extra_config: Mapping[str, Any]) -> Any:
    """`--model-loader-extra-config` may name a GGUF model's mmproj file, or turn it off with false."""
    named = extra_config.get("mmproj_file")
    if unknown := sorted(extra_config.keys() - {"mmproj_file"}):
        raise ValueError(f"--model-loader-extra-config has {unknown[0]}, and qx's loader takes only mmproj_file")
    if not (named is None or named is False or isinstance(named, str)):
        raise ValueError(f"--model-loader-extra-config: mmproj_file is {named!r}, not a file's name or false")
    return named


def refuse_features(engine: str, requested: Mapping[str, object]) -> None:
    """Raise for the features whose value is true."""
    if names := [name for name, value in requested.items() if value]:
        raise ValueError(f"--quantization qx in {engine} does not support {' or '.join(names)}")


def refuse_expert_adapters(origin: str, module_names: Iterable[str], obstacle: str) -> None:
    if name := next((name for name in module_names if "experts" in name.split(".")), None):
        raise ValueError(f"{origin} targets {name}, but qx does not serve adapters on experts {obstacle}")
