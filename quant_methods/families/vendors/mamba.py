"""Mamba, Falcon Mamba and Mamba 2, which have no attention and no MLP."""

from __future__ import annotations

from collections.abc import Callable

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Required, Rule
from quant_methods.families.spec import Config, Entries, Family

NORMS_STATES = "ssm.dt_b_c_rms"
NO_ATTENTION = (
    *(keys.LAYERS, keys.VOCABULARY, keys.WIDTH, keys.RMS_EPSILON, keys.SILU),
    Rule(lambda file, config: {}, lambda config: {"context_length": 2**20}),  # llama.cpp needs one
    *(Required("feed_forward_length", 0), Required("attention.head_count", 0)),
)


def _backbone(mixer: Callable[[Config, str], Entries]) -> parts.Decoder:
    return parts.Decoder(
        lambda config, index: [*parts.norms(config, {"attn_norm": "norm"}), *mixer(config, "mixer")],
        embedding="backbone.embeddings",
        layers="backbone.layers",
        norm="backbone.norm_f",
    )


MAMBA = Family(
    "mamba",
    "mamba",
    "MambaForCausalLM",
    keys=[*NO_ATTENTION, *keys.MAMBA, Required(NORMS_STATES, False)],
    tensors=_backbone(parts.mamba),
    renames={
        "rms_norm_eps": "layer_norm_epsilon",
        "mamba_expand": "expand",
        "mamba_d_state": "state_size",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_rank": "time_step_rank",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_proj_bias": "use_bias",
    },
    unused=("context_length",),
)
FALCON_MAMBA = MAMBA.derive(
    "mamba",
    "falcon_mamba",
    "FalconMambaForCausalLM",
    keys=[*NO_ATTENTION, *keys.MAMBA, Required(NORMS_STATES, True), Fixed("mixer_rms_eps", 1e-6)],
    if_file=lambda file: file.flag(NORMS_STATES, False),
)
MAMBA2 = MAMBA.derive(
    "mamba2",
    "mamba2",
    "Mamba2ForCausalLM",
    keys=[*NO_ATTENTION, *keys.MAMBA2, keys.MAMBA_EXPANSION],
    tensors=_backbone(parts.mamba2),
    renames=MAMBA.renames | {"mamba_n_heads": "num_heads", "mamba_d_head": "head_dim", "mamba_n_groups": "n_groups"},
    needs_transformers=keys.norms_mamba_groups,
)
