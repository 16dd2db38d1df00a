"""Any checkpoint of a family in the table, as the dense tensors and the config that a GGUF file is planned from."""

from __future__ import annotations

import copy
import dataclasses
import re
import tempfile
from collections.abc import Container
from typing import Any

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.gguf.writing.model import Plan, plan_gguf
from quant_methods.checkpoint.gguf.writing.projector import plan_projector, text_model
from quant_methods.checkpoint.gguf.writing.settings import simplified
from quant_methods.checkpoint.location import Location
from quant_methods.dense import experts
from quant_methods.dense.views import Tensors
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EXPERT_KEY, EXPERT_PROJECTIONS, POOLER
from quant_methods.families.projectors import has_projector, projector_of_config
from quant_methods.families.spec import Family
from quant_methods.families.storage import storage_of
from quant_methods.families.table import require_family
from qx.quantizing.skeleton import Skeleton
from qx.transformers.meta import config_class

# Settings that bear on training, speed or labels, but on no logit.
INERT_SETTINGS = re.compile(
    r".*(dropout|pdrop|initializer|token_id|aux_loss|z_loss|jitter|summary_|chunk_size|cache|kernels|mtp|nextn).*"
    r"|output_.*|return_dict|architectures|dtype|transformers_version|id2label|label2id|problem_type|pretraining_tp"
    r"|tie_word_embeddings|num_logits_to_keep|rescale_prenorm_residual|residual_in_fp32|time_step_(min|max|floor)"
)


def plan_model(
    skeleton: Skeleton,
    tokenizer: Any,
    generation_config: dict[str, Any] | None,
    changed: Tensors | None = None,
    like: Container[str] | None = None,
) -> Plan:
    """The file of a language model, with dense tensors. `changed` replaces parameters, by their names in the model.

    Of an image model it is the language model's file, and `plan_mmproj` gives the other.
    """
    whole = skeleton.model.config.to_dict() | {"architectures": [type(skeleton.model).__name__]}
    projector = projector_of_config(whole)
    family = require_family(projector.text_config(whole) if projector else whole)
    checkpoint = text_model(Checkpoint(whole, {}, _table_tensors(skeleton, family, changed or {}), generation_config))
    checkpoint = dataclasses.replace(checkpoint, config=simplified(family, checkpoint.config))
    if tokenizer is None:
        plan = plan_gguf(checkpoint, like=like)
    else:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            plan = plan_gguf(checkpoint, Location(folder), like)
    _check_unread_settings(checkpoint.config, plan.config)
    if projector:
        for tensor in plan.tensors:
            tensor.sources[:] = map(projector.module_name, tensor.sources)
    return plan


def plan_mmproj(skeleton: Skeleton, text: Plan, location: Location) -> Plan | None:
    """The projector's file, with dense tensors, if the model has one. `location` is where its processor is saved."""
    config = skeleton.model.config.to_dict()
    return plan_projector(Checkpoint(config, {}, skeleton.tensors), text, location) if has_projector(config) else None


def _table_tensors(skeleton: Skeleton, family: Family, changed: Tensors) -> Tensors:
    model = skeleton.model
    held = model.state_dict()
    tensors = {name: tensor for name, tensor in skeleton.values.items() if name in held}
    for first, *twins in skeleton.meta.ties:
        for twin in twins:
            if twin in tensors and tensors[twin] is tensors.get(first):
                del tensors[twin]
    tensors |= changed
    if family.model_class == type(model.base_model).__name__:  # an encoder, whose file has no head for tokens
        tensors = _of_encoder(tensors, model)
    if storage_of(model.config.to_dict()).interleaved_gate:
        return tensors
    parents = {match["experts"] for match in map(EXPERT_KEY.fullmatch, tensors) if match}
    return experts.separated(tensors, dict.fromkeys(parents, EXPERT_PROJECTIONS))


def _of_encoder(tensors: Tensors, model: Any) -> Tensors:
    prefix = "" if model is model.base_model else f"{model.base_model_prefix}."
    if type(model).__name__.endswith("ForSequenceClassification"):
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    inner = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return {name: tensor for name, tensor in inner.items() if not name.startswith(POOLER)}


def _check_unread_settings(given: dict[str, Any], reread: dict[str, Any]) -> None:
    """A setting that the family does not know comes back at its default, which must then be what it was."""
    found = config_class(reread).from_dict(copy.deepcopy(reread)).to_dict()
    for name in (field.name for field in dataclasses.fields(config_class(given))):
        if name in reread or name not in given or name not in found or INERT_SETTINGS.fullmatch(name):
            continue
        if given[name] != found[name] and (given[name] or found[name]):
            raise CheckpointError(
                f"GGUF cannot hold {name} = {given[name]!r:.200}: it would be read as {found[name]!r:.200}"
            )
