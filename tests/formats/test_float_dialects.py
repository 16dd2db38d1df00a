"""The ways in which writers spell small floats and their scales."""

import pytest
import torch

from quant_methods.errors import CheckpointError
from tests.formats.fp8_peer import fp8_in_transformers
from tests.formats.helpers import E2M1, read_layer, sample

GPTQMODEL = {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_semantics": "inverse"}


def fp8(*shape):
    torch.manual_seed(0)
    return (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"weight_scale_method": "row"}, (64,)),
        ({"weight_scale_method": "tensor"}, ()),
        ({"weight_scale_method": "block", "weight_block_size": [16, 32]}, (4, 3)),
        ({"weight_scale_method": "row", "weight_scale_semantics": None}, (64,)),
        ({"weight_block_size": [32, 32], "dynamic": {"+:lay": {"weight_block_size": [16, 32]}}}, (4, 3)),
        ({"weight_block_size": [32, 32], "dynamic": {"+:lay": {"weight_scale_method": "row"}}}, (64,)),
    ],
)
def test_gptqmodels_scales_divide(settings, shape):
    weight, divisors = fp8(64, 96), 1000 + 9000 * torch.rand(shape)
    spread = torch.kron(divisors, torch.ones(16, 32)) if len(shape) == 2 else divisors.view(-1, 1)
    found = read_layer({"weight": weight, "weight_scale_inv": divisors}, GPTQMODEL | settings)
    torch.testing.assert_close(found, weight.float() / spread, rtol=2.4e-7, atol=0)  # two roundings for one
    with pytest.raises(CheckpointError, match="weight_scale_inv is zero"):
        read_layer({"weight": weight, "weight_scale_inv": 0 * divisors}, GPTQMODEL | settings)


@pytest.mark.parametrize("settings", [{}, {"weight_block_size": [1, 32], "scale_fmt": "ue8m0"}])
def test_mxfp8_matches_transformers(settings):
    tensors = {"weight": fp8(20, 96), "weight_scale_inv": torch.randint(120, 130, (20, 3), dtype=torch.uint8)}
    found = read_layer(tensors, {"quant_method": "mxfp8"} | settings)
    assert torch.equal(found, fp8_in_transformers(*tensors.values()))


def test_mistrals_names_for_scales():
    tensors = {"weight": fp8(20, 96), "qscale_weight": torch.tensor(0.3).bfloat16(), "qscale_act": torch.tensor(2.0)}
    assert torch.equal(read_layer(tensors, {"quant_method": "fp8"}), fp8(20, 96).float() * tensors["qscale_weight"])


def test_a_plain_layer_in_a_module_named_experts_is_no_stack():
    tensors = {"weight": fp8(20, 96), "weight_scale": torch.ones(1)}
    assert torch.equal(read_layer(tensors, {"quant_method": "fp8"}, "mlp.experts.up_proj"), fp8(20, 96).float())


def test_an_embedding_has_one_scale_among_layers_with_blocks():
    tensors = {"weight": fp8(200, 96), "weight_scale": torch.tensor([0.5])}
    found = read_layer(tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert torch.equal(found, fp8(200, 96).float() / 2)


@pytest.mark.parametrize(
    ("settings", "config"), [({"expert_dtype": "fp4"}, {}), ({}, {"text_config": {"expert_dtype": "fp4"}})]
)
def test_expert_dtype_fp4_holds_for_any_model_type(settings, config):
    tensors = {"weight": fp8(20, 32).view(torch.int8), "weight_scale_inv": 2.0 ** torch.randint(-5, 5, (20, 2))}
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]} | settings
    found = read_layer(tensors, quantization, "mlp.experts.0.up_proj", config | {"model_type": "qwen3_moe"})
    assert torch.equal(found, fp8_in_transformers(*tensors.values()))


@pytest.mark.parametrize("algorithm", ["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "MIXED_PRECISION"])
def test_modelopts_mxfp4_holds_the_bytes_of_compressed_tensors(algorithm):
    layer = sample("ct-mxfp4a16")
    tensors = {"weight": layer.tensors["weight_packed"], "weight_scale": layer.tensors["weight_scale"]}
    assert (
        layer._replace(tensors=tensors, quantization={"quant_method": "modelopt", "quant_algo": algorithm}).error() == 0
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_algo": "W4A8_NVFP4_FP8"},
        {"quant_algo": "NVFP4", "group_size": 32},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"experts": {"quant_algo": "NVFP4", "group_size": 32}}},
    ],
)
def test_modelopts_nvfp4_may_have_groups_of_32(settings):
    pairs, scales = fp8(20, 32).view(torch.uint8), fp8(20, 2)
    tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": torch.tensor(0.25)}
    values = E2M1[torch.stack([pairs & 15, pairs >> 4], 2).flatten(1).long()]
    found = read_layer(tensors, {"quant_method": "modelopt"} | settings, "experts.0.w1")
    assert torch.equal(found, values * scales.float().repeat_interleave(32, 1) / 4)


def test_modelopts_fp8_blocks_have_the_size_of_the_config():
    tensors = {"weight": fp8(192, 192), "weight_scale": torch.rand(2, 1, 2, 1)}
    found = read_layer(tensors, {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 96})
    assert torch.equal(found, fp8_in_transformers(tensors["weight"], tensors["weight_scale"].view(2, 2)))


@pytest.mark.parametrize(
    ("shadowed", "used", "used_comes_first"),
    [
        ("re:.*mlp.*|.*attn.*", "re:.*_proj$", False),
        ("re:.*mlp.*|.*attn.*", "re:.*_proj$", True),
        ("Linear", "Linear", False),
        ("re:.*", "re:.*", False),
    ],
)
def test_overlapping_targets_are_settled_as_compressed_tensors_does(shadowed, used, used_comes_first):
    layer = sample("ct-w3a16-g64-asym")
    group = layer.quantization["config_groups"]["group_0"] | {"targets": [used]}
    groups = [group | {"targets": [shadowed], "weights": group["weights"] | {"num_bits": 8}}, group]
    named = dict(zip("ab", groups[:: -1 if used_comes_first else 1], strict=True))
    assert layer._replace(quantization=layer.quantization | {"config_groups": named}).error() < 1e-6
