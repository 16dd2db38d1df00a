"""The type that each tensor gets in a file of a named type, such as Q4_K_M: the same as from llama-quantize."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from quant_methods.checkpoint.gguf.types import BLOCK_TYPES

Shapes = Mapping[str, tuple[int, ...]]


class Mix(NamedTuple):
    number: int  # general.file_type
    usual: str  # the type of most matrices


MIXES = {
    "Q2_K": Mix(10, "q2_k"),
    "Q3_K_S": Mix(11, "q3_k"),
    "Q3_K_M": Mix(12, "q3_k"),
    "Q3_K_L": Mix(13, "q3_k"),
    "IQ4_XS": Mix(30, "iq4_xs"),
    "IQ4_NL": Mix(25, "iq4_nl"),
    "Q4_0": Mix(2, "q4_0"),
    "Q4_1": Mix(3, "q4_1"),
    "Q4_K_S": Mix(14, "q4_k"),
    "Q4_K_M": Mix(15, "q4_k"),
    "Q5_0": Mix(8, "q5_0"),
    "Q5_1": Mix(9, "q5_1"),
    "Q5_K_S": Mix(16, "q5_k"),
    "Q5_K_M": Mix(17, "q5_k"),
    "Q6_K": Mix(18, "q6_k"),
    "Q8_0": Mix(7, "q8_0"),
    "MXFP4_MOE": Mix(38, "mxfp4"),
    "F16": Mix(1, "float16"),
    "BF16": Mix(32, "bfloat16"),
    "F32": Mix(0, "float32"),
}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
BLOCK_SIZES = {block.name: block.weights for block in BLOCK_TYPES.values()}
# For rows that are no multiple of 256.
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"}

HEAD, EMBEDDING = "output.weight", "token_embd.weight"
# llama.cpp's converter writes the first in float32, and llama-quantize leaves both as they come.
_FLOAT32 = re.compile(r"(_norm|ffn_gate_inp(_shexp)?|position_embd|token_types|shortconv\.conv)\.weight$|ssm_conv1d")
_UNQUANTIZED = re.compile(r"altup|laurel|per_layer_model_proj|attn_rel_b\.weight|\.rel_pos|\.patch_(embd|merger)")
_BARE = re.compile(r"(hc_(attn_|ffn_)?fn|compressor_ape)\.weight$")  # small, and dense in transformers in any case
_VALUES = re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight")


def mix_name(text: str) -> str:
    name = ALIASES.get(text.upper(), text.upper())
    if name not in MIXES:
        raise ValueError(f"the type is one of {', '.join(MIXES)}, not {text!r}")
    return name


def tensor_types(
    mix: str, shapes: Shapes, metadata: Mapping[str, Any], *, has_importance: bool, dense_type: str
) -> dict[str, str]:
    """`dense_type` is for the few matrices that are neither quantized nor wanted in float32."""
    usual = MIXES[mix].usual
    mixer = _Mixer(mix, _Model.of(shapes, metadata), has_importance)
    types = {}
    for name in sorted(shapes, key=_file_order):
        shape = shapes[name]
        if name.endswith("tid2eid.weight"):  # DeepSeek-V4's experts for each token
            types[name] = "int32"
        elif len(shape) < 2 or not name.endswith(".weight") or _FLOAT32.search(name) or _BARE.search(name):
            types[name] = "float32"
        elif usual not in BLOCK_SIZES:
            types[name] = usual
        elif max(shape[:-1]) == 1 or _UNQUANTIZED.search(name):
            types[name] = dense_type
        else:
            types[name] = _fitting(mixer.next_type(name, shape[-1]), shape[-1])
    return {name: types[name] for name in shapes}


def _fitting(wanted: str, columns: int) -> str:
    options = (wanted, FALLBACKS.get(wanted, wanted))
    return next((option for option in options if columns % BLOCK_SIZES[option] == 0), "float16")


def _file_order(name: str) -> tuple[int, str]:
    block = re.match(r"blk\.(\d+)\.", name)
    return int(block[1]) if block else -1, name


@dataclass(frozen=True)
class _Model:
    blocks: int
    value_matrices: int
    experts: int
    queries_a_key: int  # heads, in the first block
    is_tied: bool
    is_falcon: bool
    is_70b: bool

    @staticmethod
    def of(shapes: Shapes, metadata: Mapping[str, Any]) -> _Model:
        architecture = metadata["general.architecture"]

        def first(key: str, default: int = 0) -> int:
            value = metadata.get(f"{architecture}.{key}", default)
            return value if isinstance(value, int) else value[0]

        blocks, heads = first("block_count"), first("attention.head_count")
        key_heads = first("attention.head_count_kv", heads)
        may_be_70b = architecture in ("qwen2", "olmo", "deci") or (architecture == "llama" and heads != key_heads)
        return _Model(
            blocks=blocks,
            value_matrices=sum(_VALUES.search(name) is not None for name in shapes),
            experts=first("expert_count"),
            queries_a_key=heads // key_heads if key_heads else 0,
            is_tied=HEAD not in shapes,
            is_falcon=architecture == "falcon",
            is_70b=may_be_70b and blocks == 80,
        )


@dataclass
class _Mixer:
    """Asked in the file's order, since a matrix's type may depend on how many of its kind came before."""

    mix: str
    model: _Model
    has_importance: bool
    values_seen: int = 0
    downs_seen: int = 0

    def next_type(self, name: str, columns: int) -> str:
        usual, model = MIXES[self.mix].usual, self.model
        if self.mix == "MXFP4_MOE":
            return usual if "_exps." in name or "_chexps." in name else "q8_0"
        if name == HEAD or (model.is_tied and name in (EMBEDDING, f"per_layer_{EMBEDDING}")):
            return "q8_0" if usual == "q8_0" or model.is_falcon or columns % BLOCK_SIZES[usual] else "q6_k"
        if model.experts == 8 and (_VALUES.search(name) or "attn_k.weight" in name):
            return "q8_0"
        if _VALUES.search(name):
            self.values_seen += 1
            chosen = self._of_values(self.values_seen - 1) or usual
            return "q5_k" if model.is_70b and chosen in ("q3_k", "q4_k") else chosen
        if "attn_output.weight" in name:
            return self._of_attention_output() or usual
        if "ffn_down" in name:
            self.downs_seen += 1
            return self._of_down(_file_order(name)[0] if model.experts > 1 else self.downs_seen - 1) or usual
        return usual

    def _of_values(self, index: int) -> str | None:
        is_shared = self.model.queries_a_key >= 4
        match self.mix:
            case "Q2_K":
                return "q4_k" if is_shared else "q3_k"
            case "Q3_K_M":
                return "q5_k" if index < 2 else "q4_k"
            case "Q3_K_L":
                return "q5_k"
            case "IQ4_NL" | "IQ4_XS" if is_shared:
                return "q5_k"
            case "Q4_K_S" if index < 4:
                return "q5_k"
            case "Q4_K_M" | "Q5_K_M" if _is_favoured(index, self.model.value_matrices):
                return "q6_k"
        return None

    def _of_attention_output(self) -> str | None:
        if self.model.is_falcon:
            return "q4_k" if self.mix == "Q3_K_L" else None
        if self.model.experts == 8:
            return "q5_k" if self.mix in ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_NL", "IQ4_XS", "Q4_K_S", "Q4_K_M") else None
        return {"Q2_K": "q3_k", "Q3_K_M": "q4_k", "Q3_K_L": "q5_k"}.get(self.mix)

    def _of_down(self, index: int) -> str | None:
        blocks, is_falcon = self.model.blocks, self.model.is_falcon
        is_first, is_early, is_favoured = index < blocks // 16, index < blocks // 8, _is_favoured(index, blocks)
        match self.mix:
            case "Q2_K":
                return "q3_k"
            case "Q3_K_M" if is_first:
                return "q5_k"
            case "Q3_K_M" if is_favoured or not is_falcon:
                return "q4_k"
            case "Q3_K_L":
                return "q4_k" if is_falcon else "q5_k"
            case "Q4_K_M" if is_favoured and is_falcon and not is_first:
                return "q5_k"
            case "Q4_K_M" | "Q5_K_M" if is_favoured:
                return "q6_k"
            case "Q4_K_S" if is_early and not is_falcon:
                return "q5_k"
            case "IQ4_NL" | "IQ4_XS" if is_early and not self.has_importance:
                return "q5_k"
            case "Q4_0" | "Q5_0" if is_early and self.has_importance:
                return "q4_1" if self.mix == "Q4_0" else "q5_1"
        return None


def _is_favoured(index: int, count: int) -> bool:
    """The first and the last eighth, and every third in between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
