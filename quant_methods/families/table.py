"""Looks up a family by a GGUF file's architecture, or by a config's model type."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module

from quant_methods.errors import CheckpointError
from quant_methods.families import vendors
from quant_methods.families.spec import Config, Family, File


@cache
def families() -> tuple[Family, ...]:
    modules = [import_module(f"{vendors.__name__}.{found.name}") for found in pkgutil.iter_modules(vendors.__path__)]
    found = {id(value): value for module in modules for value in vars(module).values() if isinstance(value, Family)}
    return tuple(found.values())


def architectures() -> list[str]:
    return sorted({family.gguf for family in families()})


def family_of_file(architecture: str, file: File) -> Family:
    candidates = [family for family in families() if family.gguf == architecture]
    tested = [family for family in candidates if family.if_file and family.if_file(file)]
    untested = [family for family in candidates if not family.if_file]
    if not tested + untested:
        raise file.fault(f"it is a kind of {architecture} for which transformers has no model")
    return (tested + untested)[0]


def family_of_config(config: Config) -> Family | None:
    candidates = [family for family in families() if family.model_type == config.get("model_type")]
    tested = [family for family in candidates if family.if_config and family.if_config(config)]
    untested = [family for family in candidates if not family.if_config]
    return next(iter(tested + untested), None)


def require_family(config: Config) -> Family:
    family = family_of_config(config)
    if family is None:
        known = ", ".join(sorted({family.model_type for family in families()}))
        raise CheckpointError(f"qx has no GGUF names for the model type {config.get('model_type')!r}: only {known}")
    return family
