"""A dense checkpoint as the model that its GGUF file will hold."""

from __future__ import annotations

import json
import logging
from dataclasses import replace

import torch

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.documents import read_json, read_text
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.tensors import DerivedTensor, StoredTensor
from quant_methods.dense import views
from quant_methods.errors import CheckpointError
from quant_methods.families.equivalents import Rewrite, equivalent
from quant_methods.families.keys import RANK

logger = logging.getLogger(__name__)

POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # GGUF's numbers for the modes of sentence-transformers
OLDER_MODES = {"mean_tokens": "mean", "cls_token": "cls"}


def in_gguf_form(dense: Checkpoint, location: Location) -> Checkpoint:
    """`location` may hold sentence-transformers' files, whose pooling then goes into the config."""
    config, rewrites = equivalent(dense.config, dense.tensors)
    tensors = {rewrite.name: _rewritten(dense.tensors[name], rewrite) for name, rewrite in rewrites.items()}
    is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
    pooling = RANK if is_classifier else _pooling_type(location)
    if pooling and not config.get("pooling_type"):
        config = config | {"pooling_type": pooling}
    return replace(dense, config=config, tensors=tensors)


def _rewritten(tensor: StoredTensor, rewrite: Rewrite) -> StoredTensor:
    if rewrite.first_row:
        tensor = views.narrowed(tensor, rewrite.first_row, tensor.shape[0] - rewrite.first_row)
    if not rewrite.factors:
        return tensor
    if len(rewrite.factors) not in (1, tensor.shape[0]):
        raise CheckpointError(f"{tensor} has the wrong shape: the config asks for {len(rewrite.factors)} rows")
    factors = torch.tensor(rewrite.factors).expand(tensor.shape[0]).view(-1, *[1] * (len(tensor.shape) - 1))
    return DerivedTensor(tensor.name, "float32", tensor.shape, lambda rows: tensor.read(rows).float() * factors[rows])


def _pooling_type(location: Location) -> int | None:
    path = location.find("modules.json")
    if path is None:
        return None
    try:
        folders = {module["type"].rpartition(".")[2]: module["path"] for module in json.loads(read_text(path))}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is no list of sentence-transformers' modules: {error!r}") from error
    for kind in sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"}):
        logger.warning("qx: warning: the GGUF file lacks the model's %r module, so its embeddings will differ", kind)
    if "Pooling" not in folders:
        return None

    settings = read_json(location.require(f"{folders['Pooling']}/config.json"))
    flags = [key.removeprefix("pooling_mode_") for key in settings if key.startswith("pooling_mode_") and settings[key]]
    mode = settings.get("pooling_mode") or " and ".join(OLDER_MODES.get(flag, flag) for flag in flags)
    if str(mode) not in POOLING_TYPES:
        raise CheckpointError(f"{location} pools by {mode!r}, and GGUF holds only {', '.join(POOLING_TYPES)}")
    return POOLING_TYPES[mode]
