"""Merging like parts, and the form in which weights are handed to other libraries' kernels."""

from dataclasses import replace

import pytest
import torch

from quant_methods.formats import find_weights
from quant_methods.weights.canonical import Form, UnfitError, canonical, form_of, has_form
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import Grouped
from quant_methods.weights.merging import merged_parts
from quant_methods.weights.packed import PackedWeight
from qx.serving.activations import asks_for_quantized
from tests.corpus import corpus_folder, stored_weights
from tests.formats.helpers import dense, in_memory, sample
from tests.kernels.weights import kinds, random_fields, random_weight
from tests.servers.marlin import E2M1, unpacked

KINDS = kinds(rows=64, columns=256) | {
    "odd-zero": Part(Grouped(64, 256, 4, 32, zero=7)),
    "channel": Part(Grouped(64, 256, 8, 256, "float32", zero=128)),
    "e4m3": Part(Grouped(64, 256, 8, 256, "float32", table="float8_e4m3fn")),
}
HANDED = {f"{kind}{bits}" for kind in ("affine", "zeros") for bits in range(2, 9)}
HANDED |= {"odd-zero", "channel", "e4m3", "mxfp4", "nvfp4", "act-order"}


def loaded(layer):
    tensors = {f"{layer.module}.{suffix}": tensor for suffix, tensor in layer.tensors.items()}
    return find_weights(in_memory(tensors, layer.quantization, layer.config))[layer.module].load()


def rebuilt(values, form):
    codes = unpacked(values.words, form.bits)
    if form.kind == "int":
        zeros = 1 << form.bits - 1 if form.symmetric else unpacked(values.zeros.T, form.bits).T[..., None]
        numbers = codes.unflatten(1, (values.scales.shape[1], -1)) - zeros
    else:
        numbers = E2M1[codes] if form.bits == 4 else codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
        numbers = numbers.unflatten(1, (values.scales.shape[1], -1))
    matrix = (numbers * values.scales.float()[..., None]).flatten(1)
    matrix = matrix if values.row_scales is None else matrix * values.row_scales[:, None]
    return matrix if values.order is None else matrix[:, values.order.argsort()]


def test_only_the_plain_kinds_have_a_form():
    assert {name for name, part in KINDS.items() if form_of(part)} == HANDED


@pytest.mark.parametrize("name", sorted(HANDED))
def test_the_form_changes_no_value(name):
    weight, form = random_weight(KINDS[name]), form_of(KINDS[name])
    assert torch.equal(rebuilt(canonical(weight, form), form), dense(weight))


@pytest.mark.parametrize("name", ["ct-w3a16-g64-asym", "ct-nvfp4", "ct-mxfp4a16"])
def test_the_form_is_what_compressed_tensors_wrote(name):
    layer = sample(name)
    weight = loaded(layer)
    values = canonical(weight, form_of(weight.part))
    for suffix, tensor in {"packed": values.words, "scale": values.scales, "zero_point": values.zeros}.items():
        if tensor is not None:
            assert tensor.contiguous().view(torch.uint8).equal(layer.tensors[f"weight_{suffix}"].view(torch.uint8))


def test_cuts_inside_a_group_or_of_an_act_order_have_no_form():
    plain, permuted = random_weight(KINDS["zeros4"]), random_weight(KINDS["act-order"])
    assert form_of(plain.cut_columns(0, 128).part) == Form("int", 4, 64, symmetric=False)
    assert has_form(plain.cut_columns(0, 64).part, Form("int", 4, 64, symmetric=False))
    assert form_of(plain.cut_columns(0, 96).part) is form_of(permuted.cut_columns(0, 128).part) is None


def test_fp8_blocks_need_one_scale_for_all_their_rows():
    part = Part(Grouped(160, 256, 8, 128, "float32", table="float8_e4m3fn"))
    fields, blocks = random_fields(part), torch.rand(2, 2)
    with pytest.raises(UnfitError, match="blocks of 128 rows"):
        canonical(PackedWeight.from_fields(part, fields), form_of(part))
    fields["scales"] = blocks.repeat_interleave(128, 0)[:160]
    assert canonical(PackedWeight.from_fields(part, fields), form_of(part)).scales.equal(blocks)


@pytest.mark.parametrize("name", ["zeros3", "subminimum", "nvfp4", "iq2_xs", "act-order", "mul1-4", "bfloat16"])
def test_like_parts_merge_and_keep_their_values(name):
    part = KINDS[name]
    first, second = random_fields(part, 0), random_fields(part, 1)
    second |= {field: first[field] for field, spec in part.fields().items() if spec.packing == "shared"}
    fused = PackedWeight.concatenate([PackedWeight.from_fields(part, fields) for fields in (first, second, first)])
    (merged,) = merged_parts(fused)
    assert torch.equal(dense(merged), dense(fused))


def test_unlike_parts_stay_apart():
    plain, cropped = KINDS["zeros4"], replace(KINDS["zeros4"], out_features=60)
    ragged = Part(replace(plain.matrix, rows=24))
    for parts in (plain, KINDS["affine4"]), (cropped, plain), (ragged, plain), [KINDS["act-order"]] * 2:
        assert len(merged_parts(*(random_weight(part, seed) for seed, part in enumerate(parts)))) == 2


def test_the_projections_of_a_real_act_order_checkpoint_merge():
    weights = stored_weights(corpus_folder("gptq-4bit-g32-asym-descact"))
    assert len(merged_parts(*(weights[f"model.layers.0.self_attn.{name}_proj"].load() for name in "qkv"))) == 1


@pytest.mark.parametrize(
    ("name", "asks"),
    [
        *((name, True) for name in ("ct-nvfp4", "ct-w8a8-int8", "modelopt-fp8", "modelopt-nvfp4")),
        *((name, False) for name in ("ct-mxfp4a16", "ct-w3a16-g64-asym", "bnb-int8", "mlx-nvfp4-4bit")),
    ],
)
def test_which_checkpoints_ask_for_quantized_activations(name, asks):
    layer = sample(name)
    assert asks_for_quantized(layer.quantization, form_of(loaded(layer).part)) == asks
