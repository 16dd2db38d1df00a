"""The folder that an engine is given in place of a checkpoint.

It holds the config of the dense architecture, so that none of the engine's own format handling runs, a GGUF file's
tokenizer, and a note of where the weights are. Its name is a digest of the checkpoint, which keeps the engine's
compile cache, keyed by the model's path, from reusing a graph built for other weights or without qx.
"""

from __future__ import annotations

import hashlib
import json
import math
import shutil
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.checkpoint.contents import QX_FORMAT, Checkpoint
from quant_methods.checkpoint.documents import write_json
from quant_methods.checkpoint.handover import check_side_documents, tokenizer_folder
from quant_methods.checkpoint.opening import preview_checkpoint, read_config
from quant_methods.checkpoint.tensors import FileTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.table import family_of_config
from quant_methods.formats import find_weights
from quant_methods.inspection.architecture import without_quantization
from qx.serving.shapes import DenseShapes, dense_shapes
from qx.serving.support import FLAG_NEEDED

SOURCE_FILE = "qx_source.json"


@dataclass(frozen=True)
class StagedModel:
    folder: str
    tokenizer: str


def stage(model: str, *, with_tokenizer: bool = True, **hub_options: Any) -> StagedModel:
    """Check a checkpoint and stage it. `model` is a folder, a Hub id, a .gguf file, or `folder-or-id:tag-or-file`."""
    location, gguf_file = find_checkpoint(model, **hub_options)
    config = preview_checkpoint(location, gguf_file).config if gguf_file else read_config(location)
    if "vision_config" in config:
        raise CheckpointError(f"{model} is a vision model, which qx does not serve")
    if location.find("modules.json"):  # its pooling and projections would be left behind
        raise CheckpointError(f"{model} is a sentence-transformers model (modules.json), which qx does not serve")

    tokenizer = location.folder
    if with_tokenizer and gguf_file is None:
        with tokenizer_folder(location) as tokenizer:  # of the same commit as the weights
            check_side_documents(location)
    checkpoint = open_checkpoint(location, gguf_file)

    if checkpoint.quantization == QX_FORMAT:
        _refuse_encoder(model, checkpoint.config)

    # Opening has downloaded every shard, so the workers need only a local path.
    main_file = location.require(gguf_file or "config.json")
    config = _dense_config(checkpoint)
    source = {
        "path": str(main_file if gguf_file else main_file.parent),
        "shapes": dense_shapes(config, find_weights(checkpoint), checkpoint.tensors),
    }
    files = {"config.json": config, SOURCE_FILE: source}
    if checkpoint.generation_config:
        files["generation_config.json"] = checkpoint.generation_config
    # The engine runs these only under --trust-remote-code.
    code = (
        [location.require(name) for name in location.list_files() if name.endswith(".py")]
        if "auto_map" in config
        else []
    )

    stored = {Path(str(tensor.path)) for tensor in checkpoint.tensors.values() if isinstance(tensor, FileTensor)}
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted({main_file, *stored, *code})]
    gguf_tokenizer = main_file if gguf_file and with_tokenizer else None
    identity = [files, checkpoint.quantization, stamps, with_tokenizer, version("qx-quant"), version("transformers")]
    folder = _staging_root() / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    if not folder.exists():
        _write_folder(folder, files, code, gguf_tokenizer)
    return StagedModel(str(folder), str(folder if gguf_file else tokenizer))


def is_staged(model: str) -> bool:
    return Path(model).parent == _staging_root()


def read_source(folder: str) -> tuple[Checkpoint, DenseShapes]:
    if not is_staged(folder):
        raise CheckpointError(f"{folder}: {FLAG_NEEDED}")
    source = json.loads(Path(folder, SOURCE_FILE).read_text())
    return open_checkpoint(source["path"]), source["shapes"]


def _refuse_encoder(model: str, config: dict[str, Any]) -> None:
    """The engine would pool in its own way, and not as the GGUF file says."""
    family = family_of_config(config)
    if family and not family.model_class.endswith(("CausalLM", "LMHeadModel")):
        raise CheckpointError(f"{model} is a {family.model_class}, and qx serves only GGUF models that continue a text")


def _staging_root() -> Path:
    return cached_assets_path("qx", "serving", "models")


def _dense_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = without_quantization(checkpoint.config)
    has_head = any(name.startswith("lm_head.") and name != "lm_head.bias" for name in checkpoint.tensors)
    if has_head:  # some writers store a quantized head and leave the flag set
        config["tie_word_embeddings"] = False
    if "hidden_activation" in config:  # Gemma's original configs have both keys, and SGLang reads both
        config.setdefault("hidden_act", config["hidden_activation"])
    rope = config.get("rope_parameters") or {}
    if rope.get("rope_type") == "yarn" and rope.get("attention_factor") and "mscale" not in rope:
        # SGLang ignores this key, and reads a multiple of YaRN's default under another.
        default = 1 + 0.1 * math.log(max(rope["factor"], 1))
        config["rope_parameters"] = {"attn_factor": rope["attention_factor"] / default, **rope}
    return config


def _write_folder(folder: Path, files: dict[str, Any], code: list[Path], gguf: Path | None) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        for name, contents in files.items():
            write_json(draft / name, contents)
        for file in code:
            shutil.copy(file, draft)
        if gguf:
            from qx import load_tokenizer

            load_tokenizer(str(gguf)).save_pretrained(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # else another server has just staged the same model
                raise
