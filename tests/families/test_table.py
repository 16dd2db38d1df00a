"""The family table against the cases that prove it, and against gguf-py's names."""

import re

import gguf
import pytest

from quant_methods.families.spec import Fused, LatentHeads, Tensor
from quant_methods.families.table import families
from tests.families.cases import CASES, LOADED_AS, architecture_of, family_of
from tests.families.converting import dense_config

GGUF_PY = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def test_every_family_has_a_case():
    proved = {(family.gguf, family.model_class) for family in map(family_of, CASES)}
    proved |= {(architecture_of(name), case.model_class) for name, case in CASES.items()}
    assert {(family.gguf, family.model_class) for family in families()} <= proved


def forms(entry):
    """Each set of names under which a file may hold the entry."""
    if isinstance(entry, LatentHeads):
        return [[entry.keys.gguf, entry.values.gguf]]
    if isinstance(entry, Fused):
        return [[part.gguf for part in entry.parts], [entry.gguf]]
    return [[entry.gguf] if isinstance(entry, Tensor) and not entry.optional else []]


def stem(name):
    return re.sub(r"\.(weight|bias|scale)$", "", re.sub(r"blk\.\d+", "blk.{bid}", name))


@pytest.mark.parametrize("name", [name for name in CASES if architecture_of(name) in GGUF_PY and name not in LOADED_AS])
def test_tensors_have_the_names_that_gguf_py_gives_them(name):
    family = family_of(name)
    config = family.simplified(family.with_common_names(dense_config(CASES[name]).to_dict()))
    known = {gguf.TENSOR_NAMES[tensor] for tensor in gguf.MODEL_TENSORS[GGUF_PY[family.gguf]]}
    for entry in family.tensors(config):
        assert any(known.issuperset(map(stem, form)) for form in forms(entry)), entry
