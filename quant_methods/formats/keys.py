"""Judges each key of a quantization config. A setting can change what weights mean and yet add no tensor.

A key is read by its method's reader, harmless, refused, or else unknown, which earns a warning.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from quant_methods.checkpoint.contents import QX_FORMAT
from quant_methods.checkpoint.harmless_keys import HARMLESS_KEYS
from quant_methods.checkpoint.settings import Settings
from quant_methods.errors import CheckpointError
from quant_methods.families.names import HEADS
from quant_methods.formats import auto_round, awq, compressed, gptq, mlx, modelopt

ROTATES = "the model needs rotations at run time that the checkpoint does not hold"
# Unless a method reads them, at any depth.
REFUSED = {
    **dict.fromkeys(("rotation", "rotation_config", "rotation_configs", "hadamard_config"), ROTATES),
    "transform_config": "only compressed-tensors' transforms that are folded into the weights are",
    **dict.fromkeys(("sub_block_structure", "scale_block_structure"), "it belongs to a codebook format"),
    "has_zero_point": "ModelOpt's zero points are not read",
    "lora_rank": "SVDQuant's low-rank residuals are not read",
    **dict.fromkeys(("packing", "block_payload_bytes", "effective_bits"), "ModelOpt's ggml blocks are not read"),
    "global_scale": "MLX's second level of scales is not read",
}


@dataclass(frozen=True)
class Keys:
    """What one object of a config may hold, besides the harmless keys."""

    plain: Collection[str] = ()
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # any other value is refused
    objects: Mapping[str, Keys] = field(default_factory=dict)
    entries: Mapping[str, Keys] = field(default_factory=dict)  # objects of objects, under names of the writer's choice
    check: Callable[[Settings], object] = lambda settings: None


def _refuse_online_spinquant(settings: Settings) -> None:
    if settings.get("r4", False) or (settings.get("r1", True) and settings.get("online_r1_rotation", True)):
        raise CheckpointError(f"{settings.source} is not supported: the model needs rotations at run time")


def _refuse_newer_format(settings: Settings) -> None:
    version = settings.get("format_version", 1)
    if version != QX_FORMAT["format_version"]:
        raise CheckpointError(f"this checkpoint has format_version {version}, which needs a newer qx")


# R1 and R2 can be folded into the weights. R3 turns queries and keys alike, which leaves their products as they were.
_SPINQUANT = Keys(
    (
        *("algorithm", "r1", "r2", "r3", "r4", "online_r1_rotation", "rotation_size", "trainable_rotation"),
        *("random_r1", "random_r2", "random_r3", "random_r4", "head_dim", "hidden_size", "intermediate_size"),
    ),
    check=_refuse_online_spinquant,
)
_LAYER = Keys(("adapter",))  # GPTQModel's rank for an adapter that it saves apart
_PER_LAYER = {"dynamic": _LAYER, "extra_config": _LAYER}

_SCALES = {"weight_scale_semantics": ("inverse",), "weight_scale_method": ("row", "tensor", "block")}
_FP8 = Keys(
    ("weight_block_size",),
    _SCALES | {"expert_dtype": ("fp8", "fp4")},
    entries=_PER_LAYER | {"dynamic": Keys(("weight_block_size", "adapter"), _SCALES)},
)

_WEIGHTS = Keys(
    ("block_structure", "dynamic", "actorder", "zp_dtype", "observer", "observer_kwargs"),
    {"type": ("int", "float"), "strategy": compressed.STRATEGIES},
)
_GROUP = ("targets", "input_activations", "output_activations")
_TRANSFORM = Keys(("type", "apply", "randomize", "requires_grad", "head_dim", "precision"))
_COMPRESSED_TENSORS = Keys(
    choices={"format": compressed.FORMATS},
    objects={
        "transform_config": Keys(entries={"config_groups": _TRANSFORM}, check=compressed.refuse_online_transforms),
        "sparsity_config": Keys(
            ("targets", "global_sparsity", "sparsity_structure", "registry_requires_subclass"), {"format": ("dense",)}
        ),
        # Pruned experts are simply absent, and the model's config must agree. `method` is spelled as Settings does.
        "moe_sparsity_config": Keys(("num_experts",), {"quant_method": ("prune",)}),
    },
    entries={"config_groups": Keys(_GROUP, {"format": compressed.FORMATS}, {"weights": _WEIGHTS})},
)
_ALGORITHMS = {"quant_algo": modelopt.ALGORITHMS}
_MODELOPT = Keys(
    choices=_ALGORITHMS,
    entries={
        "config_groups": Keys(_GROUP, _ALGORITHMS, {"weights": _WEIGHTS}),
        "quantized_layers": Keys(choices=_ALGORITHMS),
    },
)
_MLX = Keys(choices={"mode": mlx.MODES})

KEYS = {
    "gptq": Keys(choices={"format": gptq.FORMATS, "rotation": ("hadamard", "random")}, entries=_PER_LAYER),
    "awq": Keys(choices={"format": awq.FORMATS}, entries=_PER_LAYER),
    "exl3": Keys(entries=_PER_LAYER),
    "auto-round": Keys(choices={"data_type": auto_round.DATA_TYPES}, entries=_PER_LAYER, check=auto_round.packing_of),
    "paroquant": Keys(entries=_PER_LAYER),
    "compressed-tensors": _COMPRESSED_TENSORS,
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm-fp8"), _FP8),
    "modelopt": _MODELOPT,
    "mxfp4": Keys(),
    "bitsandbytes": Keys(entries=_PER_LAYER),
    "mlx": _MLX,
    "qx": Keys(("format_version",), check=_refuse_newer_format),
}


def unknown_keys(settings: Settings) -> list[str]:
    """The keys that qx knows nothing of, each once, as paths. Those that it knows it cannot follow are refused."""
    keys = KEYS[settings.method]
    objects = {**keys.objects, "spinquant_config": _SPINQUANT}  # AutoRound writes it under any method
    plain = {*keys.plain, "quant_method"}
    if settings.method == "mlx":  # any module's name is a key, for its own settings or for `false`
        modules = {key: value for key, value in settings.values.items() if _is_mlx_module(key, value)}
        objects |= {key: _MLX for key, value in modules.items() if isinstance(value, dict)}
        plain |= modules.keys()
    return list(dict.fromkeys(_unknown(settings, replace(keys, plain=plain, objects=objects))))


def _is_mlx_module(key: str, value: object) -> bool:
    return "." in key or key in HEADS or (isinstance(value, dict) and "bits" in value)


def _unknown(settings: Settings, keys: Keys, path: str = "") -> Iterator[str]:
    keys.check(settings)
    for key, value in settings.values.items():
        spelling = settings.spellings[key]
        if key in keys.choices:
            settings.choice(key, keys.choices[key])
        elif key in keys.objects:
            yield from _unknown(settings.section(key), keys.objects[key], f"{path}{spelling}.")
        elif key in keys.entries and isinstance(value, dict):
            for entry in settings.sections(key).values():
                yield from _unknown(entry, keys.entries[key], f"{path}{spelling}.*.")
        elif key in REFUSED:
            if value:
                raise CheckpointError(f"{settings.source}: {spelling} is not supported: {REFUSED[key]}")
        elif key not in HARMLESS_KEYS and key not in keys.plain:
            yield path + spelling
