"""Checkpoints that fuse, split or name their modules differently from the architecture."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from quant_methods.errors import CheckpointError
from tests.corpus import relative_error
from tests.transformers.helpers import MOE, assert_same_bits, edited, load, logits, packed_names, saved_tensors

AWQ = "awq-gemm-g32-qwen2-bias"
LLAMA = "gptq-4bit-g32-asym-descact"


def fuse(fused, *leaves):
    """In GPTQ and AWQ alike, outputs run along each tensor's last axis."""

    def edit(tensors):
        for key in [key for key in tensors if f".{leaves[0]}." in key]:
            members = [tensors.pop(key.replace(leaves[0], leaf)) for leaf in leaves]
            tensors[key.replace(leaves[0], fused)] = members[0] if key.endswith("g_idx") else torch.cat(members, -1)

    return edit


def number_experts(tensors):
    for key in [key for key in tensors if ".experts." in key]:
        tensors[key.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")] = tensors.pop(key)


def one_dense_key_projection(tensors):
    name = "model.layers.0.self_attn.k_proj"
    tensors[f"{name}.weight"] = load(LLAMA).get_submodule(name).dequantize()
    for suffix in "qweight", "qzeros", "scales", "g_idx":
        del tensors[f"{name}.{suffix}"]


AS_PHI3 = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}  # Llama, with both fusions
CASES = {
    "fused attention with biases": (AWQ, fuse("qkv_proj", "q_proj", "k_proj", "v_proj"), {}),
    "fused gate and up": (AWQ, fuse("gate_up_proj", "gate_proj", "up_proj"), {}),
    "fused in each expert": (MOE, fuse("gate_up_proj", "gate_proj", "up_proj"), {}),
    "numbered experts": (MOE, number_experts, {}),
    "split for a fused architecture": (LLAMA, None, AS_PHI3),
    "split, and partly dense": (LLAMA, one_dense_key_projection, AS_PHI3),
}


@pytest.mark.parametrize(("source", "edit", "config"), CASES.values(), ids=CASES)
def test_it_runs_packed_and_saves_as_it_was(source, edit, config, tmp_path):
    model, original = load(edited(source, tmp_path / "source", edit, **config)), load(source)
    assert relative_error(logits(model), logits(original)) < 1e-5
    assert len(packed_names(model)) == (8 if config else len(packed_names(original)))
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(saved_tensors(tmp_path / "saved"), saved_tensors(tmp_path / "source"))


@pytest.mark.parametrize(
    ("case", "target"), [("fused attention with biases", "k_proj"), ("split for a fused architecture", "qkv_proj")]
)
def test_a_merge_into_part_of_it_is_saved(case, target, tmp_path):
    source, edit, config = CASES[case]
    base = load(edited(source, tmp_path / "source", edit, **config))
    model = get_peft_model(base, LoraConfig(target_modules=[target], init_lora_weights=False))
    adapted = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert relative_error(logits(load(tmp_path / "merged")), adapted) < 1e-4


def test_a_fused_module_of_the_wrong_size_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"qkv_proj\.qweight"):
        load(edited(AWQ, tmp_path, fuse("qkv_proj", "q_proj", "k_proj", "v_proj"), num_key_value_heads=1))
