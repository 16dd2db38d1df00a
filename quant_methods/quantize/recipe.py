"""What to make of a model, and the report of what became of each layer. This imports no torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quant_methods.families.names import HEAD
from quant_methods.quantize.ggml.mixes import BLOCK_SIZES, MIXES, mix_name
from quant_methods.quantize.schemes import AWQ_VERSIONS, GPTQ_FORMATS, Scheme, unsupported_reason
from quant_methods.weights.matrices import CODEBOOKS

FORMATS = ("exl3", *GPTQ_FORMATS, *AWQ_VERSIONS, "gguf")
GROUP_SIZES = (128, 64, 32)
EXL3_HEAD_BITS = 6

Shapes = Mapping[str, tuple[int, int]]


class LayerReport(NamedTuple):
    """What quantizing did to one layer.

    Attributes:
        name: of the module, or of the GGUF tensor.
        bits: a weight.
        error: the relative L2 error of its outputs on the calibration text. Without text, that of its weights.
        note: what did not go as usual, if anything.
    """

    name: str
    bits: float
    error: float
    note: str = ""


# Called with the stage's name, its work done and in all, and the layer that has just been finished, if any.
Progress = Callable[[str, int, int, LayerReport | None], None]


@dataclass(frozen=True)
class Recipe:
    """The format that `quantize` is to write, and its settings.

    Example:
        ```python
        Recipe("gguf", type="Q4_K_M")
        Recipe("gptq", bits=4, group_size=128)
        ```

    Args:
        format: "exl3", "gptq", "gptq-v2", "awq", "awq-gemv", "awq-gemv-fast" or "gguf".
        bits: EXL3 takes any average from 1 to 8; GPTQ 2, 3, 4 or 8; AWQ 4.
        method: "rtn" rounds to nearest and needs no calibration. The default is the format's own method.
            GGUF also takes "gptq", which folds no channel scales, so that the original model's adapters still fit.
        head_bits: of the output head. By default EXL3 gives an untied head 6 bits, and others stay dense, as with 16.
        group_size: inputs that share a scale, or -1 for a row. By default the first of 128, 64 and 32 that fits.
        sym: fix the zero points in the middle. The default is true for GPTQ and false for AWQ.
        act_order: GPTQ forms its groups in order of the inputs' importance.
        codebook: EXL3's "mul1" (the default), "mcg" or "3inst".
        rows: of calibration tokens. By default at least 32, and 8 tokens for each input of the widest layer.
        row_length: tokens in a row, if the model holds that many.
        seed: decides the calibration rows and EXL3's signs.
        type: of a GGUF file, as llama-quantize names it, such as "Q4_K_M".
        size: of a GGUF file in bytes, in place of a `type`. Each tensor gets the type that spends them best.
    """

    format: str
    bits: float = 4
    method: str | None = None
    head_bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    act_order: bool = False
    codebook: str | None = None
    rows: int | None = None
    row_length: int = 256
    seed: int = 0
    type: str | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(f"the format is one of {', '.join(FORMATS)}, not {self.format!r}")
        family = self.format.partition("-")[0]
        method = "gptq" if family == "gguf" else family
        if self.method not in (None, "rtn", method):
            raise ValueError(f"{self.format} is made by the method {method} or rtn, not {self.method!r}")
        applies = {
            "group_size": family in ("gptq", "awq"),
            "sym": family in ("gptq", "awq"),
            "codebook": family == "exl3",
            "head_bits": family in ("exl3", "gptq"),
            "type": family == "gguf",
            "size": family == "gguf",
        }
        for option, allowed in applies.items():
            if not allowed and getattr(self, option) is not None:
                raise ValueError(f"{option} does not apply to {self.format}")
        if self.act_order and (family, self.algorithm) != ("gptq", "gptq"):
            raise ValueError("act_order applies to the method gptq alone, in GPTQ's formats")
        if self.codebook not in (None, *CODEBOOKS):
            raise ValueError(f"the codebook is one of {', '.join(CODEBOOKS)}, not {self.codebook!r}")
        if self.group_size is not None and self.group_size < 1 and self.group_size != -1:
            raise ValueError(f"group_size is positive, or -1 for a whole row, not {self.group_size}")
        if self.row_length < 3 or (self.rows is not None and self.rows < 1):
            raise ValueError("calibration needs at least one row of three tokens")
        if family == "gguf":
            self._check_gguf()
        else:
            self._check_bits(family)

    def _check_gguf(self) -> None:
        if (self.type is None) == (self.size is None) or self.bits != Recipe.bits:
            raise ValueError("gguf takes either a type, such as Q4_K_M, or a size, and no bits")
        if self.type is not None:
            object.__setattr__(self, "type", mix_name(self.type))
        elif self.method == "rtn":
            raise ValueError("a size is filled by measuring the model on text, which the method rtn does not do")
        elif not isinstance(self.size, int) or self.size < 1:
            raise ValueError(f"size is a positive whole number of bytes, not {self.size!r}")

    def _check_bits(self, family: str) -> None:
        choices = {"exl3": tuple(range(1, 9)), "gptq": (2, 3, 4, 8), "awq": (4,)}[family]
        if not (1 <= self.bits <= 8 if family == "exl3" else self.bits in choices):
            raise ValueError(f"{self.format} takes {', '.join(map(str, choices))} bits, not {self.bits:g}")
        if self.head_bits not in (None, 16, *choices):
            raise ValueError(f"head_bits is one of {', '.join(map(str, choices))} or 16, not {self.head_bits}")

    @property
    def algorithm(self) -> str:
        return self.method or self.format.partition("-")[0]

    @property
    def is_packed(self) -> bool:
        """False for GGUF's F16, BF16 and F32."""
        return self.type is None or MIXES[self.type].usual in BLOCK_SIZES

    @property
    def exl3_codebook(self) -> str:
        return self.codebook or "mul1"

    def holds(self, shape: tuple[int, int]) -> bool:
        """Whether to quantize a matrix [out, in]. With a `group_size`, one that does not fit is an error instead."""
        if self.format == "exl3" or self.group_size:
            return True
        return unsupported_reason(self.format, shape, Scheme(int(self.bits), GROUP_SIZES[-1], False, False)) is None

    def schemes(self, blocks: Sequence[Shapes], head: tuple[int, int] | None, tied: bool) -> dict[str, Scheme]:
        """For each matrix [out, in] of each block, and for the head if it is to be quantized."""
        shapes = {name: shape for block in blocks for name, shape in block.items()}
        bits = _spread_bits(blocks, self.bits)
        head_bits = self.head_bits or (EXL3_HEAD_BITS if self.format == "exl3" and head and not tied else 16)
        if head_bits != 16:
            if head is None:
                raise ValueError(f"head_bits does not apply: the model has no linear layer named {HEAD}")
            shapes[HEAD], bits[HEAD] = head, head_bits
        if self.format == "exl3":
            return {name: Scheme(bits[name], -1, True, False) for name in shapes}

        common = math.gcd(*(columns for _, columns in shapes.values()))
        size = self.group_size or next((size for size in GROUP_SIZES if common % size == 0), GROUP_SIZES[-1])
        sym = self.format in GPTQ_FORMATS if self.sym is None else self.sym
        schemes = {name: Scheme(bits[name], size, sym, self.act_order and size > 0) for name in shapes}
        for name, scheme in schemes.items():
            problem = unsupported_reason(self.format, shapes[name], scheme)
            if problem:
                raise ValueError(f"{name}: {problem}")
        return schemes


def _spread_bits(blocks: Sequence[Shapes], average: float) -> dict[str, int]:
    """Whole rates whose mean is at most `average`. Attention is promoted first, and outer blocks before inner ones."""
    sizes = {name: math.prod(shape) for block in blocks for name, shape in block.items()}
    bits = dict.fromkeys(sizes, int(average))
    budget = round(average % 1 * sum(sizes.values()))
    groups: dict[tuple[bool, int, int, bool], list[str]] = {}
    for index, block in enumerate(blocks):
        for name in block:
            is_attention = "att" in name.rpartition(".")[0].lower()
            depth = min(index, len(blocks) - 1 - index)
            groups.setdefault((not is_attention, depth, index, "down" not in name), []).append(name)
    for _, names in sorted(groups.items()):
        cost = sum(sizes[name] for name in names)
        if cost <= budget:
            budget -= cost
            bits |= dict.fromkeys(names, int(average) + 1)
    return bits
