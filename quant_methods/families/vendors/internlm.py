"""InternLM 2, which the converter turns into a Llama."""

from __future__ import annotations

from quant_methods.families.vendors.meta import LLAMA

INTERNLM2 = LLAMA.alias("internlm2")
