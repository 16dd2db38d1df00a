"""Whatever a module's config and tensors are changed to, it loads or raises CheckpointError."""

import copy
import random

import pytest
import torch

from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from tests.formats.helpers import LAYERS, in_memory, sample

JUNK = (None, True, 0, -1, 3, 2**40, 0.5, "", "x", "re:(", [], [0, 0], [[1]], [2**40, 1], {}, {"a": 1}, {"a": {}})
RESHAPES = (
    lambda tensor: tensor.reshape(-1),
    lambda tensor: tensor.reshape(-1)[:0],
    lambda tensor: tensor.reshape(-1)[:1].reshape(()) if tensor.numel() else tensor,
    lambda tensor: tensor[None],
    lambda tensor: tensor[: max(1, len(tensor) // 2)] if tensor.ndim else tensor,
    lambda tensor: tensor.transpose(0, -1),
    *(
        lambda tensor, dtype=dtype: torch.ones(tensor.shape, dtype=dtype)
        for dtype in (torch.int8, torch.int32, torch.half)
    ),
    lambda tensor: torch.zeros(tensor.shape).to(tensor.dtype),
)


def slots(document):
    for key, value in document.items() if isinstance(document, dict) else enumerate(document):
        yield document, key
        if isinstance(value, dict | list):
            yield from slots(value)


@pytest.mark.parametrize("name", sorted(path.stem for path in LAYERS.iterdir()))
def test_a_mutated_module_loads_or_is_refused(name, cases=20):
    layer, dice, refused = sample(name), random.Random(name), 0
    for _ in range(cases):
        tensors, config = dict(layer.tensors), copy.deepcopy(layer.quantization)
        if dice.random() < 0.5:
            holder, key = dice.choice(list(slots(config)))
            holder[key] = dice.choice(JUNK)
        else:
            suffix = dice.choice(sorted(tensors))
            tensors[suffix] = dice.choice(RESHAPES)(tensors[suffix]).contiguous()
        checkpoint = in_memory({f"{layer.module}.{key}": value for key, value in tensors.items()}, config, layer.config)
        try:
            for stored in find_weights(checkpoint).values():
                assert stored.save(stored.load()).keys() == stored.tensors.keys()
        except CheckpointError:
            refused += 1
    assert refused
