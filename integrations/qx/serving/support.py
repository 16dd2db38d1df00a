"""The flag that selects qx, and what it refuses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

NAME = "qx"  # the value of --quantization
FLAG_NEEDED = "this checkpoint is read by qx: start the server with `--quantization qx`"


def refuse_features(engine: str, requested: Mapping[str, object]) -> None:
    """Raise for the features whose value is true."""
    if names := [name for name, value in requested.items() if value]:
        raise ValueError(f"--quantization qx in {engine} does not support {' or '.join(names)}")


def refuse_expert_adapters(origin: str, module_names: Iterable[str]) -> None:
    if name := next((name for name in module_names if "experts" in name.split(".")), None):
        raise ValueError(f"{origin} targets {name}, but qx does not serve adapters on experts")
