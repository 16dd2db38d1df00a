"""For each `quant_method`: which tensors mark a quantized module, and which reader takes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from quant_methods.checkpoint.contents import QX_FORMAT, Checkpoint
from quant_methods.checkpoint.settings import Settings
from quant_methods.errors import CheckpointError
from quant_methods.formats import awq, exl3, ggml, gptq
from quant_methods.formats.overrides import Overrides
from quant_methods.formats.stored import StoredWeight

Weights = Iterator[StoredWeight]


def modules_with(checkpoint: Checkpoint, *suffixes: str) -> list[str]:
    """The modules that have any of these tensors."""
    split = (key.rpartition(".") for key in checkpoint.tensors)
    return list(dict.fromkeys(name for name, _, suffix in split if name and suffix in suffixes))


def require_choice(settings: Settings, key: str, choices: tuple[str, ...]) -> str:
    """The value of a key, whose default is the first choice."""
    if (value := settings.get(key, choices[0])) not in choices:
        problem = f"{settings.method} with {settings.spellings[key]} {value!r} is not supported"
        raise CheckpointError(f"{problem}, only {', '.join(choices)}")
    return value


def _dynamic(settings: Settings) -> Overrides:
    rules = settings.sections("dynamic").items()
    return Overrides(
        settings, {text[2:] if text[:2] in ("+:", "-:") else text: rule for text, rule in rules}, "dynamic"
    )


def _gptq(checkpoint: Checkpoint, settings: Settings) -> Weights:
    require_choice(settings, "format", tuple(gptq.DIALECTS))
    if settings.get("rotation", ""):
        raise CheckpointError("GPTQ with rotation is not supported")
    settings_of = _dynamic(settings)
    for name in modules_with(checkpoint, "qweight", "qzeros"):
        yield gptq.GptqWeight(name, checkpoint.tensors, settings_of(name), gptq.gptq_dialect(settings))


def _awq(checkpoint: Checkpoint, settings: Settings) -> Weights:
    require_choice(settings, "format", ("gemm", "gemv", "gemv-fast", "llm-awq", "exllama", "ipex"))
    settings_of = _dynamic(settings)
    for name in modules_with(checkpoint, "qweight", "qzeros"):
        yield awq.read_awq(name, checkpoint.tensors, settings_of(name))


def _exl3(checkpoint: Checkpoint, settings: Settings) -> Weights:
    for config in checkpoint.config, checkpoint.config.get("text_config"):
        if isinstance(config, dict) and config.get("model_type") in exl3.RESCALED_MODEL_TYPES:
            raise CheckpointError(
                f"EXL3 checkpoints of {config['model_type']} are not supported: exllamav3 rescales their experts by a "
                "factor that the checkpoint does not record"
            )
    return (exl3.read_exl3(name, checkpoint.tensors) for name in modules_with(checkpoint, "trellis"))


def _qx(checkpoint: Checkpoint, settings: Settings) -> Weights:
    if (version := settings.get("format_version", 1)) != QX_FORMAT["format_version"]:
        raise CheckpointError(f"this checkpoint has format_version {version}, which needs a newer qx")
    for key in checkpoint.tensors:
        name, _, suffix = key.rpartition(".")
        if suffix in ggml.TYPES:
            yield ggml.GgmlWeight(name, checkpoint.tensors, suffix)


METHODS: dict[str, Callable[[Checkpoint, Settings], Weights]] = {
    "gptq": _gptq,
    "awq": _awq,
    "exl3": _exl3,
    "qx": _qx,
}
