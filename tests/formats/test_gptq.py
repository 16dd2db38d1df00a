"""Zero points, groups and shapes. The packing itself is checked against the writers in test_layers.py."""

import numpy as np
import pytest
import torch

from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from quant_methods.formats.awq import awq_tensors
from quant_methods.formats.bits import pack_stream, unpack_stream
from quant_methods.formats.gptq import gptq_tensors
from tests.formats.helpers import in_memory, random_layer, read_layer

GPTQ = {"quant_method": "gptq", "sym": False}


@pytest.mark.parametrize("bits", range(1, 9))
def test_a_stream_is_its_codes_end_to_end(bits):
    codes = np.random.default_rng(bits).integers(0, 2**bits, (3, 45), np.uint8)
    words = pack_stream(codes, bits, 4)
    for row, packed in zip(codes.tolist(), words, strict=True):
        assert int.from_bytes(packed.tobytes(), "little") == sum(code << bits * at for at, code in enumerate(row))
    assert np.array_equal(unpack_stream(words, bits)[:, :45], codes)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("version", ["gptq", "gptq_v2", "gptq_p"])
def test_every_version_gives_the_same_matrix(bits, version):
    fields, wanted = random_layer(bits)
    tensors = gptq_tensors(*fields, bits, version)
    assert torch.equal(read_layer(tensors, GPTQ | {"bits": bits, "checkpoint_format": version}), wanted)


def test_awq_zero_points_do_not_wrap():
    (codes, scales, zeros, _), wanted = random_layer(4)
    assert set(zeros.flatten().tolist()) == set(range(16))
    assert torch.equal(read_layer(awq_tensors(codes, scales, zeros), {"quant_method": "awq"}), wanted)


@pytest.mark.parametrize(("written", "label"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_a_label_that_contradicts_symmetric_zeros_is_refused(written, label):
    (codes, scales, zeros, g_idx), _ = random_layer(4)
    tensors = gptq_tensors(codes, scales, torch.full_like(zeros, 8), g_idx, 4, written)
    config = {"quant_method": "gptq", "sym": True}
    assert torch.equal(read_layer(tensors, config | {"format": written}), (codes - 8) * scales[:, g_idx].float())
    with pytest.raises(CheckpointError, match=r"layer.qzeros contradicts .* sym true .* checkpoint_format"):
        read_layer(tensors, config | {"format": label})


@pytest.mark.parametrize("rows", [8, 32, 60, 96])
@pytest.mark.parametrize("columns", [64, 192, 10944])
def test_shapes_off_any_tile(rows, columns):
    fields, wanted = random_layer(4, rows, columns, 128)
    tensors, config = gptq_tensors(*fields, 4), GPTQ | {"bits": 4, "group_size": 128}
    assert torch.equal(read_layer(tensors, config), wanted)
    del tensors["g_idx"]
    assert torch.equal(read_layer(tensors, config), wanted)


@pytest.mark.parametrize(
    ("sizes", "shuffled", "ragged"),
    [((32, 32, 32), True, 0), ((40, 40, 16), True, 0), ((16, 48, 32), False, 3), ((7, 0, 89), True, 3)],
)
def test_groups_are_ragged_only_if_unequal(sizes, shuffled, ragged):
    torch.manual_seed(0)
    g_idx = torch.repeat_interleave(torch.tensor(sizes))
    fields, wanted = random_layer(4, columns=96, g_idx=g_idx[torch.randperm(96)] if shuffled else g_idx)
    tensors = gptq_tensors(*fields, 4)
    assert torch.equal(read_layer(tensors, GPTQ), wanted)
    stored = find_weights(in_memory({f"layer.{key}": value for key, value in tensors.items()}, GPTQ))["layer"]
    assert (stored.layout.parts[0].permuted, stored.layout.parts[0].matrix.ragged_groups) == (shuffled, ragged)


@pytest.mark.parametrize("group", [-1, 4, 2**31 - 1])
def test_a_group_out_of_range_is_refused(group):
    tensors = gptq_tensors(*random_layer(4)[0], 4)
    tensors["g_idx"][5] = group
    with pytest.raises(CheckpointError, match=f"layer.g_idx is out of range: it names group {group},"):
        read_layer(tensors, GPTQ)


def test_an_embedding_that_is_packed_transposed_is_refused():
    tensors = gptq_tensors(*random_layer(4)[0], 4)
    with pytest.raises(CheckpointError, match="embed_tokens is grouped across tokens"):
        read_layer(tensors, GPTQ, "model.embed_tokens", {"vocab_size": 128})


def test_act_order_needs_its_g_idx():
    tensors = gptq_tensors(*random_layer(4)[0], 4)
    del tensors["g_idx"]
    with pytest.raises(CheckpointError, match=r"layer\.g_idx is missing"):
        read_layer(tensors, GPTQ | {"desc_act": True})


def test_tensors_win_over_a_config_that_forgot_an_override():
    fields, wanted = random_layer(8)
    assert torch.equal(read_layer(gptq_tensors(*fields, 8), GPTQ | {"bits": 4, "group_size": 128}), wanted)


def test_the_first_dynamic_pattern_that_matches_the_start_wins():
    fields, wanted = random_layer(4, columns=192, group_size=128)
    tensors = gptq_tensors(*fields, 4)
    del tensors["g_idx"]  # so that only the config can tell groups of 128 from groups of 96
    dynamic = {"ayer": {"group_size": 96}, "+:la.": {"Group_Size": "128"}, "layer": {"group_size": 96}}
    assert torch.equal(read_layer(tensors, GPTQ | {"group_size": 96, "dynamic": dynamic}), wanted)
    with pytest.raises(CheckpointError, match="no group_size"):
        read_layer(tensors, GPTQ)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(.*)(.*)(.*)(.*)(.*)(.*)\1\2\3\4\5\6\d", "too long"),
        ("((a{999}){999}){999}", "too large"),
        ("(", "not valid"),
    ],
)
def test_a_hostile_dynamic_pattern_is_refused(pattern, cause, monkeypatch):
    monkeypatch.setattr("quant_methods.formats.overrides.MAX_SECONDS_A_MATCH", 0.05)
    with pytest.raises(CheckpointError, match=f"in dynamic .*{cause}"):
        read_layer(gptq_tensors(*random_layer(4)[0], 4), GPTQ | {"dynamic": {pattern: {}}}, "layer" * 20)


def test_many_slow_patterns_are_refused_even_if_the_last_one_matches(monkeypatch):
    monkeypatch.setattr("quant_methods.formats.overrides.MAX_SECONDS_IN_ALL", 0.1)
    slow = {rf"(.*)(.*)(.*)\1\2\3[^\w]|x{number}": {} for number in range(30)}
    with pytest.raises(CheckpointError, match="the patterns in dynamic take too long"):
        read_layer(gptq_tensors(*random_layer(4)[0], 4), GPTQ | {"dynamic": slow | {".*": {}}}, "layer" * 20)
