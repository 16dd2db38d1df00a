"""Gemma 3n: several residual streams, inputs for each layer, shared keys and sparse MLPs."""

from __future__ import annotations

import math
from array import array
from statistics import NormalDist

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule, SlidingLayers, Switch
from quant_methods.families.rope import LocalRope, Rope
from quant_methods.families.spec import Config, Entries, Family, File, Keys, Tensor
from quant_methods.families.vendors.gemma import GELU, SANDWICH_NORMS
from quant_methods.families.vendors.gemma4 import layer_inputs, own_input, sharing_attention

SHARED_LAYERS = "attention.shared_kv_layers"
SPARSITY = "activation_sparsity_scale"  # each layer's cut-off, in standard deviations


def _read_sizes(file: File, config: Config) -> Config:
    shared = file.number(SHARED_LAYERS)  # the first files have it as a float
    kinds = config["layer_types"]
    if shared % 1 or set(kinds[: max(file.layers - int(shared), 0)]) != set(kinds):
        raise file.error(SHARED_LAYERS, "must be an integer that leaves each kind of layer some keys to share")
    return {
        "num_kv_shared_layers": int(shared),
        "intermediate_size": file.per_layer("feed_forward_length"),
        "activation_sparsity_pattern": [round(NormalDist().cdf(cut), 6) for cut in file.floats(SPARSITY)],
        "vocab_size_per_layer_input": file.shape("per_layer_token_embd.weight")[0],
        "laurel_rank": file.shape("blk.0.laurel_l.weight")[0],
    }


def _write_sizes(config: Config) -> Keys:
    cuts = [NormalDist().inv_cdf(share) if share else -math.inf for share in config["activation_sparsity_pattern"]]
    return {
        SHARED_LAYERS: config["num_kv_shared_layers"],
        "feed_forward_length": array("i", config["intermediate_size"]),
        SPARSITY: array("f", cuts),
    }


def _layer(config: Config, index: int) -> Entries:
    width, streams, rank = config["hidden_size"], config["altup_num_inputs"], config["laurel_rank"]
    norms = SANDWICH_NORMS | {"altup_router_norm": "altup.router_norm", "laurel_post_norm": "laurel.post_laurel_norm"}
    return [
        *parts.norms(config, norms),
        *sharing_attention(config, index, fills=True),
        *parts.mlp(config, inner=config["intermediate_size"][index]),
        *own_input(config),
        *parts.weight("laurel_l", "laurel.linear_left", (rank, width)),
        *parts.weight("laurel_r", "laurel.linear_right", (width, rank)),
        *parts.weight("altup_router", "altup.modality_router", (streams, width)),
        *parts.weight("altup_predict_coef", "altup.prediction_coefs", (streams**2, streams)),
        *parts.weight("altup_correct_coef", "altup.correction_coefs", (streams, streams)),
        Tensor("altup_correct_scale.weight", "altup.correct_output_scale", (width,)),
    ]


def _streams_and_inputs(config: Config) -> Entries:
    shape = (config["altup_num_inputs"] - 1, config["hidden_size"], config["hidden_size"])
    return [
        *parts.weight("altup_proj", "model.altup_projections.{}", shape),
        *parts.weight("altup_unembd_proj", "model.altup_unembed_projections.{}", shape),
        *layer_inputs(config),
    ]


GEMMA3N = Family(
    "gemma3n",
    "gemma3n_text",
    "Gemma3nForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads(), keys.RMS_EPSILON, GELU, Rope(), LocalRope(10_000.0), SlidingLayers(5)),
        Switch("final_logit_softcapping", "final_logit_softcapping", float, 30.0),
        Key("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
        Key("altup.num_inputs", "altup_num_inputs", minimum=2, maximum=64),
        *(Required("altup.active_idx", 0), Fixed("altup_active_idx", 0), Fixed("altup_correct_scale", True)),
        Rule(_read_sizes, _write_sizes),
    ],
    tensors=parts.Decoder(_layer, extra=_streams_and_inputs),
    ignores_lora=("per_layer_model_proj", "altup_router", "altup_proj", "altup_unembd_proj"),
)
