"""AWQ's `act.scales`, against a stock model whose activation functions divide as AutoAWQ's do."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from quant_methods.checkpoint import open_checkpoint
from quant_methods.dense.dequantizing import dense_checkpoint
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from quant_methods.formats.awq import awq_tensors
from quant_methods.quantize.convert import convert
from qx import QxConfig
from tests.corpus import relative_error
from tests.formats.helpers import in_memory, raw, sample

IDS = torch.arange(3, 60, 4)[None]
SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
# The module that holds the activation function, the function, and the layer after it.
MODELS = {
    "starcoder2": ({"intermediate_size": 128, "num_key_value_heads": 2}, "model.layers.0.mlp", "act", "c_proj"),
    "bloom": ({}, "transformer.h.0.mlp", "gelu_impl", "dense_4h_to_h"),
    "mpt": ({}, "transformer.blocks.0.ffn", "act", "down_proj"),
}


def write_model(model_type, folder):
    """Returns the right logits."""
    torch.manual_seed(0)
    sizes, mlp, act, layer = MODELS[model_type]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **sizes)).eval()
    model.save_pretrained(folder)
    linear = model.get_submodule(f"{mlp}.{layer}")
    rows, columns = linear.weight.shape
    codes, scales = torch.randint(0, 16, (rows, columns)), (torch.rand(rows, columns // 64) / 16).half()
    divisors = (0.1 + 3 * torch.rand(columns)).half()
    linear.weight.data = (codes - 8) * scales.float().repeat_interleave(64, 1)
    model.get_submodule(f"{mlp}.{act}").register_forward_hook(lambda module, inputs, output: output / divisors)

    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    del tensors[f"{mlp}.{layer}.weight"]
    packed = awq_tensors(codes, scales, torch.full(scales.shape, 8))
    tensors |= {f"{mlp}.{layer}.{suffix}": tensor for suffix, tensor in packed.items()}
    save_file(tensors | {f"{mlp}.{act}.scales": divisors}, folder / "model.safetensors")
    (folder / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 64, "version": "GEMM"}))
    return model(IDS).logits


def load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=QxConfig(), dtype=dtype)


@pytest.mark.parametrize("model_type", MODELS)
def test_they_are_applied_saved_back_and_folded_into_a_dense_export(model_type, tmp_path):
    wanted = write_model(model_type, tmp_path / "in")
    model = load(tmp_path / "in")
    assert relative_error(model(IDS).logits, wanted) < 1e-5
    assert relative_error(load(tmp_path / "in", torch.bfloat16)(IDS).logits.float(), wanted) < 2e-2

    model.save_pretrained(tmp_path / "out")
    source, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    assert source.keys() == saved.keys() and all(torch.equal(raw(saved[key]), raw(source[key])) for key in source)

    exported = dense_checkpoint(open_checkpoint(tmp_path / "in"), "float32")
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(**exported.config)).eval()
    report = stock.load_state_dict({key: tensor.read() for key, tensor in exported.tensors.items()}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["lm_head.weight"], [])  # which is tied
    assert relative_error(stock(IDS).logits, wanted) < 1e-5


def test_a_conversion_keeps_them_or_is_refused(tmp_path):
    wanted = write_model("starcoder2", tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "gemv", "awq-gemv")
    assert relative_error(load(tmp_path / "gemv")(IDS).logits, wanted) < 1e-5
    with pytest.raises(CheckpointError, match=r"c_proj .* transforms its inputs"):
        convert(tmp_path / "in", tmp_path / "gptq", "gptq")


def layout_with(scales, layer="dense_4h_to_h"):
    module = sample("awq-gemv-g64")
    tensors = {f"mlp.{layer}.{suffix}": tensor for suffix, tensor in module.tensors.items()}
    return find_weights(in_memory(tensors | {"mlp.act.scales": scales}, module.quantization))[f"mlp.{layer}"].layout


def test_scales_of_one_cost_nothing():
    assert not layout_with(torch.ones(256)).parts[0].transforms_input


@pytest.mark.parametrize(
    ("scales", "layer", "message"),
    [
        (torch.ones(255), "fc_out", "256 inputs"),
        (torch.zeros(256), "fc_out", "holds a zero"),
        (torch.full((256,), torch.inf), "fc_out", "not finite"),
        (torch.ones(256), "fc_in", "is unused"),
    ],
)
def test_scales_that_cannot_be_applied_are_refused(scales, layer, message):
    with pytest.raises(CheckpointError, match=rf"mlp\.act\.scales .*{message}"):
        layout_with(scales, layer)
