"""Writes a model that came from GGUF as the file, or the two files, that it came from."""

from __future__ import annotations

from pathlib import Path

from quant_methods.checkpoint.contents import QX_FORMAT, Checkpoint
from quant_methods.checkpoint.gguf.writing.model import plan_gguf, write_plan
from quant_methods.checkpoint.gguf.writing.projector import plan_projector, text_model
from quant_methods.checkpoint.location import Location
from quant_methods.errors import CheckpointError
from quant_methods.families.projectors import has_projector
from quant_methods.families.spec import Config


def gguf_paths(config: Config, out: Path) -> list[Path]:
    """The language model's file, and beside it an image model's mmproj."""
    return [out, out.with_name(f"mmproj-{out.name}")] if has_projector(config) else [out]


def write_gguf(checkpoint: Checkpoint, out: str | Path, location: Location | None = None) -> None:
    """Write a checkpoint in qx's own format to `gguf_paths`. No block changes."""
    method = checkpoint.quantization.get("quant_method")
    if method != QX_FORMAT["quant_method"]:
        raise CheckpointError(
            f"only a packed model that came from GGUF can be written as GGUF; this one is {method or 'dense'}"
        )
    plans = [plan_gguf(text_model(checkpoint), location)]
    if has_projector(checkpoint.config):
        plans.append(plan_projector(checkpoint, plans[0], location))
    for plan, path in zip(plans, gguf_paths(checkpoint.config, Path(out)), strict=True):
        write_plan(plan, path)
