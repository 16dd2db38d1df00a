import os
import shutil
import struct
import subprocess
import sys
from array import array
from functools import cache
from itertools import product
from random import Random

import gguf
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import llama_cpp
from quant_methods.checkpoint.gguf import read_header
from quant_methods.errors import CheckpointError
from quant_methods.quantize.ggml.blocks import FORMATS
from quant_methods.quantize.ggml.budget import Option, spend
from quant_methods.quantize.ggml.imatrix import read_imatrix
from quant_methods.quantize.ggml.mixes import MIXES, tensor_types
from qx import QxConfig
from qx.cli import main
from qx.quantizing import Recipe, quantize
from tests.corpus import SMALL_CORPUS, about, corpus_folder, corpus_folders, relative_error
from tests.gguf import llama

UNSEEN = torch.randint(512, (16, 64), generator=torch.Generator().manual_seed(1))
WEIGHED = ("blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight", "blk.0.ffn_down_exps.weight")
MIXED = [SMALL_CORPUS.with_name("families") / "gguf-qwen35-q4_k_m", *corpus_folders("gguf-q*", "gguf-iq4*")]


def load(path):
    return AutoModelForCausalLM.from_pretrained(path, quantization_config=QxConfig(), dtype=torch.float32)


@torch.no_grad()
def logits(path, ids=UNSEEN):
    return load(path)(ids).logits.flatten(0, 1)


def types_of(path):
    return {name: info.type_name for name, info in read_header(path).tensors.items()}


def values_of(path):
    tensors = gguf.GGUFReader(path).tensors
    return {it.name: torch.tensor(gguf.dequantize(it.data, it.tensor_type)) for it in tensors}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows of 256, as the K types need, and some loud channels."""

    @cache
    def make(model_type="llama", **settings):
        torch.manual_seed(0)
        sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | heads | settings))
        for name, parameter in model.named_parameters():
            if name.endswith("layernorm.weight"):
                parameter.data[::16] += 5
        folder = tmp_path_factory.mktemp(model_type)
        model.to(torch.bfloat16).save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(corpus_folder("dense-llama") / name, folder)
        return folder

    return make


@pytest.fixture
def rows():
    return torch.randint(512, (12, 128), generator=torch.Generator().manual_seed(0))


def test_calibration_improves_on_rounding(wide, rows, tmp_path):
    wanted, errors = logits(wide()), []
    for method in "rtn", "gptq", None:
        out = tmp_path / f"{method}.gguf"
        reports = quantize(
            wide(), out, Recipe("gguf", type="q4_k_m", method=method), calibration=None if method == "rtn" else rows
        )
        assert {report.name for report in reports} == {n for n, type in types_of(out).items() if type != "float32"}
        errors.append(relative_error(logits(out), wanted))
        norms = [load(path).model.layers[0].input_layernorm.weight for path in (out, wide())]
        assert torch.equal(*norms) == (method is not None)
    assert max(errors[1:]) < 0.8 * errors[0]
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".gguf"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt2", "phi3", "qwen2", "mixtral", "gpt_oss"])
def test_calibration_helps_other_families(model_type, tiny, rows, tmp_path):
    source = tiny(model_type)
    quantize(source, tmp_path / "plain.gguf", Recipe("gguf", type="Q8_0", method="rtn"))
    reports = quantize(source, tmp_path / "calibrated.gguf", Recipe("gguf", type="Q8_0"), calibration=rows)
    assert not any("no tokens" in report.note for report in reports)
    wanted = logits(source)
    plain, calibrated = (
        (logits(tmp_path / f"{it}.gguf") - wanted).norm(dim=1).median() for it in ("plain", "calibrated")
    )
    assert calibrated < 0.8 * plain


@pytest.mark.slow
@pytest.mark.parametrize("type", MIXES)
def test_llama_cpp_runs_every_type(type, wide, rows, tmp_path):
    source = (
        wide("mixtral", num_local_experts=2, num_hidden_layers=1) if type == "MXFP4_MOE" else wide(num_hidden_layers=1)
    )
    is_float = "float" in MIXES[type].usual
    quantize(
        source, out := tmp_path / "out.gguf", Recipe("gguf", type=type), calibration=None if is_float else rows[:4]
    )
    assert MIXES[type].usual in types_of(out).values()
    assert (
        read_header(out).metadata["general.file_type"]
        == gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"]
    )
    assert (
        relative_error(llama.logits(out, UNSEEN[:1]), logits(out, UNSEEN[:1])) < 0.04
    )  # it rounds activations to 8 bits
    bits = FORMATS[MIXES[type].usual].bits if not is_float else {"F16": 14, "BF16": 11, "F32": 32}[type]
    assert relative_error(logits(out), logits(source)) < 8 * 2**-bits + 1e-5


def sparse_file(path, architecture, blocks, width, matrices, tied=False, **keys):
    """A header of a model's real depth, before tensors of one or two rows."""
    writer = gguf.GGUFWriter(path, architecture)
    keys = {"attention.head_count": 8, "context_length": 8, "embedding_length": width, "block_count": blocks} | keys
    for key, value in keys.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    for key in "layer_norm_rms_epsilon", "layer_norm_epsilon":
        writer.add_float32(f"{architecture}.attention.{key}", 1e-5)
    names = ["token_embd", *([] if tied else ["output"]), *(f"blk.{i}.{m}" for i in range(blocks) for m in matrices)]
    for name in names:
        shape = (keys["expert_count"], 2, width) if name.endswith("_exps") else (2, width)
        writer.add_tensor(f"{name}.weight", torch.ones(shape).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
DENSE, ROUTED = (*ATTENTION, "ffn_up", "ffn_down"), (*ATTENTION, "ffn_gate_inp", "ffn_up_exps", "ffn_down_exps")
FUSED = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
EXPERTS = {"expert_used_count": 2, "expert_feed_forward_length": 2, "expert_shared_feed_forward_length": 2}
DEPTHS = {
    "llama": ("llama", 32, 256, DENSE, False, {"attention.head_count_kv": 2}),
    "narrow": ("llama", 30, 96, DENSE, True, {"attention.head_count_kv": 4}),
    "odd": ("llama", 3, 48, DENSE, True, {}),
    "70b": ("qwen2", 80, 256, DENSE, False, {"attention.head_count_kv": 1}),
    "65b": ("llama", 80, 256, DENSE, False, {}),
    "mixtral": ("llama", 17, 256, ROUTED, False, {"expert_count": 8} | EXPERTS),
    "shared": ("qwen2moe", 24, 256, (*ROUTED, "ffn_down_shexp"), True, {"expert_count": 6} | EXPERTS),
    "gpt2": ("gpt2", 12, 256, FUSED, True, {}),
    "falcon": ("falcon", 32, 256, FUSED, False, {"attention.head_count_kv": 1}),
}


def write_legacy_imatrix(path, entries):
    with path.open("wb") as file:
        file.write(struct.pack("<i", len(entries)))
        for name, values in entries.items():
            file.write(struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 1, len(values)))
            file.write(array("f", values).tobytes())
    return path


@pytest.mark.slow
@pytest.mark.parametrize("model", DEPTHS)
def test_the_mixes_are_llama_quantizes(model, tmp_path):
    *arguments, keys = DEPTHS[model]
    header = read_header(sparse_file(tmp_path / "dense.gguf", *arguments, **keys))
    shapes = {name: info.shape for name, info in header.tensors.items()}
    imatrix = write_legacy_imatrix(tmp_path / "imatrix.dat", {"blk.0.attn_output.weight": [1] * arguments[2]})
    runs = [*((mix, ()) for mix in MIXES), *((mix, ("--imatrix", imatrix)) for mix in ("Q4_0", "Q5_0", "IQ4_XS"))]
    for mix, flags in runs:
        theirs = types_of(llama_cpp.quantize(header.path, tmp_path / "out.gguf", mix, *flags))
        assert tensor_types(mix, shapes, header.metadata, has_importance=bool(flags), dense_type="float32") == theirs, (
            mix
        )


@pytest.mark.slow
@pytest.mark.parametrize("folder", MIXED, ids=lambda folder: folder.name)
def test_a_file_from_llama_cpp_keeps_its_types(folder, tmp_path):
    source = folder / about(folder)["gguf_file"]
    quantize(source, tmp_path / "out.gguf", Recipe("gguf", type=source.stem.rpartition("-")[2], method="rtn"))
    assert types_of(tmp_path / "out.gguf") == types_of(source)


@pytest.mark.slow
def test_both_kinds_of_importance_matrix(wide, tmp_path):
    source = wide("mixtral", num_local_experts=2, num_hidden_layers=1)
    quantize(source, dense := tmp_path / "dense.gguf", Recipe("gguf", type="F16"))
    (text := tmp_path / "text.txt").write_text(" ".join(f"Line {n * n} of {chr(97 + n % 26)}." for n in range(80)))
    files = [
        llama_cpp.imatrix(dense, text, tmp_path / f"imatrix.{kind}", "-c", "128", "--output-format", kind)
        for kind in ("gguf", "dat")
    ]
    shapes = {name: info.shape for name, info in read_header(dense).tensors.items()}
    new, old = ({name: torch.tensor(row) for name, row in read_imatrix(file, shapes).items()} for file in files)
    assert new.keys() == old.keys()
    assert new["blk.0.ffn_down_exps.weight"].shape == (2, 256)
    for name in new:
        torch.testing.assert_close(*(it[name] / it[name].sum(1, keepdim=True) for it in (new, old)))
    exact, errors = values_of(dense), []
    for imatrix in None, *files:
        quantize(
            source, tmp_path / "out.gguf", Recipe("gguf", type="Q4_K_S", method="rtn"), imatrix=imatrix, force=True
        )
        rounded = values_of(tmp_path / "out.gguf")
        errors.append([((rounded[name] - exact[name]).square() * new[name][:, None]).sum() for name in WEIGHED])
    assert (torch.tensor(errors[1:]) < torch.tensor(errors[0])).all()


@pytest.mark.parametrize(
    ("entries", "cut", "problem"),
    [
        ({"a.weight": [1] * 31}, 0, "for another model: it has 31 values for a.weight"),
        ({"a.weight": [float("nan")] * 32}, 0, "negative or not finite"),
        ({"b.weight": [1] * 32}, 0, "names none of its tensors"),
        ({"a.weight": [1] * 32}, 3, "cut short"),
    ],
)
def test_a_wrong_importance_matrix(entries, cut, problem, tmp_path):
    path = write_legacy_imatrix(tmp_path / "imatrix.dat", entries)
    path.write_bytes(path.read_bytes()[: -cut or None])
    with pytest.raises(CheckpointError, match=problem):
        read_imatrix(path, {"a.weight": (4, 32)})


@pytest.mark.parametrize(
    "model", [{}, pytest.param({"model_type": "mixtral", "num_local_experts": 2}, marks=pytest.mark.slow)]
)
def test_a_size_beats_the_named_type(model, wide, rows, tmp_path):
    source, named, sized = wide(**model), tmp_path / "named.gguf", tmp_path / "sized.gguf"
    quantize(source, named, Recipe("gguf", type="Q3_K_M"), calibration=rows)
    quantize(source, sized, Recipe("gguf", size=named.stat().st_size), calibration=rows)
    assert 0.98 * named.stat().st_size < sized.stat().st_size <= named.stat().st_size
    assert relative_error(logits(sized), logits(source)) < relative_error(logits(named), logits(source))
    with pytest.raises(ValueError, match="the smallest GGUF file of this model has"):
        quantize(source, tmp_path / "small.gguf", Recipe("gguf", size=1000))


def test_the_budget_is_spent_as_well_as_by_trying_all():
    random = Random(0)
    for _ in range(20):
        options = {name: {type: Option(random.randint(1, 50), random.random()) for type in "abc"} for name in "wxyz"}
        budget = sum(min(own.values()).nbytes for own in options.values()) + random.randint(0, 60)
        mixes = (
            mix
            for mix in product(*(own.values() for own in options.values()))
            if sum(it.nbytes for it in mix) <= budget
        )
        best = min(mixes, key=lambda mix: sum(it.loss for it in mix))
        chosen = spend(options, budget)
        assert tuple(options[name][chosen[name]] for name in options) == best


@pytest.mark.parametrize("stop", ["blk.1.attn_v.weight", "token_embd.weight"])
def test_a_stopped_run_resumes_to_the_same_bytes(stop, tiny, rows, tmp_path):
    recipe, seen = Recipe("gguf", type="Q4_0"), []

    def interrupt(stage, done, total, layer):
        if layer and layer.name == stop:
            raise KeyboardInterrupt

    whole = quantize(tiny("llama"), tmp_path / "whole.gguf", recipe, calibration=rows)
    out = tmp_path / "out.gguf"
    with pytest.raises(KeyboardInterrupt):
        quantize(tiny("llama"), out, recipe, calibration=rows, progress=interrupt)
    assert not out.exists()
    assert quantize(tiny("llama"), out, recipe, calibration=rows, progress=lambda *it: seen.append(it[3])) == whole
    assert not any(layer.name.startswith("blk.0.") for layer in filter(None, seen))
    assert out.read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert len(list(tmp_path.iterdir())) == 2


@pytest.fixture(scope="module")
def dense_file(wide, tmp_path_factory):
    """With experts, and rows of 48, which fill no block."""
    path = tmp_path_factory.mktemp("dense") / "dense.gguf"
    source = wide("mixtral", num_local_experts=2, num_hidden_layers=1, intermediate_size=48)
    quantize(source, path, Recipe("gguf", type="BF16"))
    return source, path


@pytest.mark.parametrize("type", ["Q4_K_M", "Q5_0"])
@pytest.mark.parametrize("has_imatrix", [False, True])
def test_a_dense_file_gives_the_tensors_that_its_checkpoint_does(dense_file, type, has_imatrix, tmp_path):
    entries = {"blk.0.ffn_up_exps.weight": torch.rand(512).tolist(), "blk.0.attn_q.weight": torch.rand(256).tolist()}
    imatrix = write_legacy_imatrix(tmp_path / "imatrix.dat", entries) if has_imatrix else None
    outs = tmp_path / "of-folder.gguf", tmp_path / "of-file.gguf"
    for source, out in zip(dense_file, outs, strict=True):
        quantize(source, out, Recipe("gguf", type=type, method="rtn"), imatrix=imatrix)
    assert "float16" in types_of(outs[1]).values()
    assert outs[0].read_bytes() == outs[1].read_bytes()


def test_a_dense_file_resumes_from_any_length(dense_file, tmp_path):
    def interrupt(stage, done, total, layer):
        if layer and "ffn_up" in layer.name:
            raise KeyboardInterrupt

    recipe, out = Recipe("gguf", type="Q4_0", method="rtn"), tmp_path / "out.gguf"
    whole = quantize(dense_file[1], tmp_path / "whole.gguf", recipe)
    for share in 0.01, 0.7, 1:
        with pytest.raises(KeyboardInterrupt):
            quantize(dense_file[1], out, recipe, progress=interrupt, force=True)
        (partial,) = tmp_path.glob("*.partial/*/out.gguf")
        os.truncate(partial, int(share * partial.stat().st_size))
        assert quantize(dense_file[1], out, recipe, force=True) == whole
        assert out.read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_a_dense_file_is_quantized_without_torch(dense_file, tmp_path):
    script = "import sys; from qx.cli import main; assert not main(sys.argv[1:]); assert 'torch' not in sys.modules"
    options = ["--format", "gguf", "--type", "Q8_0", "--method", "rtn"]
    subprocess.run([sys.executable, "-c", script, "quantize", dense_file[1], tmp_path / "o.gguf", *options], check=True)


def test_the_command(tiny, tmp_path, capsys):
    out = tmp_path / "a b" / "out é.gguf"

    def run(source, *options):
        return main(["quantize", str(source), str(out), "--format", "gguf", *options]), capsys.readouterr()

    status, printed = run(tiny("llama"), "--type", "q5_0", "--rows", "4", "--row-length", "16")
    assert status == 0
    assert "15 layers in Q5_0" in printed.out
    before = out.read_bytes()
    for source, options, problem in [
        (tiny("llama"), ["--type", "Q8_0"], "pass --force"),
        (out, ["--type", "F16", "--force"], "never overwritten"),
        (out, ["--type", "Q7"], "the type is one of"),
        (out, [], "either a type"),
        (out, ["--type", "Q8_0", "--size", "1GB"], "either a type"),
        (out, ["--size", "1GB", "--method", "rtn"], "rtn does not"),
        (out, ["--type", "Q8_0", "--group-size", "32"], "does not apply"),
        (out, ["--type", "F16", "--calibration", __file__], "takes no calibration"),
        (out, ["--type", "Q8_0", "--imatrix", __file__, "--calibration", __file__], "takes the place"),
    ]:
        status, printed = run(source, *options)
        assert status != 0
        assert problem in printed.err
    assert out.read_bytes() == before
    assert list(out.parent.iterdir()) == [out]
