"""The folder that an engine is given in place of a checkpoint.

It holds the config of the dense architecture, so that none of the engine's own format handling runs, whatever else the
engine reads from a model's folder, and a note of where the weights are. Its name is a digest of the checkpoint, which
keeps the engine's compile cache, keyed by the model's path, from reusing a graph built for other weights or without qx.
"""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import cached_assets_path

import qx
from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.documents import copy_document, write_json
from quant_methods.checkpoint.gguf.mmproj import NoProjectorError, find_mmproj
from quant_methods.checkpoint.handover import TOKENIZER_DOCUMENTS, check_side_documents, is_document, tokenizer_folder
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.opening import preview_checkpoint
from quant_methods.checkpoint.tensors import FileTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from qx.serving.models import check_served, engine_config, is_from_gguf
from qx.serving.pooling import MODULES_FILE, gguf_pooling_documents, pooling_files
from qx.serving.shapes import DenseShapes, dense_shapes
from qx.serving.support import FLAG_NEEDED

SOURCE_FILE = "qx_source.json"


@dataclass(frozen=True)
class StagedModel:
    folder: str
    tokenizer: str


def stage(
    model: str,
    *,
    engine: str | None = None,
    with_tokenizer: bool = True,
    mmproj_file: str | Literal[False] | None = None,
    **hub_options: Any,
) -> StagedModel:
    """Check a checkpoint and stage it. `model` is a folder, a Hub id, a .gguf file, or `folder-or-id:tag-or-file`.

    A model that `engine` would run wrongly is refused. A GGUF model gets the mmproj file beside it, unless
    `mmproj_file` names another or is False.
    """
    location, gguf_file = find_checkpoint(model, **hub_options)
    mmproj = _find_mmproj(location, gguf_file, mmproj_file)
    preview = preview_checkpoint(location, gguf_file, mmproj_file=mmproj)  # before any weights are downloaded
    if engine:
        check_served(engine, model, preview)
    copied = {} if gguf_file else _side_files(location, preview.config)

    tokenizer = location.folder
    if with_tokenizer and gguf_file is None:
        with tokenizer_folder(location) as tokenizer:  # of the same commit as the weights
            check_side_documents(location)
    checkpoint = open_checkpoint(location, gguf_file, mmproj_file=mmproj)

    # Opening has downloaded every shard, so the workers need only local paths.
    main_file = location.require(gguf_file or "config.json")
    if mmproj and not Path(mmproj).is_absolute():
        mmproj = str(location.require(mmproj).absolute())
    config = engine_config(checkpoint)
    source = {
        "path": str((main_file if gguf_file else main_file.parent).absolute()),
        "mmproj": mmproj,
        "shapes": dense_shapes(config, find_weights(checkpoint), checkpoint.tensors),
    }
    documents = {"config.json": config, SOURCE_FILE: source}
    if checkpoint.generation_config:
        documents["generation_config.json"] = checkpoint.generation_config
    if is_from_gguf(checkpoint) and MODULES_FILE not in copied:
        documents |= gguf_pooling_documents(config)

    stored = {Path(str(tensor.path)) for tensor in checkpoint.tensors.values() if isinstance(tensor, FileTensor)}
    watched = sorted({main_file, *stored, *copied.values()})
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in watched]
    versions = version("qx-quant"), version("transformers")
    identity = [documents, checkpoint.quantization, stamps, with_tokenizer, *versions]
    folder = _staging_root() / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    gguf = main_file if gguf_file and with_tokenizer else None
    make_once(folder, partial(_write_files, documents, copied, gguf, mmproj))
    return StagedModel(str(folder), str(folder if gguf_file else tokenizer))


def restage(model: str, folder: str) -> str:
    """Stage other weights for the model in `folder`. That folder itself stands for its checkpoint as it is now."""
    source = json.loads(Path(model if is_staged(model) else folder, SOURCE_FILE).read_text())
    if is_staged(model):
        return stage(source["path"], with_tokenizer=False, mmproj_file=source["mmproj"] or False).folder
    return stage(model, with_tokenizer=False, mmproj_file=None if source["mmproj"] else False).folder


def is_staged(model: str) -> bool:
    return Path(model).parent == _staging_root()


def read_source(folder: str) -> tuple[Checkpoint, DenseShapes]:
    if not is_staged(folder):
        raise CheckpointError(f"{folder}: {FLAG_NEEDED}")
    source = json.loads(Path(folder, SOURCE_FILE).read_text())
    return open_checkpoint(source["path"], mmproj_file=source["mmproj"]), source["shapes"]


def _staging_root() -> Path:
    return cached_assets_path("qx", "serving", "models")


def make_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """The folder appears whole or not at all, however many servers ask for it."""
    if folder.exists():
        return
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir()
        fill(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise


def _find_mmproj(location: Location, gguf_file: str | None, named: str | Literal[False] | None) -> str | None:
    if named is False or (named is None and gguf_file is None):
        return None
    try:
        return find_mmproj(location, gguf_file, named)
    except NoProjectorError as error:
        if error.reasons:
            warnings.warn(f"qx serves text alone: {error}", stacklevel=3)
        return None


def _side_files(location: Location, config: dict[str, Any]) -> dict[str, Path]:
    """What the engines read from the model's own folder, by name."""
    names = []
    if "auto_map" in config:  # the engine runs these only under --trust-remote-code
        names += [name for name in location.list_files() if name.endswith(".py")]
    if location.find("preprocessor_config.json") or location.find("processor_config.json"):
        names += [name for name in (*TOKENIZER_DOCUMENTS, "tokenizer.model") if location.find(name)]
    return {name: location.require(name) for name in names} | pooling_files(location)


def _write_files(
    documents: dict[str, Any], copied: dict[str, Path], gguf: Path | None, mmproj: str | None, folder: Path
) -> None:
    for name in (*documents, *copied):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, contents in documents.items():
        write_json(folder / name, contents)
    for name, file in copied.items():
        (copy_document if is_document(name) else shutil.copyfile)(file, folder / name)
    if gguf:
        reader = qx.load_processor(gguf, mmproj_file=mmproj) if mmproj else qx.load_tokenizer(str(gguf))
        reader.save_pretrained(folder)
