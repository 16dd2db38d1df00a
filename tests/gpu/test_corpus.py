"""The layers of checkpoints that the formats' own tools wrote."""

import pytest
import torch

from quant_methods.kernels.triton.description import describe
from tests.corpus import about, corpus_folders, stored_weights
from tests.gpu import checks

pytestmark = pytest.mark.triton


def distinct_layers():
    """The smallest layer for each way of compiling the kernels and each set of transforms."""
    found = {}
    for folder in corpus_folders():
        if about(folder).get("gguf_file") and not checks.HAS_GGUF:
            continue
        for stored in stored_weights(folder).values():
            (part,) = stored.layout.parts
            key = describe(part, torch.device("cpu")).coding, tuple(part.sections)
            if key not in found or part.nbytes < found[key][1].layout.nbytes:
                found[key] = folder.name, stored
    return list(found.values())


def test_every_distinct_layer(device):
    layers = distinct_layers()
    assert layers
    for index, (folder, stored) in enumerate(layers):
        print(folder, stored.name)
        weight = checks.moved(stored.load().cut_rows(0, min(stored.shape[0], 32)), device)
        checks.check_linear(weight, 2, checks.DTYPES[1 + index % 2])
