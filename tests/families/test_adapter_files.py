"""PEFT adapters, written as llama.cpp's LoRA files."""

import peft
import pytest
import torch

from qx.cli import main
from tests.corpus import corpus_folder, relative_error
from tests.families import checks
from tests.gguf import files, llama
from tests.transformers.helpers import IDS, load, logits


def adapt(model, folder, targets, **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, **options)).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.05)
    adapted.save_pretrained(folder)
    return adapted


def adapt_sample(sample, folder):
    """All the linear layers that both PEFT and llama.cpp can adapt."""
    model = sample.load()
    skipped = ("lm_head", "mamba.out_proj", "mixer.out_proj", "router")
    if model.config.model_type in ("deepseek_v3", "nemotron_h"):
        skipped += ("q_proj", "_a_proj", "_b_proj", "_with_mqa", "latent_proj")
    if model.config.model_type == "gemma4_text":
        skipped += ("per_layer_model_projection", "down_proj")
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linears if not name.endswith(skipped)]
    adapted = adapt(model, folder / "adapter", targets, use_rslora=True, rank_pattern={"up_proj": 2})
    checks.qx("convert", folder / "adapter", folder / "adapter.gguf", "--format", "gguf")
    return adapted


@pytest.mark.families
@torch.no_grad()
def test_the_file_is_read_back_as_the_same_adapter(sample, tmp_path):
    wanted = sample.run(adapt_sample(sample, tmp_path))
    assert relative_error(wanted, sample.wanted) > 0.01
    assert sample.error(peft.PeftModel.from_pretrained(sample.load(), tmp_path / "adapter.gguf"), wanted) < 1e-4


@pytest.mark.slow
@pytest.mark.families
@torch.no_grad()
def test_llama_cpp_applies_all_of_it(sample, tmp_path):
    """In float32, against llama.cpp on the merged model."""
    adapt_sample(sample, tmp_path)
    for name, merging in ("base", ()), ("merged", ("--adapter", tmp_path / "adapter")):
        checks.qx("quantize", sample.file, tmp_path / f"{name}.gguf", "--format", "gguf", "--type", "F32", *merging)
    checks.qx(
        "convert", tmp_path / "adapter", tmp_path / "lora.gguf", "--format", "gguf", "--base", tmp_path / "base.gguf"
    )
    found = sample.in_llama_cpp(tmp_path / "base.gguf", tmp_path / "lora.gguf")
    assert relative_error(found, sample.in_llama_cpp(tmp_path / "merged.gguf")) < 2e-3  # its GELU is a float16 table


@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama", ["embed_tokens", "k_proj", "lm_head"]), ("gpt2", ["c_attn"]), ("mixtral", ["q_proj", "w1", "w2"])],
)
def test_embeddings_heads_and_conv1d_survive(name, targets, tmp_path):
    wanted = logits(adapt(load(files.model_file(name)), tmp_path / "adapter", targets), IDS % 300)
    checks.qx("convert", tmp_path / "adapter", tmp_path / "adapter.gguf", "--format", "gguf")
    found = logits(peft.PeftModel.from_pretrained(load(files.model_file(name)), tmp_path / "adapter.gguf"), IDS % 300)
    assert relative_error(found, wanted) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "targets"), [("llama", ["embed_tokens", "k_proj", "lm_head"]), ("llama-fused", ["q_proj", "v_proj"])]
)
def test_llama_cpp_adapts_embeddings_and_fused_layers(name, targets, tmp_path):
    base, ids = files.model_file(name), IDS % 300
    plain = logits(load(base), ids)[0]
    change = logits(adapt(load(base), tmp_path / "adapter", targets), ids)[0] - plain
    checks.qx("convert", tmp_path / "adapter", tmp_path / "adapter.gguf", "--format", "gguf")
    found = llama.logits(base, ids, lora=tmp_path / "adapter.gguf") - llama.logits(base, ids)
    assert relative_error(found, change) < 0.25  # llama.cpp rounds its activations


def test_an_adapter_of_a_safetensors_base_fits_its_gguf(tmp_path):
    base = corpus_folder("gptq-4bit-qwen3moe")
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    wanted = logits(adapt(load(base).dequantize(), tmp_path / "adapter", ["q_proj"], target_parameters=stacks))
    checks.qx("convert", tmp_path / "adapter", tmp_path / "adapter.gguf", "--format", "gguf", "--base", base)
    assert relative_error(logits(peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter.gguf")), wanted) < 1e-5


@pytest.mark.parametrize(
    ("name", "options", "base", "cause"),
    [
        ("llama", {"use_dora": True}, "llama", "lora_magnitude_vector"),
        ("llama", {"modules_to_save": ["norm"]}, "llama", "replaces model."),
        ("mistral", {"targets": ["lm_head"]}, "mistral", "adapts output.weight, which llama.cpp cannot"),
        ("llama", {}, "mistral", "is for another model"),
        ("llama", {}, "gpt2", "adapts model.layers.0.self_attn.q_proj"),
        ("llama", {}, "absent", "Name it with --base"),
    ],
)
def test_what_llama_cpp_cannot_apply_is_refused(name, options, base, cause, tmp_path, capsys):
    adapt(load(files.model_file(name)), tmp_path / "adapter", **{"targets": ["q_proj"]} | options)
    out = tmp_path / "adapter.gguf"
    assert (
        main(["convert", str(tmp_path / "adapter"), str(out), "--format=gguf", f"--base={files.model_file(base)}"]) == 1
    )
    assert cause in capsys.readouterr().err
    assert not out.exists()
