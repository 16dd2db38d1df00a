"""Whole models in the situations in which other tools have given wrong numbers, or refused."""

import gc
import subprocess
import sys

import gguf
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from quant_methods.formats.gptq import gptq_tensors
from quant_methods.quantize.rtn import round_to_nearest
from qx.quantizing import Recipe, convert, quantize
from tests.cli.support import qx, stock_logits
from tests.corpus import corpus_folder, corpus_folders, relative_error
from tests.formats.helpers import E2M1
from tests.gguf import files
from tests.transformers.helpers import GPTQ, IDS, MOE, dense_twin, edited, load, logits, packed_names, saved_tensors

ADAPTER = corpus_folder("lora-r8-all-linear")
ATTENTION = "model.layers.0.self_attn"
AS_PHI3 = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}  # Llama, with its projections fused


def nvfp4(rows, factor):
    """ModelOpt's tensors, and their values by the format's definition."""
    pairs, scales = torch.randint(256, (rows, 128)).byte(), (torch.rand(rows, 16) + 0.5).to(torch.float8_e4m3fn)
    codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1).long()
    tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": torch.tensor(factor)}
    return tensors, E2M1[codes] * scales.float().repeat_interleave(16, 1) * factor


@pytest.mark.parametrize("config", [{}, AS_PHI3], ids=["split model", "fused model"])
@pytest.mark.parametrize(
    "modules",
    [{"qkv_proj": (512, 0.02)}, {"q_proj": (256, 0.02), "k_proj": (128, 0.005), "v_proj": (128, 0.04)}],
    ids=["one scale", "three scales"],
)
def test_each_part_of_fused_attention_gets_its_own_global_scale(modules, config, tmp_path):
    layers = {name: nvfp4(*arguments) for name, arguments in modules.items()}
    twin = AutoModelForCausalLM.from_pretrained(corpus_folder("dense-llama"), dtype=torch.float32)
    parts = torch.cat([values for _, values in layers.values()]).split([256, 128, 128])

    def replace_attention(tensors):
        for name, values in zip(("q_proj", "k_proj", "v_proj"), parts, strict=True):
            del tensors[f"{ATTENTION}.{name}.weight"]
            twin.get_parameter(f"{ATTENTION}.{name}.weight").data = values
        for name, (stored, _) in layers.items():
            tensors |= {f"{ATTENTION}.{name}.{suffix}": tensor for suffix, tensor in stored.items()}

    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    model = load(edited("dense-llama", tmp_path, replace_attention, quantization_config=settings, **config))
    assert packed_names(model) and relative_error(logits(model), logits(twin)) < 1e-4


def gguf_values(path, name):
    (tensor,) = [tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name]
    return torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())


@pytest.mark.parametrize("tied", [True, False])
@torch.no_grad()
def test_gemmas_packed_embedding_is_decoded_and_is_the_head_only_if_the_file_has_none(tied, tmp_path):
    table = gguf_values(files.model_file("gemma2"), "token_embd.weight")
    head = table if tied else torch.randn(table.shape)
    model = load(files.edited(tmp_path, "gemma2", tensors=None if tied else {"output.weight": head.numpy()}))
    assert "model.embed_tokens" in packed_names(model)
    assert relative_error(model.model.embed_tokens(IDS), table[IDS] * table.shape[1] ** 0.5) < 1e-6
    cap = model.config.final_logit_softcapping
    wanted = (model.model(IDS).last_hidden_state @ head.T / cap).tanh() * cap
    assert relative_error(logits(model), wanted) < 1e-5


def test_a_router_may_be_packed_in_one_layer_and_dense_in_the_next_whatever_the_skip_list_says(tmp_path):
    router, twin = "model.layers.0.mlp.gate", load(MOE)
    codes, scales, zeros = round_to_nearest(twin.get_parameter(f"{router}.weight").data, 8, 256)
    twin.get_parameter(f"{router}.weight").data = (codes.float() - zeros) * scales

    def pack_router(tensors):
        del tensors[f"{router}.weight"]
        stored = gptq_tensors(codes, scales, zeros, torch.zeros(256).int(), 8)
        tensors |= {f"{router}.{suffix}": tensor for suffix, tensor in stored.items()}

    settings = {"quant_method": "gptq", "modules_to_not_convert": ["mlp.gate"]}
    source = edited(MOE, tmp_path / "source", pack_router, quantization_config=settings)
    model = load(source)
    assert packed_names(model) >= packed_names(twin)
    assert relative_error(logits(model), logits(twin)) < 1e-5
    assert qx("dequantize", source, tmp_path / "dense", "--dtype", "float32") == 0
    assert relative_error(stock_logits(tmp_path / "dense", IDS), logits(twin)) < 1e-5


@pytest.mark.corpus
@pytest.mark.parametrize("folder", [f for f in corpus_folders() if "gpt2" not in f.name], ids=lambda f: f.name)
def test_an_adapter_changes_the_logits_as_it_does_on_the_dequantized_model(folder):
    base = load(folder)
    plain, outputs = logits(base), []
    for model in dense_twin(base), base:
        torch.manual_seed(0)
        config = LoraConfig(target_modules=["v_proj", "o_proj"], init_lora_weights=False)
        outputs.append(logits(get_peft_model(model, config)))
    assert relative_error(*outputs) < 1e-4 < 1e-2 < relative_error(outputs[1], plain)


def test_a_merge_that_quantizes_again_reports_what_each_layer_lost(tmp_path):
    merged = PeftModel.from_pretrained(dense_twin(load(GPTQ)), ADAPTER).merge_and_unload()
    reports = quantize(corpus_folder(GPTQ), tmp_path, Recipe("gptq", method="rtn"), adapter=ADAPTER)
    written = load(tmp_path)
    assert {report.name for report in reports} == packed_names(written)
    for name, _, error, _ in reports:
        lost = relative_error(written.get_submodule(name).dequantize(), merged.get_submodule(name).weight)
        assert error == pytest.approx(lost, rel=0.01)


def live_tensor_bytes():
    gc.collect()
    tensors = (one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter) and one.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in (t.untyped_storage() for t in tensors)}.values())


def test_experts_stay_packed_through_a_forward_and_a_backward_pass(tmp_path):
    convert(corpus_folder(MOE), tmp_path, "compressed-tensors")
    on_disk, before = sum(tensor.nbytes for tensor in saved_tensors(tmp_path).values()), live_tensor_bytes()
    model = load(tmp_path, torch.bfloat16).requires_grad_(False)
    inputs = torch.randn(1, 2, 256).bfloat16().requires_grad_()
    held = [live_tensor_bytes()]
    output = model(inputs_embeds=inputs).logits
    held.append(live_tensor_bytes())
    output.sum().backward()
    held.append(live_tensor_bytes())
    assert inputs.grad.any()
    assert all(0.9 * on_disk < total - before < 1.1 * on_disk for total in held)


@pytest.mark.slow
def test_operators_are_registered_under_qxs_name_alone():
    script = """
import torch
before = set(torch._C._dispatch_get_all_op_names())
import quant_methods.kernels.ops
print(*{name.partition("::")[0] for name in set(torch._C._dispatch_get_all_op_names()) - before})
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "qx\n"
