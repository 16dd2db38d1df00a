"""The integer exports of AutoRound (Cheng et al., arXiv:2309.05516), which are packed as GPTQ's or as AWQ's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from quant_methods.checkpoint.settings import Settings
from quant_methods.errors import CheckpointError
from quant_methods.formats.awq import read_awq
from quant_methods.formats.gptq import Dialect, GptqWeight
from quant_methods.formats.overrides import Overrides
from quant_methods.formats.reader import Reader, Tensors

DATA_TYPES = ("int", "int_sym", "int_asym")


def packing_of(settings: Settings) -> str:
    """`gptq`, `gptqmodel`, `awq`, or nothing for AutoRound's own."""
    backend = settings.get("backend", "auto")  # the key's name in early releases
    packing = settings.get("packing_format", "auto_round:auto_gptq" if backend == "auto" else backend)
    kernels = set(packing.replace("auto_", "").split(":")) - {"round", "exllamav2", "tritonv2", "triton", "marlin"}
    if kernels not in (set(), {"gptq"}, {"gptqmodel"}, {"awq"}):
        raise CheckpointError(f"auto-round with packing_format {packing!r} is not supported")
    return "".join(kernels)


def read_modules(names: Iterable[str], tensors: Tensors, settings: Settings) -> Iterator[Reader]:
    packing = packing_of(settings)
    dialect = Dialect("field" if packing == "gptq" else "never", planar_bits=())
    by_name = settings.sections("extra_config")
    patterns = {key: rule for key, rule in by_name.items() if set(key) & set("*+[(\\$")}
    by_pattern = Overrides(settings, patterns, "extra_config")
    for name in names:
        own = settings.updated(by_name[name]) if name in by_name else by_pattern(name)
        own.choice("data_type", DATA_TYPES)
        yield read_awq(name, tensors, own) if packing == "awq" else GptqWeight(name, tensors, own, dialect)
