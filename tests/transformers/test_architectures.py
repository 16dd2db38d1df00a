"""Rounding on load, on architectures beyond the corpus. Each is saved as GPTQ and loaded again."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from quant_methods.quantize.rtn import round_to_nearest
from qx import QxConfig
from qx.quantizing import Recipe, quantize
from tests.corpus import corpus_folder, relative_error
from tests.transformers.helpers import (
    IDS,
    ROUND,
    TINY,
    assert_same_bits,
    dense_twin,
    edited,
    load,
    logits,
    packed_names,
    saved_tensors,
    tiny_dense,
)

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QUICK = {
    "gpt2": {},
    "falcon": {"num_kv_heads": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 64, **EXPERTS},
}
MORE = {
    "bloom": {},
    "cohere": {},
    "gemma2": {"head_dim": 16},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 16},
    "gptj": {"rotary_dim": 8},
    "granite": {},
    "olmo": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "phi": {},
    "phi3": {},
    "starcoder2": {},
    "mamba": {"state_size": 8, "time_step_rank": 8},
    "olmoe": {"num_experts": 2, "num_experts_per_tok": 2},
    "phimoe": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 2},
    "glm4_moe": {"n_routed_experts": 4, "head_dim": 16, **EXPERTS},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
        **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
        **EXPERTS,
    },
    "qwen3_5_moe_text": {
        **{"num_experts": 4, "shared_expert_intermediate_size": 32, "head_dim": 32, **EXPERTS},
        **{"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16},
        **{"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    },
}


def check_rounding(dense, folder, auto_class=AutoModelForCausalLM, run=logits):
    def opened(path, **options):
        return auto_class.from_pretrained(path, quantization_config=QxConfig(**options), dtype=torch.float32)

    model = opened(folder / "dense", **ROUND)
    assert 0 < relative_error(run(model), run(dense)) < 0.05
    assert relative_error(run(model), run(dense_twin(model))) < 1e-4
    model.save_pretrained(folder / "gptq")
    again = opened(folder / "gptq")
    assert packed_names(again) == packed_names(model)
    assert relative_error(run(again), run(model)) < 1e-6
    again.save_pretrained(folder / "again")
    assert_same_bits(saved_tensors(folder / "again"), saved_tensors(folder / "gptq"))
    again.dequantize().save_pretrained(folder / "plain")
    assert saved_tensors(folder / "plain").keys() == saved_tensors(folder / "dense").keys()
    assert relative_error(run(auto_class.from_pretrained(folder / "plain")), run(model)) < 1e-4
    return model


@pytest.mark.parametrize("model_type", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)])
def test_a_dense_model_is_rounded_saved_and_loaded_again(model_type, tmp_path):
    model = check_rounding(tiny_dense(tmp_path / "dense", model_type, **(QUICK | MORE)[model_type]), tmp_path)
    assert not any(name.endswith(("lm_head", "embed_out", ".gate", ".router")) for name in packed_names(model))
    assert not any(parameter.ndim == 3 and name.endswith("_proj") for name, parameter in model.named_parameters())


@pytest.mark.parametrize(("model_type", "text_type"), [("llava", "llama"), ("gemma3", "gemma3_text")])
def test_a_vision_models_language_part_runs_packed(model_type, text_type, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = {"text_config": TINY | {"model_type": text_type, "head_dim": 16}, "vision_config": vision}
    dense = tiny_dense(tmp_path / "dense", model_type, AutoModelForImageTextToText, base=parts)
    model = check_rounding(dense, tmp_path, AutoModelForImageTextToText)
    assert all(".language_model." in name for name in packed_names(model))


@pytest.mark.slow
def test_the_language_part_of_a_vision_model_loads_alone(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    parts = {"text_config": TINY | MORE["qwen3_5_moe_text"], "vision_config": vision}
    tiny_dense(tmp_path / "dense", "qwen3_5_moe", AutoModelForImageTextToText, base=parts)
    whole = AutoModelForImageTextToText.from_pretrained(tmp_path / "dense", quantization_config=QxConfig(**ROUND))
    whole.save_pretrained(tmp_path / "gptq")
    text = load(tmp_path / "gptq")
    assert len(packed_names(text)) == len(packed_names(whole))
    assert relative_error(logits(text), logits(whole)) < 1e-5


@pytest.mark.slow
def test_an_encoder_decoder(tmp_path):
    sizes = {"vocab_size": 96, "d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1, "num_heads": 4}
    dense = tiny_dense(tmp_path / "dense", "t5", AutoModelForSeq2SeqLM, base=sizes)
    check_rounding(dense, tmp_path, AutoModelForSeq2SeqLM, lambda model: model(IDS, decoder_input_ids=IDS).logits)


def mxfp4_gpt_oss(folder, **config):
    """A checkpoint with random experts, and the dense model that transformers' own dequantizer makes of it."""
    dense = tiny_dense(folder / "dense", "gpt_oss", **MORE["gpt_oss"] | config)

    def to_mxfp4(tensors):
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            count, columns, rows = tensors.pop(key).shape
            blocks = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            dense.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales).float()
        for key in [key for key in tensors if key.endswith("gate_up_proj_bias")]:
            tensors[key] = dense.get_parameter(key).data.mul_(50).clone()  # so that the gate's limits are reached

    return edited(folder / "dense", folder / "mxfp4", to_mxfp4, quantization_config={"quant_method": "mxfp4"}), dense


def test_mxfp4_experts_with_biases_match_transformers_own_dequantizer(tmp_path):
    checkpoint, dense = mxfp4_gpt_oss(tmp_path)
    model = load(checkpoint)
    assert len(packed_names(model)) == 8
    assert relative_error(logits(model), logits(dense)) < 1e-4
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(saved_tensors(tmp_path / "saved"), saved_tensors(tmp_path / "mxfp4"))
    check_merge_reloads(model, ["gate_up_proj", "down_proj"], tmp_path / "merged")


def test_a_merged_exl3_layer_loses_the_padding_of_its_bias(tmp_path):
    tiny_dense(tmp_path / "dense", "qwen2")
    quantize(tmp_path / "dense", tmp_path / "exl3", Recipe("exl3", 2, "rtn"))

    def pad(tensors):
        for key in [key for key in tensors if key.endswith(".bias")]:
            tensors[key] = torch.nn.functional.pad(tensors[key], (0, -len(tensors[key]) % 128))

    check_merge_reloads(load(edited(tmp_path / "exl3", tmp_path / "padded", pad)), ["k_proj"], tmp_path / "merged")


def check_merge_reloads(model, targets, folder):
    adapted = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))
    wanted = logits(adapted)
    adapted.merge_and_unload().save_pretrained(folder)
    assert relative_error(logits(load(folder)), wanted) < 1e-4


@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (3, 128), (4, 96), (8, -1)])
def test_rounding_writes_an_ordinary_gptq_checkpoint(bits, group_size, tmp_path):
    load("dense-llama", settings=QxConfig("gptq", bits, group_size)).save_pretrained(tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert written.items() >= {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": True}.items()
    name = "model.layers.1.mlp.down_proj"
    codes, scales, zeros = round_to_nearest(
        saved_tensors(corpus_folder("dense-llama"))[f"{name}.weight"], bits, group_size
    )
    groups = saved_tensors(tmp_path)[f"{name}.g_idx"]
    wanted = scales[:, groups].float() * (codes.float() - zeros[:, groups])
    assert relative_error(load(tmp_path).get_submodule(name).weight, wanted) < 1e-6
