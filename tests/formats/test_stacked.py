"""Quantized experts in 3-D tensors, in the axis orders and with the names that their writers use."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from quant_methods.checkpoint import Checkpoint
from quant_methods.checkpoint.shards import read_header
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights, save_weights
from tests.formats.fp8_peer import fp8_in_transformers
from tests.formats.helpers import E2M1, dense, in_memory, raw

EXPERTS, FIRST, LAST = 3, "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
FP8 = {"quant_method": "fp8"}


@pytest.fixture
def read(tmp_path):
    """Each projection's experts as [experts, out, in], from a file and from memory. They must save back unchanged."""

    def read(tensors, quantization, config=None):
        tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(tensors, tmp_path / "model.safetensors")
        on_disk = Checkpoint(config or {}, quantization, read_header(tmp_path / "model.safetensors"))
        results = []
        for checkpoint in on_disk, in_memory(tensors, quantization, config):
            found = (
                pickle.loads(pickle.dumps(find_weights(on_disk))) if checkpoint is on_disk else find_weights(checkpoint)
            )
            loaded = [(stored, stored.load()) for stored in found.values()]
            saved = save_weights(reversed(loaded))
            assert saved.keys() == tensors.keys()
            for key, tensor in tensors.items():
                assert (saved[key].dtype, saved[key].shape) == (tensor.dtype, tensor.shape), key
                assert torch.equal(raw(saved[key]), raw(tensor)), key
            stacks = {}
            for stored, weight in loaded:
                stacks.setdefault(stored.name.rpartition(".")[2], []).append(dense(weight))
            results.append([torch.stack(stacks[name]) for name in sorted(stacks, key="down_proj".__eq__)])
        assert all(map(torch.equal, *results))
        return results[0]

    return read


def codes(*shape):
    return torch.randn(EXPERTS, *shape).to(torch.float8_e4m3fn)


def transposed(tensors):
    return {key: tensor.mT if tensor.ndim == 3 else tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize(("hidden", "inner"), [(96, 32), (64, 32), (64, 64)])  # in two, one stack is square
@pytest.mark.parametrize("block", [(32, 32), None])
def test_stacks_written_by_transformers_are_read_as_it_reads_them(read, inputs_first, hidden, inner, block):
    torch.manual_seed(0)
    settings = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=settings)
    weights = {FIRST: torch.randn(EXPERTS, 2 * inner, hidden), LAST: torch.randn(EXPERTS, hidden, inner)}
    tensors = Fp8Quantize(quantizer).convert(transposed(weights) if inputs_first else weights)
    for key, found in zip(weights, read(tensors, settings.to_dict()), strict=True):
        scales = tensors[f"{key}_scale_inv"]
        wanted = fp8_in_transformers(tensors[key], scales)
        assert torch.equal(found, wanted.mT if inputs_first else wanted)


def test_partial_blocks_with_inputs_first(read):
    torch.manual_seed(0)
    tensors = {FIRST: codes(160, 200), LAST: codes(200, 80)}
    tensors |= {f"{FIRST}_scale_inv": torch.rand(EXPERTS, 2, 2), f"{LAST}_scale_inv": torch.rand(EXPERTS, 2, 1)}
    found = read(transposed(tensors), FP8 | {"weight_block_size": [128, 128]})
    for key, weights in zip((FIRST, LAST), found, strict=True):
        scales = torch.kron(tensors[f"{key}_scale_inv"], torch.ones(1, 128, 128))
        assert torch.equal(weights, tensors[key].float() * scales[:, : weights.shape[1], : weights.shape[2]])


@pytest.mark.parametrize("shape", [(), (1,), (EXPERTS,), (EXPERTS, 1, 1)])
@pytest.mark.parametrize(
    ("quantization", "scale", "input_scale"),
    [(FP8, "scale_inv", "activation_scale"), ({"quant_method": "modelopt"}, "weight_scale", "input_scale")],
)
def test_one_scale_for_each_expert_or_for_all(read, shape, quantization, scale, input_scale):
    tensors = {FIRST: codes(32, 48), LAST: codes(48, 16)}
    tensors |= {f"{key}_{suffix}": torch.rand(shape) for key in (FIRST, LAST) for suffix in (scale, input_scale)}
    for stored in tensors, transposed(tensors):
        for key, found in zip((FIRST, LAST), read(stored, quantization), strict=True):
            assert torch.equal(found, tensors[key].float() * tensors[f"{key}_{scale}"].view(-1, 1, 1))


@pytest.mark.parametrize("block", [None, [128, 128]])
def test_gate_and_up_may_have_a_scale_each(read, block):
    tensors = {FIRST: codes(32, 48), f"{FIRST}_scale_inv": torch.rand(EXPERTS, 2, 1)}
    tensors |= {LAST: codes(48, 16), f"{LAST}_scale_inv": torch.rand(EXPERTS, 1, 1)}
    wanted = tensors[FIRST].float() * tensors[f"{FIRST}_scale_inv"].repeat_interleave(16, 1)
    assert torch.equal(read(tensors, FP8 | {"weight_block_size": block})[0], wanted)


@pytest.mark.parametrize("inner", [16, 48])
def test_fbgemms_llama4_scales_follow_the_outputs_on_either_axis(read, inner):
    tensors = {FIRST: codes(48, 2 * inner), f"{FIRST}_scale": torch.rand(EXPERTS, 1, 2 * inner)}
    tensors |= {LAST: codes(inner, 48), f"{LAST}_scale": torch.rand(EXPERTS, 48, 1)}
    first, last = read(tensors, {"quant_method": "fbgemm_fp8"})
    assert torch.equal(first, (tensors[FIRST].float() * tensors[f"{FIRST}_scale"]).mT)
    assert torch.equal(last, tensors[LAST].float().mT * tensors[f"{LAST}_scale"])


def test_modelopts_llama4_nvfp4_packs_along_the_first_axis(read):
    tensors, wanted = {}, []
    for key, rows, columns in (FIRST, 64, 48), (LAST, 48, 32):
        pairs = torch.randint(0, 256, (EXPERTS, rows, columns // 2), dtype=torch.uint8)
        scales = torch.rand(EXPERTS, rows, columns // 16).to(torch.float8_e4m3fn)
        tensors |= {key: pairs.mT, f"{key}_weight_scale": scales.mT, f"{key}_weight_scale_2": torch.tensor(0.25)}
        values = E2M1[torch.stack([pairs & 15, pairs >> 4], 3).flatten(2).long()]
        wanted.append(values * scales.float().repeat_interleave(16, 2) * 0.25)
    assert all(map(torch.equal, read(tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}), wanted))


def test_stacked_fp4_experts_among_fp8_layers_match_transformers(read):
    tensors = {}
    for key, rows, columns in (FIRST, 64, 96), (LAST, 96, 32):
        tensors[key] = torch.randint(-128, 128, (EXPERTS, rows, columns // 2), dtype=torch.int8)
        tensors[f"{key}_scale_inv"] = 2.0 ** torch.randint(-4, 4, (EXPERTS, rows, columns // 32))
    found = read(tensors, FineGrainedFP8Config().to_dict() | {"expert_dtype": "fp4"})
    for key, weights in zip((FIRST, LAST), found, strict=True):
        assert torch.equal(weights, fp8_in_transformers(tensors[key], tensors[f"{key}_scale_inv"]))


def test_granites_stacks_in_compressed_tensors(read):
    first, last = "layers.0.block_sparse_moe.input_linear.weight", "layers.0.block_sparse_moe.output_linear.weight"
    tensors = {first: codes(32, 48), last: codes(48, 16)}
    tensors |= {f"{key}_scale": torch.rand(EXPERTS, tensor.shape[1], 1) for key, tensor in tensors.items()}
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    found = read(tensors, {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}})
    for key, weights in zip((first, last), found, strict=True):
        assert torch.equal(weights, tensors[key].float() * tensors[f"{key}_scale"])


def test_experts_without_a_gate_are_turned_by_the_hidden_size(read):
    up = "mlp.experts.up_proj"
    tensors = {up: codes(16, 48), LAST: codes(48, 16), f"{up}_scale": torch.ones(1), f"{LAST}_scale": torch.ones(1)}
    for stored in tensors, transposed(tensors):
        assert torch.equal(read(stored, FP8, {"text_config": {"hidden_size": 48}})[0], tensors[up].float())
    with pytest.raises(CheckpointError, match="hidden_size of 64"):
        read(tensors, FP8, {"hidden_size": 64})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{LAST}_scale_inv": None}, "down_proj .* lacks its tensor of scales"),
        ({f"{LAST}_scale_inv": torch.ones(EXPERTS + 1)}, "down_proj_scale_inv .* wrong shape"),
        ({f"{LAST}_scale_inv": torch.ones(EXPERTS, 1, 16)}, "down_proj_scale_inv .* wrong shape"),
        ({f"{LAST}_scale_inv": torch.tensor([1, torch.nan, 1])}, "down_proj_scale_inv .* not finite"),
        ({f"{LAST}_offset": torch.ones(EXPERTS)}, "down_proj_offset .* is unused"),
        ({LAST: codes(16, 48)}, "wrong shapes"),
        ({LAST: torch.ones(EXPERTS, 48, 16)}, "down_proj_scale_inv .* is unused"),
        ({"mlp.experts.1.down_proj.weight": torch.ones(48, 16)}, "has both"),
    ],
)
def test_a_damaged_stack_is_refused_by_name(read, change, message):
    tensors = {FIRST: codes(32, 48), LAST: codes(48, 16)}
    tensors |= {f"{key}_scale_inv": torch.ones(EXPERTS) for key in tensors} | change
    with pytest.raises(CheckpointError, match=message):
        read({key: tensor for key, tensor in tensors.items() if tensor is not None}, FP8)
