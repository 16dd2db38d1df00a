"""SmolLM3."""

from __future__ import annotations

from quant_methods.families.rope import RotatedLayers
from quant_methods.families.vendors.meta import LLAMA

SMOLLM3 = LLAMA.derive("smollm3", "smollm3", "SmolLM3ForCausalLM", keys=[*LLAMA.keys, RotatedLayers(4)])
