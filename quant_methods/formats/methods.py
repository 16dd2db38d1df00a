"""For each `quant_method`: which tensors mark a quantized module, and which reader takes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from quant_methods.checkpoint.contents import QX_FORMAT, Checkpoint
from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.tensors import FLOAT_DTYPES
from quant_methods.errors import CheckpointError
from quant_methods.formats import awq, bitsandbytes, compressed, exl3, ggml_modules, gptq, mlx
from quant_methods.formats.bitblas import BitblasWeight
from quant_methods.formats.marlin import MarlinWeight
from quant_methods.formats.overrides import Overrides
from quant_methods.formats.paroquant import ParoWeight
from quant_methods.formats.rotation import ROTATED_MODULES, RotatedWeight
from quant_methods.formats.scaled import FP8, MXFP4, NVFP4, ScaledWeight
from quant_methods.formats.stacked import read_stack
from quant_methods.formats.stored import StoredWeight

Weights = Iterator[StoredWeight]

MODELOPT_ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8"),
    *("nvfp4", "w4a16_nvfp4", "nvfp4_awq", "mixed_precision"),
)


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
    layout = settings.choice("format", (*gptq.DIALECTS, "marlin", "bitblas"))
    rotation = settings.choice("rotation", ("", "hadamard", "random"))
    settings_of, tensors = _dynamic(settings), checkpoint.tensors
    is_marlin = layout == "marlin" or settings.get("is_marlin_format", False)
    for name in _modules_with(checkpoint, "qweight", "qzeros", "B", "s", "weight"):
        is_rotated = bool(rotation) and name.endswith(ROTATED_MODULES)
        is_plain = layout != "bitblas" and (f"{name}.qweight" in tensors or f"{name}.qzeros" in tensors)
        if is_plain:
            reader = RotatedWeight if is_rotated else gptq.GptqWeight
            weight = reader(name, tensors, settings_of(name), gptq.gptq_dialect(settings))
            if name.endswith(("embed_tokens", "wte")) and weight.shape[1] in _config_values(checkpoint, "vocab_size"):
                raise CheckpointError(f"{name} is grouped across tokens, as GPTQModel packs embeddings: not supported")
            yield weight
        elif is_rotated:
            raise CheckpointError(f"{name} is not in GPTQ's own layout, which rotation needs")
        elif f"{name}.qweight" in tensors:
            yield BitblasWeight(name, tensors, settings_of(name))
        elif is_marlin and (f"{name}.B" in tensors or f"{name}.s" in tensors):
            yield MarlinWeight(name, tensors, settings_of(name))


def _awq(checkpoint: Checkpoint, settings: Settings) -> Weights:
    layout = settings.choice("format", ("gemm", "gemv", "gemv-fast", "llm-awq", "marlin", "exllama", "ipex"))
    settings_of = _dynamic(settings)
    for name in _modules_with(checkpoint, "qweight", "qzeros"):
        if layout == "marlin" and f"{name}.qzeros" not in checkpoint.tensors:
            yield MarlinWeight(name, checkpoint.tensors, settings_of(name), "qweight", "scales")
        else:
            yield awq.read_awq(name, checkpoint.tensors, settings_of(name))


def _paroquant(checkpoint: Checkpoint, settings: Settings) -> Weights:
    settings_of = _dynamic(settings)
    return (ParoWeight(name, checkpoint.tensors, settings_of(name)) for name in _modules_with(checkpoint, "qweight"))


def _auto_round(checkpoint: Checkpoint, settings: Settings) -> Weights:
    settings.choice("data_type", ("int", "int_sym", "int_asym"))
    backend = settings.get("backend", "auto")  # the key's name in early releases
    packing = settings.get("packing_format", "auto_round:auto_gptq" if backend == "auto" else backend)
    kernels = set(packing.replace("auto_", "").split(":")) - {"round", "exllamav2", "tritonv2", "triton", "marlin"}
    if kernels not in (set(), {"gptq"}, {"gptqmodel"}, {"awq"}):
        raise CheckpointError(f"auto-round with packing_format {packing!r} is not supported")
    dialect = gptq.Dialect("field" if kernels == {"gptq"} else "never", planar_bits=())
    by_name = settings.sections("extra_config")
    by_pattern = Overrides(
        settings, {key: rule for key, rule in by_name.items() if set(key) & set("*+[(\\$")}, "extra_config"
    )
    for name in _modules_with(checkpoint, "qweight", "qzeros"):
        own = settings.updated(by_name[name]) if name in by_name else by_pattern(name)
        if kernels == {"awq"}:
            yield awq.read_awq(name, checkpoint.tensors, own)
        else:
            yield gptq.GptqWeight(name, checkpoint.tensors, own, dialect)


def _exl3(checkpoint: Checkpoint, settings: Settings) -> Weights:
    for model_type in set(_model_types(checkpoint)) & set(exl3.RESCALED_MODEL_TYPES):
        raise CheckpointError(
            f"EXL3 checkpoints of {model_type} are not supported: exllamav3 rescales their experts by a factor that "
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
    for name, dtype in _narrow_modules(checkpoint).items():
        scales = ("weight_scale_inv", "weight_scale", "scale")
        scale = next((suffix for suffix in scales if f"{name}.{suffix}" in checkpoint.tensors), scales[0])
        if "int8" in dtype and ".experts." in name and "deepseek_v4" in _model_types(checkpoint):
            yield ScaledWeight(name, checkpoint.tensors, replace(MXFP4, scale=scale))
        else:
            block = settings.block("weight_block_size") if "weight_block_size" in settings.values else None
            yield ScaledWeight(name, checkpoint.tensors, replace(FP8, scale=scale, block=block))


def _modelopt(checkpoint: Checkpoint, settings: Settings) -> Weights:
    settings.choice("quant_algo", MODELOPT_ALGORITHMS)
    for name, dtype in _narrow_modules(checkpoint).items():
        scale = checkpoint.tensors.get(f"{name}.weight_scale")
        if dtype == "uint8":
            spelling = replace(NVFP4, global_scale="weight_scale_2")
        elif scale and scale.dtype in ("uint8", "float8_e8m0fnu"):
            spelling = replace(FP8, block=(1, 32))
        else:
            spelling = replace(FP8, block=(128, 128) if scale and len(scale.shape) == 4 else None)
        yield ScaledWeight(name, checkpoint.tensors, spelling)


def _mxfp4(checkpoint: Checkpoint, settings: Settings) -> Weights:
    for key in checkpoint.tensors:
        if key.endswith("_proj_blocks"):
            yield from read_stack(key.removesuffix("_blocks"), checkpoint.tensors)


def _bitsandbytes(checkpoint: Checkpoint, settings: Settings) -> Weights:
    for weight in _modules_with(checkpoint, "absmax"):
        yield bitsandbytes.FourBitWeight(weight.removesuffix(".weight"), checkpoint.tensors)
    for name in _modules_with(checkpoint, "SCB"):
        yield bitsandbytes.EightBitWeight(name, checkpoint.tensors)


def _mlx(checkpoint: Checkpoint, settings: Settings) -> Weights:
    if (model_type := _model_types(checkpoint)[0]) not in mlx.MODEL_TYPES:
        raise CheckpointError(f"MLX checkpoints of {model_type} are not supported, only {', '.join(mlx.MODEL_TYPES)}")
    return (mlx.read_mlx(name, checkpoint.tensors, settings) for name in _narrow_modules(checkpoint))


def _qx(checkpoint: Checkpoint, settings: Settings) -> Weights:
    if (version := settings.get("format_version", 1)) != QX_FORMAT["format_version"]:
        raise CheckpointError(f"this checkpoint has format_version {version}, which needs a newer qx")
    return ggml_modules.read_modules(checkpoint.tensors)


METHODS: dict[str, Callable[[Checkpoint, Settings], Weights]] = {
    "gptq": _gptq,
    "awq": _awq,
    "exl3": _exl3,
    "auto-round": _auto_round,
    "paroquant": _paroquant,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm-fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
    "mlx": _mlx,
    "qx": _qx,
}
