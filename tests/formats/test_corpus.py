"""Every reader against checkpoints and values from the formats' own tools."""

import pickle
import subprocess
import sys

import pytest
import torch

from tests.corpus import corpus_folders, expected, relative_error, stored_weights, tolerance
from tests.formats.helpers import assert_round_trip, dense

FOLDERS = [folder for folder in corpus_folders() if not folder.match("dense-*")]


def sylvester(order):
    return torch.tensor([[(-1) ** (i & j).bit_count() for j in range(order)] for i in range(order)]) / order**0.5


@pytest.mark.corpus
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_modules_match_the_writer_stay_packed_and_save_back(folder):
    found = stored_weights(folder)
    wanted, compared = expected(folder), 0
    for name, stored in found.items():
        weight = stored.load()
        assert (weight.layout.out_features, weight.layout.in_features) == stored.shape
        assert weight.data.nbytes <= 1.1 * sum(tensor.nbytes for tensor in stored.tensors.values()), name
        assert_round_trip(pickle.loads(pickle.dumps(stored)), weight)
        if (rows := wanted.get(f"{name}.weight")) is not None:
            limit = 1e-6 if tolerance(folder) < 1e-3 else tolerance(folder)
            values = dense(weight)
            if "rotation" in folder.name and name.endswith("down_proj"):  # the peer's rows lack the run-time transform
                values = values @ sylvester(values.shape[1])
            assert relative_error(values[: len(rows), : rows.shape[1]], rows) < limit, name
            compared += 1
    assert compared


@pytest.mark.corpus
def test_modules_are_recognised_without_torch():
    script = """if True:
        import sys
        from quant_methods.checkpoint import open_checkpoint
        from quant_methods.formats import find_weights
        for folder in sys.argv[1:]:
            for stored in find_weights(open_checkpoint(folder)).values():
                assert stored.format and stored.shape and stored.tensors and stored.layout.nbytes
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, *FOLDERS], check=True)
