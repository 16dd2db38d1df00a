"""Refuses a GGUF model that the installed release of transformers would compute wrongly."""

from __future__ import annotations

from typing import Any

import transformers
from packaging.version import Version

from quant_methods.errors import CheckpointError
from quant_methods.families.table import family_of_config


def require_release(config: dict[str, Any], name: str) -> None:
    family = family_of_config(config)
    needed = family.needs_transformers(family.with_common_names(config)) if family else None
    if needed and Version(transformers.__version__).release < Version(needed).release:
        raise CheckpointError(
            f"{name} needs transformers {needed} or later. {transformers.__version__} is installed, "
            f"which would not compute this {config['model_type']} model as the file means it"
        )
