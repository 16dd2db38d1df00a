import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.dequantize import convert, dense_sizes, tenfold
from quant_methods.dense import views
from quant_methods.formats.gptq import gptq_tensors
from quant_methods.quantize.rtn import round_to_nearest
from tests.cli.support import QX, edited_copy, error_line, model_path, qx, read_tensors, stock_logits
from tests.corpus import corpus_folder, corpus_folders, expected, relative_error, tolerance

GPTQ = corpus_folder("gptq-4bit-g32-asym-descact")
DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.corpus
@pytest.mark.parametrize("folder", corpus_folders(), ids=lambda folder: folder.name)
def test_stock_transformers_gives_the_expected_logits(folder, tmp_path):
    assert qx("dequantize", model_path(folder), tmp_path / "out", "--dtype", "float32") == 0
    wanted = expected(folder)
    assert relative_error(stock_logits(tmp_path / "out", wanted["input_ids"]), wanted["logits"]) < tolerance(folder)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("the sea").input_ids
    assert not list((tmp_path / "out").glob("*quant*"))


@pytest.mark.parametrize("name", ["gptq-4bit-g32-asym-descact", "exl3-qwen2-bias-3bpw-mul1", "gguf-lora"])
def test_runs_of_rows_and_shards_change_no_value(name, tmp_path, monkeypatch):
    source = model_path(corpus_folder(name))
    assert qx("dequantize", source, tmp_path / "whole", "--dtype", "float32") == 0
    monkeypatch.setattr(views, "BLOCK_ELEMENTS", 50_000)
    assert qx("dequantize", source, tmp_path / "cut", "--dtype", "float32", "--max-shard-size", "1MB") == 0
    assert len(list((tmp_path / "cut").glob("*.safetensors"))) > 3
    torch.testing.assert_close(read_tensors(tmp_path / "cut"), read_tensors(tmp_path / "whole"), rtol=0, atol=1e-7)


def test_an_unknown_architecture_converts_and_all_else_is_unchanged(tmp_path):
    extras = {"steps": torch.arange(3), "mask": torch.tensor([-torch.inf, 0.1]), "flag": torch.tensor(True)}
    source = edited_copy(GPTQ, tmp_path / "café model", lambda tensors: tensors.update(extras), model_type="novel")
    (source / "chat_template.jinja").write_text("{{ messages }}")
    before = {path: path.read_bytes() for path in source.glob("*.*")}
    assert qx("dequantize", source, tmp_path / "out") == 0

    stored, written = read_tensors(source), read_tensors(tmp_path / "out")
    kept = {name: t for name, t in stored.items() if not name.endswith(("qweight", "qzeros", "scales", "g_idx"))}
    torch.testing.assert_close({name: written.pop(name) for name in kept}, kept, rtol=0, atol=0)
    assert set(written) == {name.replace("qweight", "weight") for name in stored if name.endswith("qweight")}
    config = json.loads(before[source / "config.json"])
    del config["quantization_config"]
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == config
    for name in "chat_template.jinja", "tokenizer.json", "generation_config.json":
        assert (tmp_path / "out" / name).read_bytes() == before[source / name]
    assert before == {path: path.read_bytes() for path in source.glob("*.*")}


def test_spare_biases_are_dropped_only_if_zero(tmp_path, capsys):
    for name, bias in ("zero", torch.zeros(256)), ("other", torch.ones(256)):
        edited_copy(GPTQ, tmp_path / name, lambda tensors, bias=bias: tensors.update({f"{DOWN}.bias": bias}))
    assert qx("dequantize", tmp_path / "other", tmp_path / "out") == 1
    assert f"{DOWN}.bias is not zero" in error_line(capsys)
    assert qx("dequantize", tmp_path / "zero", tmp_path / "out") == 0
    assert f"{DOWN}.bias" not in read_tensors(tmp_path / "out")


def test_stacked_mxfp4_experts_match_transformers_own_dequantizer(tmp_path, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("gpt_oss", vocab_size=64, num_hidden_layers=1, num_local_experts=4, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "dense")
    wanted = read_tensors(tmp_path / "dense")

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            wanted[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    source = edited_copy(tmp_path / "dense", tmp_path / "source", pack, quantization_config={"quant_method": "mxfp4"})
    assert qx("inspect", source, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["memory_bytes"] == sum(tensor.nbytes for tensor in read_tensors(source).values())
    assert qx("dequantize", source, tmp_path / "out") == 0
    torch.testing.assert_close(read_tensors(tmp_path / "out"), wanted, rtol=0, atol=0)


def _scale_up(name, value):
    return lambda tensors: tensors.update({name: torch.full(tensors[name].shape, value, dtype=torch.bfloat16)})


@pytest.mark.parametrize("tensor", [f"{DOWN}.scales", "model.embed_tokens.weight"])
def test_overflow_names_the_tensor_and_leaves_nothing(tensor, tmp_path, capsys):
    source = edited_copy(GPTQ, tmp_path / "source", _scale_up(tensor, 1e5))
    assert qx("dequantize", source, tmp_path / "out", "--dtype", "float16") == 1
    assert f"{tensor.rpartition('.')[0]}.weight has values that overflow float16" in error_line(capsys)
    assert list(tmp_path.iterdir()) == [source]
    assert qx("dequantize", source, tmp_path / "out", "--dtype", "bfloat16") == 0
    assert {tensor.dtype for tensor in read_tensors(tmp_path / "out").values()} == {torch.bfloat16}


def _split_gate_up(tensors):
    for name in [name for name in tensors if "gate_up_proj" in name]:
        gate, up = tensors.pop(name).chunk(2)
        tensors |= {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def _fuse_qkv(tensors):
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("q_proj", "qkv_proj")] = torch.cat(parts)


def _rename_experts(tensors):
    for name in list(tensors):
        renamed = name.replace("block_sparse_moe", "mlp").replace("w1", "gate_proj").replace("w3", "up_proj")
        tensors[renamed.replace("w2", "down_proj")] = tensors.pop(name)


@pytest.mark.parametrize(
    ("model_type", "rewrite"), [("phi3", _split_gate_up), ("qwen2", _fuse_qkv), ("mixtral", _rename_experts)]
)
def test_modules_get_the_architectures_names_and_grouping(model_type, rewrite, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, vocab_size=64, num_hidden_layers=1, pad_token_id=0, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "dense")
    original = read_tensors(tmp_path / "dense")

    def quantize(tensors):
        rewrite(tensors)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            groups = torch.arange(tensors[name].shape[1], dtype=torch.int32) // 32
            packed = gptq_tensors(*round_to_nearest(tensors.pop(name), 8, 32), groups, bits=8)
            tensors |= {name.replace("weight", suffix): tensor for suffix, tensor in packed.items()}

    settings = {"quant_method": "gptq", "bits": 8, "group_size": 32}
    source = edited_copy(tmp_path / "dense", tmp_path / "source", quantize, quantization_config=settings)
    assert qx("dequantize", source, tmp_path / "out") == 0
    torch.testing.assert_close(read_tensors(tmp_path / "out"), original, rtol=0, atol=1e-3)


def test_an_existing_folder_needs_force_and_the_source_is_refused(tmp_path, capsys):
    source = edited_copy(GPTQ, tmp_path / "source")
    assert qx("dequantize", source, source, "--force") == 1
    assert "holds the source" in error_line(capsys)
    assert qx("dequantize", GPTQ, source) == 1
    assert "--force" in error_line(capsys)
    assert qx("dequantize", GPTQ, source, "--force") == 0
    assert f"{DOWN}.weight" in read_tensors(source)
    assert not (source / "quantize_config.json").exists()


def test_an_absent_device_is_one_line(tmp_path, capsys):
    assert qx("dequantize", GPTQ, tmp_path / "out", "--device", "cuda:99") == 1
    assert "cuda:99 cannot be used" in error_line(capsys)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=lambda stop: stop.name)
def test_a_stopped_run_leaves_nothing_complete_and_resumes(stop, tmp_path):
    source, out = edited_copy(GPTQ, tmp_path / "source", model_type="novel"), tmp_path / "out"
    layer = {name: tensor for name, tensor in read_tensors(source).items() if name.startswith(DOWN)}
    copies = {f"{index}.{name}": tensor.clone() for index in range(600) for name, tensor in layer.items()}
    save_file(copies, source / "model.safetensors")
    command = [*QX, "dequantize", source, out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "20%" in line)
        process.send_signal(stop)
        assert process.wait(5) == (130 if stop == signal.SIGINT else -stop)
        assert "Traceback" not in process.stderr.read()
    assert not out.exists()
    assert not [*tmp_path.glob("out*/**/*.safetensors"), *tmp_path.glob("out*/**/config.json")]

    assert "resuming after" in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    written = read_tensors(out)
    assert len(written) == 600
    assert all(torch.equal(tensor, written[f"0.{DOWN}.weight"]) for tensor in written.values())


@pytest.mark.slow
def test_memory_does_not_grow_with_the_model(tmp_path):
    codes, groups = torch.randint(16, (2048, 2048), dtype=torch.uint8), torch.arange(2048, dtype=torch.int32) // 128
    packed = gptq_tensors(codes, torch.ones(2048, 16).half(), codes[:, :16].clamp(min=1), groups, bits=4)
    tensors = {f"model.layers.0.{index}.{suffix}": t.clone() for index in range(6) for suffix, t in packed.items()}
    (source := tmp_path / "source").mkdir()
    save_file(tensors, source / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    (source / "config.json").write_text(json.dumps({"quantization_config": settings}))

    small, large = tenfold(source, tmp_path)
    assert sum(dense_sizes(large)) >= 10 * sum(dense_sizes(small))
    small_run, large_run = (convert(path, tmp_path / "out") for path in (small, large))
    assert large_run.peak_bytes - small_run.peak_bytes < 2 * max(dense_sizes(large))
    assert large_run.peak_bytes - large_run.idle_bytes < 2 * max(dense_sizes(large)) + 100e6


@pytest.mark.slow
def test_optimum_cli_exports_with_an_adapter(tmp_path):
    adapter = corpus_folder("lora-r8-all-linear")
    arguments = [corpus_folder("dense-llama"), tmp_path / "out", "--adapter", adapter, "--dtype", "float32"]
    subprocess.run([Path(sys.executable).with_name("optimum-cli"), "export", "qx", *arguments], check=True)
    wanted = expected(adapter)
    assert relative_error(stock_logits(tmp_path / "out", wanted["input_ids"]), wanted["logits"]) < 1e-4
