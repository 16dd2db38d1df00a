import mmap
import pickle
import random
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from quant_methods.kernels import reference
from quant_methods.weights import cuts
from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.matrices import Grouped
from quant_methods.weights.memory import zeros_on_huge_pages
from quant_methods.weights.packed import PackedWeight
from tests.corpus import relative_error
from tests.kernels.weights import kinds, random_fields, random_weight

KINDS = kinds()
each_kind = pytest.mark.parametrize("part", KINDS.values(), ids=KINDS)


def dense(weight):
    return reference.dequantize(weight.data, weight.layout, torch.float32)


@each_kind
def test_fields_come_back_bit_for_bit(part):
    fields = random_fields(part)
    weight = PackedWeight.from_fields(part, fields)
    for name, values in weight.read().items():
        assert torch.equal(values.contiguous().view(torch.uint8), fields[name].view(torch.uint8)), name
    assert Layout.from_key(weight.layout.key) == pickle.loads(pickle.dumps(weight.layout)) == weight.layout


@each_kind
def test_reference_ops_agree_with_the_dense_weight(part):
    weight = random_weight(part)
    matrix = dense(weight)
    x, grad, ids = torch.randn(3, part.in_features), torch.randn(3, part.out_features), torch.tensor([[40, 0, 40, 69]])
    assert relative_error(reference.linear(x, weight.data, weight.layout), x @ matrix.T) < 1e-5
    assert relative_error(reference.linear_transposed(grad, weight.data, weight.layout), grad @ matrix) < 1e-5
    assert relative_error(reference.lookup(ids, weight.data, weight.layout, torch.float32), matrix[ids]) < 1e-6


@each_kind
def test_any_cut_keeps_the_values(part):
    rng, weight = random.Random(part.nbytes), random_weight(part)
    matrix, rejoined = dense(weight), PackedWeight.empty(weight.layout)
    for start, stop in pairwise([0, *sorted(rng.sample(range(1, part.out_features), 2)), part.out_features]):
        piece = weight.cut_rows(start, stop)
        assert relative_error(dense(piece), matrix[start:stop]) < 1e-6
        rejoined.paste_rows(piece, start)
    assert torch.equal(rejoined.data, weight.data)
    for start, stop in pairwise([0, *sorted(rng.sample(range(2, part.in_features - 2, 2), 2)), part.in_features]):
        piece = weight.cut_columns(start, stop)
        assert piece.layout == cuts.cut_columns(weight.layout, start, stop)
        assert relative_error(dense(piece), matrix[:, start:stop]) < 1e-6
        assert relative_error(dense(piece.cut_columns(1, stop - start)), matrix[:, start + 1 : stop]) < 1e-6


def test_a_fused_weight_is_cut_across_its_parts():
    pieces = [random_weight(KINDS[name]) for name in ("affine4", "mul1-3", "act-order", "iq2_xs")]
    fused, matrix = PackedWeight.concatenate(pieces), torch.cat([dense(piece) for piece in pieces])
    assert torch.equal(dense(fused), matrix)
    assert relative_error(dense(fused.cut_rows(50, 230).cut_columns(100, 300)), matrix[50:230, 100:300]) < 1e-6


@pytest.mark.parametrize("group_size", [32, 128])
def test_half_of_an_act_order_weight_holds_little_more_than_half_its_bytes(group_size):
    layout = Layout.of(Part(Grouped(4096, 14336, 4, group_size, zero=None), permuted=True))
    assert cuts.cut_columns(layout, 0, 7168).nbytes < 0.6 * layout.nbytes


def test_a_field_that_does_not_fit_is_refused():
    weight = PackedWeight.empty(Layout.of(Grouped(40, 64, 4, 32)))
    with pytest.raises(ValueError, match="does not fit scales"):
        weight.write({"scales": torch.ones(40, 2)})
    with pytest.raises(ValueError, match="at row 8 does not fit codes"):
        weight.write({"codes": torch.ones(32, 64, dtype=torch.uint8)}, 8)


@pytest.mark.skipif(sys.platform != "linux", reason="huge pages on request are Linux's")
def test_a_weight_among_others_gives_its_pages_back_and_leaves_theirs():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    sizes = [(1 << 17) + 1, 20 << 20, 1 << 17, 30 << 20, 30 << 20, 40 << 20]
    tensors = [zeros_on_huge_pages(size) for size in sizes]
    assert not any(tensor.numpy().any() for tensor in tensors)
    for index, tensor in enumerate(tensors):
        tensor.fill_(index + 1)
    view, before = tensors.pop(1)[5:], resident()
    assert view[-1] == 2
    del view
    assert before - resident() > 19 << 20
    assert [(int(tensor.min()), int(tensor.max())) for tensor in tensors] == [(it, it) for it in (1, 3, 4, 5, 6)]
