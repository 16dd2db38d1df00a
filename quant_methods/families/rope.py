"""Rotary embeddings: llama.cpp's keys and factor tensors, and transformers' `rope_parameters`."""

from __future__ import annotations

import math
from array import array
from dataclasses import dataclass

from quant_methods.errors import CheckpointError
from quant_methods.families.keys import Required, all_but_every, head_size
from quant_methods.families.spec import Config, File, Keys

DIVISORS = "rope_freqs.weight"
LONG_FACTORS = "rope_factors_long.weight"
SHORT_FACTORS = "rope_factors_short.weight"
LONGROPE = (LONG_FACTORS, SHORT_FACTORS)
SCALING = "rope.scaling"
LOCAL_ROTATED = "rope.dimension_count_swa"
# The bands that Meta has published: Llama 3's, and Llama 4 Scout's, which has no blend.
LLAMA3_BANDS = [
    {"low_freq_factor": 1.0, "high_freq_factor": high, "original_max_position_embeddings": 8192} for high in (4.0, 1.0)
]


@dataclass(frozen=True)
class Rope:
    partial: bool = False  # the model can rotate a part of each head
    tensors: tuple[str, ...] = ()  # the factor tensors that llama.cpp applies in this architecture
    scales: bool = True  # the model takes linear and YaRN scaling
    mscale_unit: float = 0  # `yarn_log_multiplier` is this times YaRN's `mscale_all_dim`
    truncates: bool = True  # YaRN rounds the ends of its ramp, in a file that does not say
    base_key: str = "rope.freq_base"
    default_base: float = 10_000.0

    def read(self, file: File, config: Config) -> Config:
        size = head_size(config)
        if not self.partial:
            Required("rope.dimension_count", size).read(file, config)
        rotated = file.integer("rope.dimension_count", size, maximum=size)
        if rotated % 2:
            raise file.fault(f"heads of {rotated} rotary channels cannot be rotated in pairs")
        base = read_base(file, self.base_key, self.default_base)
        parameters = self._read_scaling(file, rotated, base, config["max_position_embeddings"]) | {"rope_theta": base}
        if self.partial:
            parameters["partial_rotary_factor"] = fraction(rotated, size)
        return {"rope_parameters": parameters}

    def write(self, config: Config) -> Keys:
        parameters = config["rope_parameters"].get("full_attention", config["rope_parameters"])
        rotated = rotated_channels(config, parameters)
        keys = {"rope.dimension_count": rotated, "rope.freq_base": float(parameters["rope_theta"])}
        return keys | self._write_scaling(parameters, rotated)

    def _read_scaling(self, file: File, rotated: int, base: float, context: int) -> Config:
        kind = file.text(f"{SCALING}.type", "linear")
        factor = file.number(f"{SCALING}.factor", file.number("rope.scale_linear", 1)) or 1.0
        original_context = read_original_context(file, context)
        magnitude = file.number(f"{SCALING}.attn_factor", 1)
        tensors = [name for name in self.tensors if file.has_tensor(name)]
        is_long = kind == "longrope" or LONG_FACTORS in tensors or SHORT_FACTORS in tensors
        is_scaled = kind == "yarn" or (kind != "none" and factor != 1)

        if kind not in ("none", "linear", "yarn", "longrope"):
            raise file.error(f"{SCALING}.type", "qx knows only none, linear, yarn and longrope")
        if is_long + is_scaled + (DIVISORS in tensors) > 1:
            raise file.error(f"{SCALING}.factor", f"qx cannot combine {kind} scaling with {' and '.join(tensors)}")
        if magnitude != 1 and not is_long and kind != "yarn":
            raise file.error(f"{SCALING}.attn_factor", "qx applies it only with yarn or longrope")
        if is_scaled and not self.scales:
            raise file.error(f"{SCALING}.factor", f"this model in transformers has no {kind} scaling")

        if is_long:
            long, short = (file.factors(name, rotated // 2) for name in LONGROPE)
            return _longrope(long, short, original_context, context, magnitude)
        if tensors:
            return _from_divisors(file.factors(DIVISORS, rotated // 2), base, context)
        if kind == "yarn":
            return self._read_yarn(file, factor, original_context, magnitude)
        return {"rope_type": "linear", "factor": factor} if is_scaled else {"rope_type": "default"}

    def _read_yarn(self, file: File, factor: float, original_context: int, magnitude: float) -> Config:
        yarn: Config = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_context}
        for name in ("beta_fast", "beta_slow"):
            if beta := file.number(f"{SCALING}.yarn_{name}", 0):
                yarn[name] = beta
        if not file.flag(f"{SCALING}.yarn_truncate", self.truncates):
            yarn["truncate"] = False
        multiplier = file.number(f"{SCALING}.yarn_log_multiplier", 0) if self.mscale_unit else 0
        if multiplier:
            # The file lacks `mscale`. Every published model has the two equal.
            yarn["mscale"] = yarn["mscale_all_dim"] = round(multiplier / self.mscale_unit, 6)
        usual = usual_magnitude(yarn)
        stated = file.number(f"{SCALING}.yarn_attn_factor", usual)
        if stated < 1:
            # The converter fills this key from either transformers' `attention_factor` or vLLM's `attn_factor`.
            raise file.error(
                f"{SCALING}.yarn_attn_factor", "the file does not say whether it replaces or scales YaRN's"
            )
        if not math.isclose(stated * magnitude, usual, rel_tol=1e-6):
            yarn["attention_factor"] = stated * magnitude
        return yarn

    def _write_scaling(self, parameters: Config, rotated: int) -> Keys:
        kind = parameters["rope_type"]
        if kind == "default":
            return {}
        if kind == "llama3":
            return {DIVISORS: _llama3_divisors(parameters, rotated)}
        if kind == "linear":
            return {f"{SCALING}.type": kind, f"{SCALING}.factor": float(parameters["factor"])}
        if kind == "longrope":
            return self._write_longrope(parameters)
        if kind == "yarn":
            return {f"{SCALING}.{key}": value for key, value in self._write_yarn(parameters).items()}
        raise CheckpointError(f"GGUF cannot hold the rope_type {kind!r}")

    def _write_longrope(self, parameters: Config) -> Keys:
        long, short = parameters["long_factor"], parameters["short_factor"]
        if DIVISORS in self.tensors and long == short and parameters["attention_factor"] == parameters["factor"] == 1:
            return {DIVISORS: long}
        return {
            f"{SCALING}.type": "longrope",
            f"{SCALING}.original_context_length": parameters["original_max_position_embeddings"],
            f"{SCALING}.attn_factor": float(parameters["attention_factor"]),
            LONG_FACTORS: long,
            SHORT_FACTORS: short,
        }

    def _write_yarn(self, yarn: Config) -> Keys:
        keys: Keys = {"type": "yarn", "factor": float(yarn["factor"])}
        keys["original_context_length"] = yarn["original_max_position_embeddings"]
        keys |= {f"yarn_{name}": float(yarn[name]) for name in ("beta_fast", "beta_slow") if name in yarn}
        if self.mscale_unit and yarn.get("mscale_all_dim"):
            keys["yarn_log_multiplier"] = self.mscale_unit * yarn["mscale_all_dim"]
        if "attention_factor" in yarn:
            keys["attn_factor"] = yarn["attention_factor"] / usual_magnitude(yarn)
        if not (yarn.get("truncate", True) and self.truncates):
            keys["yarn_truncate"] = yarn.get("truncate", True)
        return keys


@dataclass(frozen=True)
class LocalRope:
    """Sliding layers have a base of their own, and no scaling. It follows the `Rope` of the full layers."""

    default_base: float | None = None  # None: that of the full layers
    base_key: str = "rope.freq_base_swa"
    partial: bool = False  # they too can rotate a part of each head: unless the file says, as much as the full layers

    def read(self, file: File, config: Config) -> Config:
        full = config["rope_parameters"]
        base = read_base(file, self.base_key, self.default_base or full["rope_theta"])
        local = {"rope_type": "default", "rope_theta": base}
        if self.partial:
            size = head_size(config)
            rotated = file.integer(LOCAL_ROTATED, rotated_channels(config, full), maximum=size)
            local["partial_rotary_factor"] = fraction(rotated, size)
        return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}

    def write(self, config: Config) -> Keys:
        local = config["rope_parameters"]["sliding_attention"]
        share = {LOCAL_ROTATED: rotated_channels(config, local)} if self.partial else {}
        return {"rope.freq_base_swa": float(local["rope_theta"]), **share}


@dataclass(frozen=True)
class Sections:
    """How many frequencies follow time, height and width in an image. Text alone has the same position in all three."""

    in_rope: bool = True  # False for a text-only class, whose config only carries them for its image model

    def read(self, file: File, config: Config) -> Config:
        *sections, extra = file.integers("rope.dimension_sections", 4)
        if extra:
            raise file.error("rope.dimension_sections", "transformers has no fourth section")
        if not self.in_rope:
            return {"mrope_section": sections}
        return {"rope_parameters": config["rope_parameters"] | {"mrope_section": sections, "mrope_interleaved": True}}

    def write(self, config: Config) -> Keys:
        holder = config["rope_parameters"] if self.in_rope else config
        return {"rope.dimension_sections": array("i", [*holder["mrope_section"], 0])}


@dataclass(frozen=True)
class RotatedLayers:
    """Unless the file says, every `period`-th layer is not rotated. In `no_rope_layers`, 1 means rotated."""

    period: int

    def read(self, file: File, config: Config) -> Config:
        if file.has_key("attention.rope_pattern"):
            return {"no_rope_layers": file.per_layer("attention.rope_pattern")}
        return {"no_rope_layers": all_but_every(self.period, file.layers)}

    def write(self, config: Config) -> Keys:
        return {"attention.rope_pattern": array("I", config["no_rope_layers"])}


def read_base(file: File, key: str, default: float) -> float:
    base = file.number(key, default)
    if base <= 1:
        raise file.error(key, "must exceed 1")
    return base


def read_original_context(file: File, context: int) -> int:
    return file.integer(f"{SCALING}.original_context_length", context, minimum=0) or context


def rotated_channels(config: Config, parameters: Config) -> int:
    """How many of each head's channels these `rope_parameters` rotate."""
    return int(head_size(config) * parameters.get("partial_rotary_factor", 1))


def with_exact_shares(config: Config) -> Config:
    """A config with rotary settings for each kind of layer, whose shares, such as 0.334, are as a file gives them."""
    exact = {
        kind: rope | {"partial_rotary_factor": fraction(rotated_channels(config, rope), head_size(config))}
        for kind, rope in config["rope_parameters"].items()
    }
    return config | {"rope_parameters": exact}


def fraction(part: int, whole: int) -> float:
    """A factor that gives `part` again, although transformers rounds the product down."""
    exact = part / whole
    return exact if int(whole * exact) == part else (part + 0.5) / whole


def usual_magnitude(yarn: Config) -> float:
    """What YaRN multiplies queries and keys by, unless told otherwise."""
    return 1.0 if yarn.get("mscale_all_dim") else 1 + 0.1 * math.log(max(yarn["factor"], 1))


def _llama3_divisors(parameters: Config, rotated: int) -> list[float]:
    """What Llama 3's scaling divides each frequency by: 1 for the fast ones, `factor` for the slow, a blend between."""
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    divisors = []
    for index in range(0, rotated, 2):
        frequency = parameters["rope_theta"] ** (-index / rotated)
        turns = parameters["original_max_position_embeddings"] * frequency / math.tau
        blend = (turns - low) / (high - low) if low < turns < high else float(turns >= high)
        divisors.append(1 / (blend + (1 - blend) / parameters["factor"]))
    return divisors


def _from_divisors(divisors: list[float], base: float, context: int) -> Config:
    """The file keeps Llama 3's divisors but not its settings. Any other list is a longrope with one set of factors."""
    for band in LLAMA3_BANDS:
        llama3 = {"rope_type": "llama3", "factor": max(divisors), **band}
        predicted = _llama3_divisors({**llama3, "rope_theta": base}, 2 * len(divisors))
        if all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(predicted, divisors, strict=True)):
            return llama3
    return _longrope(divisors, divisors, context, context, 1.0)


def _longrope(long: list[float], short: list[float], original_context: int, context: int, magnitude: float) -> Config:
    return {
        "rope_type": "longrope",
        "long_factor": long,
        "short_factor": short,
        "original_max_position_embeddings": original_context,
        "factor": context / original_context,
        "attention_factor": magnitude,
    }
