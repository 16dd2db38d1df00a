"""Single modules of every format. Each file's metadata names the tool that wrote it and gave its expected rows."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from quant_methods.checkpoint import Checkpoint, open_checkpoint
from quant_methods.checkpoint.shards import read_header
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights, reader, save_weights
from quant_methods.formats.gptq import gptq_tensors
from tests.corpus import relative_error
from tests.formats.helpers import E2M1, LAYERS, dense, raw, read_layer, sample

NAMES = sorted(path.stem for path in LAYERS.iterdir())
OPTIONAL = ("g_idx", "input_scale", "input_global_scale", "weight_format", "mul1")
CODES = ("weight", "qweight", "weight_packed")  # these can make a narrower layer, which the model's config exposes


@pytest.mark.parametrize("name", NAMES)
def test_a_module_matches_its_writer_and_saves_back(name, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_WEIGHTS", 1)  # several blocks of rows, as in a real layer
    assert sample(name).error() < (2e-3 if name.startswith(("exl3", "awq-gemv-fast")) else 1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_loaded_module_saves_after_its_file_is_gone(name, tmp_path):
    layer, path = sample(name), Path(shutil.copy(LAYERS / f"{name}.safetensors", tmp_path))
    stored = find_weights(Checkpoint(layer.config, layer.quantization, read_header(path)))[layer.module]
    weight = stored.load()
    path.unlink()
    saved = pickle.loads(pickle.dumps(stored)).save(weight)
    assert all(torch.equal(raw(saved[f"{layer.module}.{key}"]), raw(value)) for key, value in layer.tensors.items())


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_or_misshapen_tensor_is_refused(name):
    whole = sample(name)
    for suffix, tensor in whole.tensors.items():
        if suffix in OPTIONAL or not tensor.numel():
            continue
        damaged = [{key: value for key, value in whole.tensors.items() if key != suffix}]
        if tensor.ndim and tensor.shape[-1] > 1 and suffix not in CODES:
            damaged.append(whole.tensors | {suffix: tensor[..., :-1].contiguous()})
        for tensors in damaged:
            with pytest.raises(CheckpointError, match=whole.module):
                whole._replace(tensors=tensors).read()


@pytest.mark.parametrize("name", NAMES)
def test_a_scale_that_is_not_finite_is_refused_by_name(name):
    whole = sample(name)
    for suffix, tensor in whole.tensors.items():
        if suffix == "weight" and name.startswith("bnb"):
            continue  # bytes under a float's name
        if tensor.is_floating_point() and not suffix.startswith("input_"):
            spoiled = tensor.float().clone()
            spoiled.view(-1)[0] = torch.nan
            with pytest.raises(CheckpointError, match=rf"{suffix}.* not finite"):
                whole._replace(tensors=whole.tensors | {suffix: spoiled.to(tensor.dtype)}).read()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_each_fp8_code_is_read_as_torch_reads_it_or_refused_if_it_is_not_finite(dtype):
    codes, config = torch.arange(256).byte(), {"quant_method": "fp8"}
    finite = codes.view(dtype).float().isfinite()
    weight = codes[finite][None].view(dtype)
    assert torch.equal(read_layer({"weight": weight, "weight_scale": torch.ones(1)}, config), weight.float())
    for code in codes[~finite]:
        weight.view(torch.uint8)[0, -1] = code
        with pytest.raises(CheckpointError, match=r"layer\.weight holds values that are not finite"):
            read_layer({"weight": weight, "weight_scale": torch.ones(1)}, config)


def test_a_tensor_that_the_format_does_not_know_is_refused():
    layer = sample("awq-gemv-g64")
    with pytest.raises(CheckpointError, match=r"smoothing .* is unused"):
        layer._replace(tensors=layer.tensors | {"smoothing": torch.ones(256)}).read()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.uint8, torch.float8_e8m0fnu])
def test_partial_fp8_blocks_take_their_size_from_the_config(dtype, scale_dtype):
    torch.manual_seed(0)
    weight, exponents = torch.randn(192, 448).to(dtype), torch.randint(120, 130, (2, 4), dtype=torch.uint8)
    scales = 2.0 ** (exponents - 127.0)
    stored = scales if scale_dtype == torch.float32 else exponents.view(scale_dtype)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    wanted = weight.float() * torch.kron(scales, torch.ones(128, 128))[:192, :448]
    assert torch.equal(read_layer({"weight": weight, "weight_scale_inv": stored}, config), wanted)
    with pytest.raises(CheckpointError, match=r"weight_scale_inv .* wrong shape"):
        read_layer({"weight": weight, "weight_scale_inv": stored}, {"quant_method": "fp8"})


def test_deepseek_v4_experts_are_fp4_among_fp8_layers():
    """Against the definition of E2M1: no writer of this layout runs on a CPU."""
    torch.manual_seed(0)
    pairs, exponents = torch.randint(0, 256, (8, 32), dtype=torch.uint8), torch.randint(120, 130, (8, 2)).byte()
    tensors = {"weight": pairs.view(torch.int8), "scale": exponents.view(torch.float8_e8m0fnu)}
    config, model = {"quant_method": "fp8", "weight_block_size": [128, 128]}, {"model_type": "deepseek_v4"}
    values = E2M1[torch.stack([pairs & 15, pairs >> 4], 2).flatten(1).long()]
    wanted = values * 2.0 ** (exponents.repeat_interleave(32, 1) - 127.0)
    assert torch.equal(read_layer(tensors, config, "layers.0.ffn.experts.0.w1", model), wanted)
    shared = {"weight": values.to(torch.float8_e4m3fn), "scale": tensors["scale"][:1, :1]}
    wanted = values * 2.0 ** (exponents[0, 0] - 127.0)
    assert torch.equal(read_layer(shared, config, "layers.0.ffn.shared_experts.w1", model), wanted)
    with pytest.raises(CheckpointError, match="wrong dtype"):
        read_layer(tensors, config, "layers.0.ffn.experts.0.w1", {"model_type": "llama"})


def test_stacked_mxfp4_experts_match_transformers_and_save_back(tmp_path):
    torch.manual_seed(0)
    blocks, scales = torch.randint(0, 256, (3, 40, 2, 16)).byte(), torch.randint(120, 130, (3, 40, 2)).byte()
    tensors = {"mlp.experts.down_proj_blocks": blocks, "mlp.experts.down_proj_scales": scales}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "mxfp4"}}')
    found = find_weights(open_checkpoint(tmp_path))
    assert list(found) == [f"mlp.experts.{index}.down_proj" for index in range(3)]
    loaded = [(stored, stored.load()) for stored in found.values()]
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert torch.equal(torch.stack([dense(weight).T for _, weight in loaded]), wanted)
    saved = save_weights(reversed(loaded))
    assert saved.keys() == tensors.keys() and all(torch.equal(raw(saved[key]), raw(tensors[key])) for key in saved)
    with pytest.raises(CheckpointError, match="expert 0 is not packed"):
        save_weights(loaded[1:])


def test_modelopt_input_scales_are_applied():
    layer, scales = sample("modelopt-nvfp4"), torch.linspace(0.5, 2, 256)
    assert layer._replace(tensors=layer.tensors | {"pre_quant_scale": scales}, rows=layer.rows * scales).error() < 1e-6


def test_awq_names_marlins_tensors_differently():
    layer = sample("marlin-grouped")
    tensors = {"qweight": layer.tensors["B"], "scales": layer.tensors["s"]}
    config = {"quant_method": "awq", "version": "Marlin", "zero_point": False, "q_group_size": 16}
    assert layer._replace(tensors=tensors, quantization=config).error() == 0


def test_compressed_tensors_groups_apply_by_name_before_class():
    layer = sample("ct-w3a16-g64-asym")
    groups = layer.quantization["config_groups"]
    other = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    for target in layer.module, r"re:.*_proj$":
        mixed = {"a": other, "b": groups["group_0"] | {"targets": [target]}}
        assert layer._replace(quantization=layer.quantization | {"config_groups": mixed}).error() < 1e-6


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ct-nvfp4", {"format": "marlin-24"}, "marlin-24.* not supported"),
        ("ct-nvfp4", {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}, "R4"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, "w4a8_awq.* not supported"),
        ("autoround-4bit-g128-sym", {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        ("awq-gemv-g64", {"group_size": 128}, "group_size"),
        ("awq-gemv-fast-g128", {"group_size": 64}, "group_size"),
        ("gptq-pack-int8", {"quant_method": "aqlm"}, "'aqlm' is not supported.* gptq, awq, exl3"),
        ("gptq-pack-int8", {"rotation": "learned"}, "learned"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, change, message):
    layer = sample(name)
    with pytest.raises(CheckpointError, match=message):
        layer._replace(quantization=layer.quantization | change).read()


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("exl3-halfbits-mul1", "laguna"), ("exl3-halfbits-mul1", "mistral4"), ("mlx-affine-4bit", "qwen3_next")],
)
def test_architectures_whose_writer_changes_weights_unrecorded_are_refused(name, model_type):
    with pytest.raises(CheckpointError, match=model_type):
        sample(name)._replace(config={"model_type": model_type}).read()


def test_an_experimental_exl3_multiplier_is_refused():
    layer = sample("exl3-halfbits-mul1")
    with pytest.raises(CheckpointError, match="mul1 holds the multiplier 0x7,"):
        layer._replace(tensors=layer.tensors | {"mul1": torch.tensor(7, dtype=torch.int32)}).read()


@pytest.mark.parametrize("channel", [-1, 128, 0])
def test_paroquant_pairs_must_cover_their_group(channel):
    layer = sample("paroquant-4bit-g128")
    layer.tensors["pairs"][0, :2] = channel
    with pytest.raises(CheckpointError, match="pairs does not pair up"):
        layer.read()


def test_rotation_matches_gptqmodel_at_every_kind_of_width():
    torch.manual_seed(0)
    pairs = load_file(LAYERS.parent / "hadamard.safetensors")
    for key in [key for key in pairs if key.endswith("input")]:
        x, transformed = pairs[key], pairs[key.replace("input", "output")]
        codes, zeros = torch.randint(0, 256, (32, x.shape[1])), torch.full((32, 1), 128)
        tensors = gptq_tensors(codes, torch.ones(32, 1).half(), zeros, torch.zeros(x.shape[1]).int(), 8)
        weight = read_layer(tensors, {"quant_method": "gptq", "rotation": "random"}, "layers.0.mlp.down_proj")
        assert relative_error(x @ weight.T, transformed @ (codes - 128.0).T) < 1e-5, key


def test_rotation_refuses_a_down_projection_that_was_left_dense():
    with pytest.raises(CheckpointError, match="rotation needs"):
        read_layer({"weight": torch.ones(4, 4)}, {"quant_method": "gptq", "rotation": "hadamard"}, "0.mlp.down_proj")
