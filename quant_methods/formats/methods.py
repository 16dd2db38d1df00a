"""For each `quant_method`: which tensors mark a quantized module, and which reader takes it.

The config has passed keys.py, which says what each method's may hold.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.tensors import FLOAT_DTYPES, StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EMBEDDINGS
from quant_methods.families.storage import STORAGE
from quant_methods.formats import auto_round, awq, bitsandbytes, compressed, exl3, ggml_modules, gptq, mlx, modelopt
from quant_methods.formats.activation_scales import with_activation_scales
from quant_methods.formats.bitblas import BitblasWeight
from quant_methods.formats.marlin import MarlinWeight
from quant_methods.formats.overrides import Overrides
from quant_methods.formats.paroquant import ParoWeight
from quant_methods.formats.rotation import ROTATED_MODULES, RotatedWeight
from quant_methods.formats.scaled import MXFP4, MXFP8, ScaledFormat, ScaledWeight
from quant_methods.formats.stored import StoredWeight

Weights = Iterator[StoredWeight]

FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")


def _modules_with(checkpoint: Checkpoint, *suffixes: str) -> list[str]:
    split = (key.rpartition(".") for key in checkpoint.tensors)
    return list(dict.fromkeys(name for name, _, suffix in split if name and suffix in suffixes))


def _narrow_modules(checkpoint: Checkpoint) -> dict[str, str]:
    """The modules whose `weight` is not a matrix of ordinary floats, with its dtype."""
    dtypes = {name: checkpoint.tensors[f"{name}.weight"].dtype for name in _modules_with(checkpoint, "weight")}
    return {name: dtype for name, dtype in dtypes.items() if dtype not in (*FLOAT_DTYPES, "float64")}


def _config_values(checkpoint: Checkpoint, key: str) -> list[object]:
    configs = (checkpoint.config, checkpoint.config.get("text_config"))
    return [config.get(key) for config in configs if isinstance(config, dict)]


def _model_types(checkpoint: Checkpoint) -> list[str]:
    return list(map(str, _config_values(checkpoint, "model_type")))


def _dynamic(settings: Settings) -> Overrides:
    rules = {
        text[2:] if text[:2] in ("+:", "-:") else text: rule for text, rule in settings.sections("dynamic").items()
    }
    return Overrides(settings, rules, "dynamic")


def _gptq(checkpoint: Checkpoint, settings: Settings) -> Weights:
    layout, rotation = settings.get("format", "gptq"), settings.get("rotation", "")
    settings_of, tensors = _dynamic(settings), checkpoint.tensors
    is_marlin = layout == "marlin" or settings.get("is_marlin_format", False)
    for name in _modules_with(checkpoint, "qweight", "qzeros", "B", "s", "weight"):
        is_rotated = bool(rotation) and name.endswith(ROTATED_MODULES)
        is_plain = layout != "bitblas" and (f"{name}.qweight" in tensors or f"{name}.qzeros" in tensors)
        if is_plain:
            reader = RotatedWeight if is_rotated else gptq.GptqWeight
            weight = reader(name, tensors, settings_of(name), gptq.gptq_dialect(settings))
            if name.endswith(EMBEDDINGS) and weight.shape[1] in _config_values(checkpoint, "vocab_size"):
                raise CheckpointError(f"{name} is grouped across tokens, as GPTQModel packs embeddings: not supported")
            yield weight
        elif is_rotated:
            raise CheckpointError(f"{name} is not in GPTQ's own layout, which rotation needs")
        elif f"{name}.qweight" in tensors:
            yield BitblasWeight(name, tensors, settings_of(name))
        elif is_marlin and (f"{name}.B" in tensors or f"{name}.s" in tensors):
            yield MarlinWeight(name, tensors, settings_of(name))


def _awq(checkpoint: Checkpoint, settings: Settings) -> Weights:
    return with_activation_scales(_awq_modules(checkpoint, settings), checkpoint.tensors)


def _awq_modules(checkpoint: Checkpoint, settings: Settings) -> Weights:
    is_marlin, settings_of = settings.get("format", "") == "marlin", _dynamic(settings)
    for name in _modules_with(checkpoint, "qweight", "qzeros"):
        if is_marlin and f"{name}.qzeros" not in checkpoint.tensors:
            yield MarlinWeight(name, checkpoint.tensors, settings_of(name), "qweight", "scales")
        else:
            yield awq.read_awq(name, checkpoint.tensors, settings_of(name))


def _paroquant(checkpoint: Checkpoint, settings: Settings) -> Weights:
    settings_of = _dynamic(settings)
    return (ParoWeight(name, checkpoint.tensors, settings_of(name)) for name in _modules_with(checkpoint, "qweight"))


def _auto_round(checkpoint: Checkpoint, settings: Settings) -> Weights:
    return auto_round.read_modules(_modules_with(checkpoint, "qweight", "qzeros"), checkpoint.tensors, settings)


def _exl3(checkpoint: Checkpoint, settings: Settings) -> Weights:
    rescaled = [name for name in _model_types(checkpoint) if name in STORAGE and STORAGE[name].rescaled_in_exl3]
    if rescaled:
        raise CheckpointError(
            f"EXL3 checkpoints of {rescaled[0]} are not supported: exllamav3 rescales their experts by a factor that "
            "the checkpoint does not record"
        )
    # A module that has lost its marker would pass for 3inst.
    codebook = settings.get("codebook", "")
    is_marked = codebook in exl3.MULTIPLIERS and _modules_with(checkpoint, codebook)
    for name in _modules_with(checkpoint, "trellis", "su", "sv", "signs"):
        yield exl3.read_exl3(name, checkpoint.tensors, codebook if is_marked else "3inst")


def _compressed_tensors(checkpoint: Checkpoint, settings: Settings) -> Weights:
    scheme_of = compressed.Schemes(settings)
    for name in dict.fromkeys([*_modules_with(checkpoint, "weight_packed"), *_narrow_modules(checkpoint)]):
        yield compressed.read_compressed(name, checkpoint.tensors, scheme_of(name))


def _fp8(checkpoint: Checkpoint, settings: Settings) -> Weights:
    expert_dtypes = [settings.values.get("expert_dtype"), *_config_values(checkpoint, "expert_dtype")]
    has_fp4_experts = "fp4" in expert_dtypes or "deepseek_v4" in _model_types(checkpoint)
    # Only GPTQModel writes these keys, and its scales divide.
    divides = "weight_scale_semantics" in settings.values or "weight_scale_method" in settings.values
    settings_of = _dynamic(settings) if divides else Overrides(settings, {}, "dynamic")
    for name, dtype in _narrow_modules(checkpoint).items():
        suffix = next((suffix for suffix in FP8_SCALES if f"{name}.{suffix}" in checkpoint.tensors), FP8_SCALES[0])
        if has_fp4_experts and "int8" in dtype and ".experts." in name:
            scaled = replace(MXFP4, scale=suffix)
        else:
            block = _fp8_block(settings_of(name), checkpoint.tensors.get(f"{name}.{suffix}"))
            scaled = ScaledFormat("FP8", 8, scale=suffix, block=block, scale_divides=divides)
        yield ScaledWeight(name, checkpoint.tensors, scaled)


def _fp8_block(settings: Settings, scale: StoredTensor | None) -> tuple[int, int] | None:
    if scale and len(scale.shape) < 2:  # as an embedding's is, among layers that have blocks
        return None
    if "weight_block_size" in settings.values:
        return settings.block("weight_block_size")
    return MXFP8.block if settings.method == "mxfp8" else None


def _modelopt(checkpoint: Checkpoint, settings: Settings) -> Weights:
    return modelopt.read_modules(_narrow_modules(checkpoint), checkpoint.tensors, settings)


def _mxfp4(checkpoint: Checkpoint, settings: Settings) -> Weights:
    return (ScaledWeight(name, checkpoint.tensors, MXFP4) for name in _narrow_modules(checkpoint))


def _bitsandbytes(checkpoint: Checkpoint, settings: Settings) -> Weights:
    for weight in _modules_with(checkpoint, "absmax"):
        yield bitsandbytes.FourBitWeight(weight.removesuffix(".weight"), checkpoint.tensors)
    for name in _modules_with(checkpoint, "SCB"):
        yield bitsandbytes.EightBitWeight(name, checkpoint.tensors)


def _mlx(checkpoint: Checkpoint, settings: Settings) -> Weights:
    plain = [name for name, storage in STORAGE.items() if storage.plain_in_mlx]
    model_type = _model_types(checkpoint)[0]
    if model_type not in plain:
        raise CheckpointError(f"MLX checkpoints of {model_type} are not supported, only {', '.join(plain)}")
    return (mlx.read_mlx(name, checkpoint.tensors, settings) for name in _narrow_modules(checkpoint))


def _qx(checkpoint: Checkpoint, settings: Settings) -> Weights:
    return ggml_modules.read_modules(checkpoint.tensors)


METHODS: dict[str, Callable[[Checkpoint, Settings], Weights]] = {
    "gptq": _gptq,
    "awq": _awq,
    "exl3": _exl3,
    "auto-round": _auto_round,
    "paroquant": _paroquant,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp8": _fp8,
    "fbgemm-fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
    "mlx": _mlx,
    "qx": _qx,
}
