"""Rotary embeddings: llama.cpp's keys and factor tensors as transformers' `rope_parameters`."""

from __future__ import annotations

import math
from array import array
from typing import Any

from quant_methods.checkpoint.gguf.header import Header
from quant_methods.errors import CheckpointError

FREQUENCY_DIVISORS = "rope_freqs.weight"
LONG_FACTORS = "rope_factors_long.weight"
SHORT_FACTORS = "rope_factors_short.weight"
# The tensors that go into the config, for the architectures in which llama.cpp applies them.
ROPE_TENSORS = {"llama": (FREQUENCY_DIVISORS, LONG_FACTORS, SHORT_FACTORS), "phi3": (LONG_FACTORS, SHORT_FACTORS)}
LLAMA3_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_parameters(header: Header, architecture: str, rotary_dim: int, context: int) -> dict[str, Any]:
    metadata, prefix = header.metadata, f"{architecture}.rope.scaling"
    theta = rope_base(header, f"{architecture}.rope.freq_base", 10_000.0)
    kind = metadata.text(f"{prefix}.type", "linear")
    factor = metadata.number(f"{prefix}.factor", metadata.number(f"{architecture}.rope.scale_linear", 1)) or 1.0
    original_context = metadata.integer(f"{prefix}.original_context_length", context, minimum=0) or context
    magnitude = metadata.number(f"{prefix}.attn_factor", 1)
    tensors = [name for name in ROPE_TENSORS.get(architecture, ()) if name in header.tensors]
    is_long = kind == "longrope" or LONG_FACTORS in tensors or SHORT_FACTORS in tensors
    is_scaled = kind == "yarn" or (kind != "none" and factor != 1)

    if kind not in ("none", "linear", "yarn", "longrope"):
        raise metadata.error(f"{prefix}.type", "qx knows only none, linear, yarn and longrope")
    if is_long + is_scaled + (FREQUENCY_DIVISORS in tensors) > 1:
        raise metadata.error(f"{prefix}.factor", f"qx cannot combine {kind} scaling with {' and '.join(tensors)}")
    if magnitude != 1 and not is_long and kind != "yarn":
        raise metadata.error(f"{prefix}.attn_factor", "qx applies it only with yarn or longrope")
    if is_scaled and architecture == "phi3":
        raise metadata.error(f"{prefix}.factor", "Phi-3 in transformers scales only by longrope")

    scaling: dict[str, Any] = {"rope_type": "default"}
    if is_long:
        long, short = (_read_factors(header, name, rotary_dim) for name in (LONG_FACTORS, SHORT_FACTORS))
        scaling = _longrope(long, short, original_context, context, magnitude)
    elif tensors:
        scaling = _from_divisors(_read_factors(header, FREQUENCY_DIVISORS, rotary_dim), theta, context)
    elif kind == "yarn":
        scaling = _yarn(header, prefix, factor, original_context, magnitude)
    elif is_scaled:
        scaling = {"rope_type": "linear", "factor": factor}
    return {**scaling, "rope_theta": theta}


def rope_base(header: Header, key: str, default: float) -> float:
    if (theta := header.metadata.number(key, default)) <= 1:
        raise header.metadata.error(key, "must exceed 1")
    return theta


def llama3_divisors(parameters: dict[str, Any], rotary_dim: int) -> list[float]:
    """What Llama 3's scaling divides each frequency by: 1 for the fast ones, `factor` for the slow, a blend between."""
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    divisors = []
    for index in range(0, rotary_dim, 2):
        frequency = parameters["rope_theta"] ** (-index / rotary_dim)
        turns = parameters["original_max_position_embeddings"] * frequency / math.tau
        blend = min(max((turns - low) / (high - low), 0), 1)
        divisors.append(1 / (blend + (1 - blend) / parameters["factor"]))
    return divisors


def yarn_magnitude(factor: float) -> float:
    """What YaRN multiplies queries and keys by, unless told otherwise."""
    return 1 + 0.1 * math.log(max(factor, 1))


def _from_divisors(divisors: list[float], theta: float, context: int) -> dict[str, Any]:
    """The file keeps Llama 3's divisors but not its settings. Any other list is a longrope with one set of factors."""
    llama3 = {"rope_type": "llama3", "factor": max(divisors), **LLAMA3_BAND}
    predicted = llama3_divisors({**llama3, "rope_theta": theta}, 2 * len(divisors))
    if all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(predicted, divisors, strict=True)):
        return llama3
    return _longrope(divisors, divisors, context, context, 1.0)


def _longrope(
    long: list[float], short: list[float], original_context: int, context: int, magnitude: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "long_factor": long,
        "short_factor": short,
        "original_max_position_embeddings": original_context,
        "factor": context / original_context,
        "attention_factor": magnitude,
    }


def _yarn(header: Header, prefix: str, factor: float, original_context: int, magnitude: float) -> dict[str, Any]:
    metadata = header.metadata
    yarn: dict[str, Any] = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_context}
    for name in ("beta_fast", "beta_slow"):
        if beta := metadata.number(f"{prefix}.yarn_{name}", 0):
            yarn[name] = beta
    if not metadata.flag(f"{prefix}.yarn_truncate", True):
        yarn["truncate"] = False
    usual = yarn_magnitude(factor)
    stated = metadata.number(f"{prefix}.yarn_attn_factor", usual)
    if stated < 1:
        # The converter fills this key from either transformers' `attention_factor` or vLLM's `attn_factor`.
        raise metadata.error(f"{prefix}.yarn_attn_factor", "the file does not say whether it replaces or scales YaRN's")
    if stated * magnitude != usual:
        yarn["attention_factor"] = stated * magnitude
    return yarn


def _read_factors(header: Header, name: str, rotary_dim: int) -> list[float]:
    if (tensor := header.tensors.get(name)) is None:
        raise CheckpointError(f"{header.path} asks for longrope, but has no tensor {name}")
    if (tensor.type_name, tensor.shape) != ("float32", (rotary_dim // 2,)):
        raise CheckpointError(
            f"{tensor.path}: {name} is {tensor.type_name} {list(tensor.shape)}, but must be float32 [{rotary_dim // 2}]"
        )
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset)
        factors = array("f", file.read(tensor.nbytes)).tolist()
    if not all(0 < factor < math.inf for factor in factors):
        raise CheckpointError(f"{tensor.path}: {name} holds a value that is not finite and positive")
    return factors
