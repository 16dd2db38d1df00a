from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quant_methods.checkpoint import open_checkpoint
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from quant_methods.kernels import ops
from quant_methods.quantize.convert import convert
from quant_methods.quantize.layouts import module_tensors
from quant_methods.quantize.rtn import round_to_nearest
from quant_methods.quantize.schemes import Scheme
from qx import load_tokenizer
from qx.cli import main
from qx.quantizing.evaluation import load_model
from tests.corpus import corpus_folder, corpus_folders, relative_error
from tests.formats.helpers import copy_of, edit_tensors

AWQ, ACT_ORDER = corpus_folder("awq-gemm-g32-qwen2-bias"), corpus_folder("gptq-4bit-g32-asym-descact")


def matrices(folder):
    packed = {name: weight.load() for name, weight in find_weights(open_checkpoint(folder)).items()}
    return {name: ops.dequantize(weight.data, weight.layout, torch.float32) for name, weight in packed.items()}


def assert_equal(found, wanted):
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


@pytest.mark.corpus
@pytest.mark.parametrize("format", ["gptq", "compressed-tensors"])
@pytest.mark.parametrize(
    "folder",
    [
        f
        for f in corpus_folders("gptq-[2348]*", "gptq-[dv]*", "gptq-p-3*", "awq-gemm*", "ct-w*", "autoround*")
        if "rotation" not in f.name
    ],
    ids=lambda folder: folder.name,
)
def test_no_weight_changes(folder, format, tmp_path):
    convert(folder, tmp_path / "out", format)
    assert_equal(matrices(tmp_path / "out"), matrices(folder))


def test_a_tour_of_the_formats_returns_the_peers_own_tensors(tmp_path):
    source = AWQ
    for format in ("gptq-v2", "awq-gemv", "compressed-tensors", "awq-gemv-fast", "awq"):
        assert main(["convert", str(source), str(tmp_path / format), "--format", format, "--round-offsets"]) == 0
        source = tmp_path / format
    assert_equal(load_file(source / "model.safetensors"), load_file(AWQ / "model.safetensors"))
    wanted = matrices(AWQ)
    assert all(relative_error(m, wanted[name]) < 1e-3 for name, m in matrices(tmp_path / "awq-gemv-fast").items())


@pytest.mark.corpus
@pytest.mark.parametrize("folder", corpus_folders("awq-gemv*", "awq-gemm-g32*"), ids=lambda folder: folder.name)
def test_awq_layouts_are_written_as_autoawq_writes_them(folder, tmp_path):
    version = open_checkpoint(folder).quantization["version"].lower()
    convert(folder, tmp_path / "between", "gptq-v2", round_offsets=True)
    format = {"gemm": "awq", "gemv": "awq-gemv", "gemv_fast": "awq-gemv-fast"}[version]
    convert(tmp_path / "between", tmp_path / "out", format, round_offsets=True)
    assert_equal(load_file(tmp_path / "out/model.safetensors"), load_file(folder / "model.safetensors"))


def test_activation_scales_are_dropped_and_a_vision_towers_biases_kept(tmp_path):
    extras = {"vision_tower.attn.v_bias": torch.ones(4), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    edit_tensors(copy_of(AWQ.name, tmp_path / "source"), lambda tensors: tensors.update(extras))
    convert(tmp_path / "source", tmp_path / "out", "gptq")
    assert extras.keys() & load_file(tmp_path / "out/model.safetensors").keys() == {"vision_tower.attn.v_bias"}


def test_gptq_v1_needs_no_zero_point_of_0():
    """Read as vLLM does, by adding one to each field."""
    rounded, groups = round_to_nearest(torch.randn(8, 32) + torch.arange(8)[:, None], 4, 32, False), torch.zeros(32)
    assert (rounded.zeros == 0).any()
    tensors = module_tensors("gptq", rounded, groups, Scheme(4, 32, False, False))
    shifts = torch.arange(0, 32, 4)
    codes = (tensors["qweight"].T[..., None] >> shifts & 15).flatten(1)
    zeros = (tensors["qzeros"] >> shifts & 15).T + 1
    wanted = rounded.scales.float() * (rounded.codes.float() - rounded.zeros)
    assert torch.equal(tensors["scales"].T.float() * (codes - zeros), wanted)


@pytest.mark.parametrize(
    ("name", "format", "reason"),
    [
        ("dense-llama", "gptq", "is not quantized"),
        ("exl3-qwen2-bias-3bpw-mul1", "gptq", "no evenly spaced grid"),
        (ACT_ORDER.name, "awq", "act-order"),
        (AWQ.name, "awq-gemv-fast", "--round-offsets"),
        (AWQ.name, "gguf", "did not come from a GGUF file"),
    ],
)
def test_what_would_change_a_weight_is_refused_with_the_reason(name, format, reason, tmp_path):
    with pytest.raises(CheckpointError, match=f"{reason}.*qx quantize"):
        convert(corpus_folder(name), tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


def test_a_saved_gguf_model_goes_back_to_gguf(tmp_path):
    source, out = Path(__file__).parents[1] / "data/gguf-architectures/llama.gguf", tmp_path / "back.gguf"
    load_model(source, torch.float32, "cpu").save_pretrained(tmp_path / "saved")
    load_tokenizer(source).save_pretrained(tmp_path / "saved")
    convert(tmp_path / "saved", out, "gguf")
    assert_equal(matrices(out), matrices(source))
    with pytest.raises(FileExistsError, match="--force"):
        convert(tmp_path / "saved", out, "gguf")
