"""Which engine releases and features the plugins work with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version

NAME = "qx"  # the value of --quantization
TESTED_VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1"}
FLAG_NEEDED = "this checkpoint is read by qx: start the server with `--quantization qx`"


def refuse_features(engine: str, requested: Mapping[str, object]) -> None:
    """Raise for the features whose value is true."""
    if names := [name for name, value in requested.items() if value]:
        raise ValueError(f"--quantization qx in {engine} does not support {' or '.join(names)}")


def refuse_expert_adapters(origin: str, module_names: Iterable[str]) -> None:
    if name := next((name for name in module_names if "experts" in name.split(".")), None):
        raise ValueError(f"{origin} targets {name}, but qx does not serve adapters on experts")


@contextmanager
def engine_seams(distribution: str) -> Iterator[None]:
    """Explain an engine name that is no longer where qx looks for it."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"qx cannot attach to {distribution} {version(distribution)}; "
            f"it is tested with {TESTED_VERSIONS[distribution]}: {error}"
        ) from error
