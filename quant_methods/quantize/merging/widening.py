"""Gives the adapted modules of a GPTQ or EXL3 checkpoint more bits, and says so in its configs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.settings import SIDE_FILES, Settings
from quant_methods.checkpoint.writing.writer import CheckpointWriter
from quant_methods.errors import CheckpointError
from quant_methods.formats.gptq import DIALECTS, GptqWeight
from quant_methods.formats.stored import StoredWeight
from quant_methods.inspection.architecture import config_sections
from quant_methods.quantize.hessian import Hessian
from quant_methods.quantize.layer import exl3_config, quantize_layer
from quant_methods.quantize.merging.survival import Survival
from quant_methods.quantize.recipe import Recipe
from quant_methods.quantize.schemes import GPTQ_FORMATS, Scheme, unsupported_reason
from quant_methods.weights.matrices import Grouped, RowTrellis, Trellis


def bits_of(weight: StoredWeight) -> float:
    matrix = weight.layout.parts[0].matrix
    if isinstance(matrix, Trellis):
        return matrix.half_bits / 2
    return matrix.bits if isinstance(matrix, Grouped | RowTrellis) else 16


class Widener:
    """`schemes` has the modules that are quantized afresh: those of `adapted` with fewer than `bits`."""

    def __init__(self, checkpoint: Checkpoint, adapted: Sequence[StoredWeight], bits: int | None) -> None:
        self._settings, self._bits = Settings(checkpoint.quantization), bits or 0
        self._recipes: dict[str, Recipe] = {}
        self._shapes = {weight.name: weight.shape for weight in adapted}
        self.schemes: dict[str, Scheme] = {}
        if bits is None:
            return
        Recipe(self._settings.method, bits)  # refuses a width that the format lacks
        for weight in adapted:
            if bits_of(weight) < bits:
                self._recipes[weight.name], self.schemes[weight.name] = self._plan(weight)

    def _plan(self, weight: StoredWeight) -> tuple[Recipe, Scheme]:
        part = weight.layout.parts[0]
        matrix = part.matrix
        if isinstance(matrix, Trellis):
            return Recipe("exl3", self._bits, codebook=matrix.codebook), Scheme(self._bits, -1, True, False)
        if type(weight) is GptqWeight and isinstance(matrix, Grouped) and not matrix.ragged_groups:
            format = next((name for name in GPTQ_FORMATS if DIALECTS[name] == weight.dialect), None)
            size = matrix.group_size if matrix.groups > 1 else -1
            scheme = Scheme(self._bits, size, weight.symmetric, part.permuted)
            if format and weight.word_size == 4 and not unsupported_reason(format, weight.shape, scheme):
                return Recipe(format, self._bits), scheme
        raise CheckpointError(f"qx cannot widen {weight.name} ({weight.format}). `--bits` quantizes the model afresh")

    def merge(
        self, weight: StoredWeight, base: Tensor, update: Tensor, seen: Hessian | None
    ) -> tuple[dict[str, Tensor], Survival]:
        device = seen.mean_magnitudes().device if seen else torch.device("cpu")
        name = weight.name
        layer = quantize_layer(name, (base + update).to(device), seen, self.schemes[name], self._recipes[name])
        return layer.tensors, Survival.of(layer.weight.cpu(), base, update, seen.mean().cpu() if seen else None)

    def describe(self, config: dict[str, Any], writer: CheckpointWriter) -> None:
        """Changes `config`, and the side files that have been copied."""
        if not self.schemes:
            return
        for section in config_sections(config):
            if isinstance(section.get("quantization_config"), dict):
                self._amend(section["quantization_config"])
        for name in SIDE_FILES:
            if (writer.side_folder / name).is_file():
                writer.write_json(name, self._amend(read_json(writer.side_folder / name)))

    def _amend(self, settings: dict[str, Any]) -> dict[str, Any]:
        if self._settings.method == "gptq":  # the first pattern that matches wins
            rules = {f"+:{re.escape(name)}$": _rule(scheme) for name, scheme in self.schemes.items()}
            others = {key: rule for key, rule in (settings.get("dynamic") or {}).items() if key not in rules}
            settings["dynamic"] = rules | others
            return settings
        for name, scheme in self.schemes.items():
            own = exl3_config(self._recipes[name], {name: scheme}, self._shapes)
            settings |= {key: own[key] for key in ("head_bits",) if key in own}
            if "tensor_storage" in settings:
                settings["tensor_storage"] |= own["tensor_storage"]
        return settings


def _rule(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.sym, "desc_act": scheme.act_order}
