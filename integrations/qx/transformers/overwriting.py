"""`save_pretrained` into a folder that is not empty, which may be the one that the model came from.

transformers deletes the old shards before it writes the new ones, and leaves files that are then read in their place.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

import torch

from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.ownership import likely_weights, model_files
from quant_methods.checkpoint.settings import SIDE_FILES, read_quantization
from quant_methods.checkpoint.shards import read_header
from quant_methods.checkpoint.staging import Stage, refuse_full_disk
from quant_methods.checkpoint.tensors import FileTensor, MemoryTensor, StoredTensor
from quant_methods.errors import CheckpointError
from qx.transformers.saving import Origins

_FROM_QX = "_qx_dequantized"
_PUSH_OPTIONS = ("commit_message", "private", "token", "create_pr", "max_shard_size")


def _is_ours(model: Any) -> bool:
    return getattr(model, "quantization_method", None) == "qx" or hasattr(model, _FROM_QX)


def dequantize(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """It leaves no other trace of qx, and its save must still remove the folder's quantization config."""
    if _is_ours(model):
        setattr(model, _FROM_QX, True)
    return original(model, *args, **kwargs)


def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours(model):
        return original(model, *args, **kwargs)
    options = signature(original).bind(model, *args, **kwargs).arguments
    del options["self"]
    options |= options.pop("kwargs", {})
    out = Path(options.pop("save_directory")).resolve()
    if not _replaces_checkpoint(model, out, options):
        return original(model, *args, **kwargs)

    _save_over(original, model, out, options | {"push_to_hub": False})
    if options.get("push_to_hub"):  # afterwards, so that a failed upload does not cost the save
        given = {key: options[key] for key in _PUSH_OPTIONS if key in options}
        model.push_to_hub(options.get("repo_id") or out.name, **given)
    return None


def _replaces_checkpoint(model: Any, out: Path, options: dict[str, Any]) -> bool:
    """An adapter or a variant is saved beside the folder's weights, and only the first rank writes."""
    rank = (
        torch.distributed.get_rank() if torch.distributed.is_available() and torch.distributed.is_initialized() else 0
    )
    writes = options.get("is_main_process", True) and rank == 0 and not options.get("distributed_checkpoint")
    beside = options.get("variant") or getattr(model, "_hf_peft_config_loaded", False)
    return bool(writes and not beside and any(out.glob("*")))


def _save_over(original: Callable[..., Any], model: Any, out: Path, options: dict[str, Any]) -> None:
    stage = Stage(out)
    stage.claim()
    try:
        stage.mark.write_text("")  # no command can resume from here any more
        shutil.rmtree(stage.files)
        original(model, os.fspath(stage.files), **options)
        _keep_quantization_files(out, stage.files)
        _publish(stage, getattr(getattr(model, "hf_quantizer", None), "origins", None))
    except Exception as error:
        refuse_full_disk(error, f"while saving to {out}, whose files are unchanged")
        raise
    finally:
        if stage.is_sealed:  # it holds the only whole checkpoint
            stage.release()
        else:
            stage.remove()


def _keep_quantization_files(out: Path, files: Path) -> None:
    """Some tools read only `quantize_config.json` or its like. It stays if it is still true."""
    try:
        old = read_quantization(Location(str(out)), read_json(out / "config.json"))
    except (FileNotFoundError, CheckpointError):
        return
    if old == read_json(files / "config.json").get("quantization_config"):
        for name in SIDE_FILES:
            if (out / name).is_file():
                shutil.copyfile(out / name, files / name)


def _publish(stage: Stage, saved: Origins | None) -> None:
    """Models read the bits that their dtype rounded away from their source when they save, so tell them of the move."""
    old_files = {path.resolve() for path in (*model_files(stage.out), *likely_weights(stage.out))}
    new = {key: tensor for path in stage.files.glob("*.safetensors") for key, tensor in read_header(path).items()}
    moves = [
        (origins, _moved(origins, new, stage.out, is_saved=origins is saved))
        for origins in list(Origins.alive)
        if not old_files.isdisjoint(_source_files(origins))
    ]
    try:
        stage.publish(keep_companions=True)
    finally:
        if not stage.files.exists():
            for origins, dense in moves:
                origins.dense = dense


def _source_files(origins: Origins) -> set[Path]:
    tensors = (piece.source.tensor for pieces in origins.dense.values() for piece in pieces)
    files = {tensor.path for tensor in tensors if isinstance(tensor, FileTensor)}
    return {file.resolve() for file in files if isinstance(file, Path)}


def _moved(origins: Origins, new: dict[str, StoredTensor], out: Path, is_saved: bool) -> dict[str, list[Any]]:
    """`origins.dense`, as it must be once the tensors `new` are those of `out`."""
    sources = {piece.source.key: piece.source for pieces in origins.dense.values() for piece in pieces}
    for key, named in sources.items():
        staged = new.get(key)
        is_stored = is_saved and staged is not None
        exact = None if is_stored else _bits_lost(named.tensor, origins.dtype)
        if exact is not None and staged is not None and staged.dtype == named.tensor.dtype:
            is_stored = torch.equal(staged.read(), exact)
        if is_stored and isinstance(staged, FileTensor):
            sources[key] = named._replace(tensor=replace(staged, path=out / staged.path.name))
        elif exact is not None:
            sources[key] = named._replace(tensor=MemoryTensor.of(key, exact))
    return {
        name: [piece._replace(source=sources[piece.source.key]) for piece in pieces]
        for name, pieces in origins.dense.items()
    }


def _bits_lost(tensor: StoredTensor, dtype: torch.dtype) -> torch.Tensor | None:
    """The tensor, if a model of this dtype does not hold it exactly."""
    if getattr(torch, tensor.dtype) == dtype:
        return None
    try:
        values = tensor.read()
    except (OSError, CheckpointError):  # something else has changed the folder
        return None
    return None if torch.equal(values.to(dtype).to(values.dtype), values) else values
