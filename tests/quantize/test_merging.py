"""Adapters merged into their base's own format. The updates are a small share of a step, as real ones are."""

import json
import shutil
from types import SimpleNamespace

import gguf
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from quant_methods.checkpoint.gguf import read_header
from quant_methods.errors import CheckpointError
from quant_methods.quantize.ggml.blocks import FORMATS
from quant_methods.quantize.ggml.encoding import decode, encode
from quant_methods.quantize.merging.blocks import merge_blocks
from quant_methods.quantize.merging.survival import share_kept
from qx.cli import main
from qx.quantizing import merge
from qx.quantizing.calibration import watching
from qx.quantizing.merging.changes import SplitHessian, moments
from qx.quantizing.merging.pipeline import _judge
from qx.quantizing.merging.trial import Perplexities
from tests.corpus import about, corpus_folder, corpus_folders
from tests.transformers.helpers import ARCHITECTURES, GGUF, GPTQ, MOE, assert_same_bits, load, logits, saved_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BASE = corpus_folder(GGUF) / about(corpus_folder(GGUF))["gguf_file"]
AWQ, EXL3 = "awq-gemm-g32-qwen2-bias", "exl3-qwen2-bias-3bpw-mul1"
ROWS = torch.randint(32, (8, 48), generator=torch.Generator().manual_seed(0))
ATTENTION = ["q_proj", "v_proj", "o_proj"]


def adapter_for(base, folder, size, targets=ATTENTION, **options):
    """A random one. `size` is the spread of B."""
    torch.manual_seed(0)
    model = get_peft_model(load(base), LoraConfig(r=2, lora_alpha=2, target_modules=targets, **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            parameter.data.normal_(std=size)
    model.save_pretrained(folder / "adapter")
    return folder / "adapter"


def effect_kept(base, adapter, merged):
    """The change of the logits, projected on the one that PEFT gives with the adapter unmerged.

    It is the median over tokens, as a token that is routed to other experts would outweigh all the rest.
    """
    before = logits(load(base), ROWS)
    wanted = logits(PeftModel.from_pretrained(load(base), adapter), ROWS) - before
    return (((logits(load(merged), ROWS) - before) * wanted).sum(2) / wanted.square().sum(2)).median().item()


def share(found, wanted):
    return ((found * wanted).sum() / wanted.square().sum()).item()


@torch.no_grad()
def effect_in_layers(base, adapter, merged):
    """The same for the adapted layers' own outputs, where the noise of a tiny model does not drown a small update."""
    adapted, after, pairs = PeftModel.from_pretrained(load(base), adapter).get_base_model(), load(merged), []

    def compare(name, inputs, outputs):
        before = layers[name].base_layer(inputs)
        pairs.append(torch.stack([after.get_submodule(name)(inputs) - before, outputs - before]).flatten(1))

    layers = {name: module for name, module in adapted.named_modules() if hasattr(module, "lora_A")}
    with watching(layers, compare):
        logits(adapted, ROWS)
    return share(*torch.cat(pairs, 1))


def tensors_of(path):
    return {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


def metadata_of(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: [part.tobytes() for part in field.parts] for key, field in fields if key != "GGUF.tensor_count"}


@pytest.mark.parametrize("steps", [0.02, 2])
@pytest.mark.parametrize("type_name", FORMATS)
def test_every_type_carries_an_update(type_name, steps):
    torch.manual_seed(0)
    weight = torch.randn(64, 256)
    weight[0] = 0
    blocks = encode(weight, type_name)
    base, update = decode(blocks, type_name), torch.randn(64, 4) @ torch.randn(4, 256) / 2
    noise = (base - weight).norm()
    update *= steps * 12**0.5 * noise / update.norm()
    merged, survival = merge_blocks(base, update, blocks, type_name, None, "w")
    change = torch.tensor(gguf.dequantize(merged.numpy(), gguf.GGMLQuantizationType[type_name.upper()])) - base
    kept = ((change * update).sum() / update.square().sum()).item()
    assert 0.9 < kept < 1.1
    assert share_kept([survival]) == pytest.approx(min(kept, 1), abs=1e-3)
    if steps < 1:
        plain = decode(encode(base + update, type_name, scales_of=blocks), type_name) - base
        assert (plain * update).sum() < 0.3 * update.square().sum()
        assert (change - update).norm() < 0.6 * noise


@pytest.mark.parametrize("type_name", ["q4_k", "q8_0"])
def test_loud_inputs_get_their_share_of_an_update(type_name):
    """Their codes cost most to move. If quiet inputs made up for that, the update would lose half its effect."""
    torch.manual_seed(0)
    weight, loudness = torch.randn(256, 256), (0.7 * torch.randn(256)).exp()
    seen, unseen = (torch.randn(2, 2048, 256) + torch.randn(2, 2048, 32) @ torch.randn(32, 256) / 4) * loudness
    blocks = encode(weight, type_name)
    base, update = decode(blocks, type_name), torch.randn(256, 2) @ torch.randn(2, 256)
    update *= 0.04 * (base - weight).norm() / update.norm()
    inputs = SplitHessian(256)
    inputs.add(seen)
    hessian, held_out = moments(inputs)
    merged, _ = merge_blocks(base, update, blocks, type_name, hessian, "w", held_out)
    change = decode(merged, type_name) - base
    assert 0.95 < share(change, update) < 1.3
    assert 0.95 < share(unseen @ change.T, unseen @ update.T) < 1.2


def test_a_gguf_file_changes_only_in_the_adapted_tensors(tmp_path, capsys):
    adapter, out = adapter_for(BASE, tmp_path, 0.002), tmp_path / "out.gguf"
    options = ["--format", "gguf", "--adapter", adapter, "--rows", "8", "--row-length", "24"]
    assert not main(["quantize", *map(str, [BASE, out, *options])])
    printed = capsys.readouterr().out
    assert "% of the update" in printed and "perplexity: base" in printed
    before, after = tensors_of(BASE), tensors_of(out)
    assert metadata_of(out) == metadata_of(BASE) and out.stat().st_size == BASE.stat().st_size
    assert [(name, kind) for name, (kind, _) in after.items()] == [(name, kind) for name, (kind, _) in before.items()]
    changed = {name.split(".")[2] for name in before if before[name] != after[name]}
    assert changed == {"attn_q", "attn_v", "attn_output"}
    assert 0.9 < effect_kept(BASE, adapter, out) < 1.1
    assert {path.name for path in tmp_path.iterdir()} == {"adapter", "out.gguf"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "base",
    [path for path in sorted(ARCHITECTURES.glob("*.gguf")) if path.stem not in ("adapter", "llama-q2_0")],
    ids=lambda path: path.stem,
)
def test_families_keep_the_effect(base, tmp_path):
    adapter, out = adapter_for(base, tmp_path, 0.01, "all-linear"), tmp_path / "out.gguf"
    merge(base, out, adapter, calibration=ROWS, min_kept=0)
    assert metadata_of(out) == metadata_of(base)
    assert 0.85 < effect_kept(base, adapter, out) < 1.15


@pytest.mark.slow
def test_a_family_whose_file_moves_columns(tmp_path):
    folder, out = ARCHITECTURES.parent / "families" / "gguf-qwen35-q4_k_m", tmp_path / "out.gguf"
    adapter = adapter_for(folder, tmp_path, 0.02, ["out_proj", "in_proj_qkv"])
    merge(folder, out, adapter, calibration=ROWS, min_kept=0)
    assert 0.85 < effect_kept(folder, adapter, out) < 1.15


@pytest.mark.slow
def test_an_adapted_embedding_leaves_its_tied_head_as_it_was(tmp_path):
    base, out = ARCHITECTURES / "gemma3.gguf", tmp_path / "out.gguf"
    adapter = adapter_for(base, tmp_path, 0.002, ["embed_tokens"])
    merge(base, out, adapter, method="rtn")
    before, after = tensors_of(base), tensors_of(out)
    assert after["output.weight"] == before["token_embd.weight"] != after["token_embd.weight"]
    assert 0.85 < effect_kept(base, adapter, out) < 1.15


@pytest.mark.slow
def test_a_type_with_no_encoder_is_refused_until_it_may_be_widened(tmp_path):
    base, out = shutil.copyfile(BASE, tmp_path / "base.gguf"), tmp_path / "out.gguf"
    reader, writer = gguf.GGUFReader(BASE), gguf.GGUFWriter(base, "llama")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[1] if field.types[1:] else None)
    for tensor in reader.tensors:
        data, kind = tensor.data, tensor.tensor_type
        if tensor.name == "blk.0.attn_v.weight":
            kind = gguf.GGMLQuantizationType.TQ2_0
            data = gguf.quantize(gguf.dequantize(data, tensor.tensor_type), kind)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()

    adapter = adapter_for(base, tmp_path, 0.01)
    with pytest.raises(CheckpointError, match=r"blk.0.attn_v.weight is TQ2_0.*--wider"):
        merge(base, out, adapter)
    merge(base, out, adapter, wider="Q8_0", method="rtn")
    assert read_header(out).tensors["blk.0.attn_v.weight"].type_name == "q8_0"
    assert 0.9 < effect_kept(base, adapter, out) < 1.1


@pytest.mark.slow
@pytest.mark.parametrize("source", [GPTQ, AWQ, EXL3])
def test_a_folder_keeps_its_format_and_its_other_tensors(source, tmp_path):
    base, out = corpus_folder(source), tmp_path / "out"
    adapter = adapter_for(base, tmp_path, 0.01)
    assert merge(base, out, adapter, calibration=ROWS).kept > 0.9
    before, after = saved_tensors(base), saved_tensors(out)
    assert {key: (t.shape, t.dtype) for key, t in after.items()} == {
        key: (t.shape, t.dtype) for key, t in before.items()
    }
    others = [key for key in before if key.split(".")[-2] not in ATTENTION]
    assert_same_bits(*({key: tensors[key] for key in others} for tensors in (after, before)))
    assert json.loads((out / "config.json").read_text()) == json.loads((base / "config.json").read_text())
    assert 0.95 < effect_in_layers(base, adapter, out) < 1.2
    if source != EXL3:  # at 3 bits the noise is four times the effect, and this figure varies by 0.2 with the seed
        assert 0.85 < effect_kept(base, adapter, out) < 1.15


@pytest.mark.corpus
@pytest.mark.parametrize(
    "base",
    corpus_folders("gptq-4bit-gpt2", "gptq-4bit-rot*", "gptq-dynamic", "awq-gemv-fast*", "exl3-pa*", "gguf-split*")
    or [corpus_folder(AWQ)],
    ids=lambda folder: folder.name,
)
def test_dialects_keep_the_effect(base, tmp_path):
    size, targets = (0.1, ["c_attn"]) if "gpt2" in base.name else (0.02, ["v_proj", "down_proj"])  # above the noise
    adapter = adapter_for(base, tmp_path, size, targets)
    out = tmp_path / ("out.gguf" if base.name.startswith("gguf") else "out")
    merge(base, out, adapter, method="rtn", gguf_file=about(base).get("gguf_file"))
    assert 0.8 < effect_kept(base, adapter, out) < 1.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "size", "options", "wider"),
    [
        (MOE, 0.02, {"targets": ["down_proj", "lm_head"]}, None),
        (GPTQ, 0.5, {"use_dora": True}, None),
        (GPTQ, 0.01, {}, 8),
        (EXL3, 0.02, {"targets": ["v_proj"]}, 8),
        (EXL3, 0.3, {"targets": ["v_proj"]}, None),
    ],
)
def test_experts_large_updates_and_wider_layers(source, size, options, wider, tmp_path):
    base, out = corpus_folder(source), tmp_path / "out"
    adapter = adapter_for(base, tmp_path, size, **options)
    result = merge(base, out, adapter, calibration=ROWS, wider=wider, min_kept=0)
    assert 0.85 < effect_kept(base, adapter, out) < 1.15
    assert wider is None or {layer.bits for layer in result.layers} == {wider}


def test_a_merge_that_keeps_too_little_writes_nothing(tmp_path):
    adapter = adapter_for(GPTQ, tmp_path, 1e-7)
    with pytest.raises(CheckpointError, match=r"keeps \d+% of the update.*--wider 8"):
        merge(corpus_folder(GPTQ), tmp_path / "out", adapter, method="rtn")
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_a_lost_gain_fails_on_the_users_text_and_warns_on_the_models_own(caplog):
    found, target = Perplexities(20, 10, 14, gain_kept=0.5), SimpleNamespace(advice="Widen it")
    with pytest.raises(CheckpointError, match=r"keeps 50% of the adapter's gain.*Widen it"):
        _judge(found, 0.9, target, is_users_text=True)
    _judge(found, 0.9, target, is_users_text=False)
    assert "keeps 50%" in caplog.text


@pytest.mark.slow
def test_a_stopped_merge_resumes_to_the_same_bytes(tmp_path):
    def stop(stage, done, total, layer):
        if layer and "attn_v" in layer.name:
            raise KeyboardInterrupt

    adapter = adapter_for(BASE, tmp_path, 0.002)
    merge(BASE, tmp_path / "whole.gguf", adapter, method="rtn")
    with pytest.raises(KeyboardInterrupt):
        merge(BASE, tmp_path / "out.gguf", adapter, method="rtn", progress=stop)
    assert not (tmp_path / "out.gguf").exists()
    merge(BASE, tmp_path / "out.gguf", adapter, method="rtn")
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
