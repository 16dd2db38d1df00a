import json
import subprocess
import sys

import pytest
import torch

from tests.cli.support import edited_copy, error_line, model_path, qx
from tests.corpus import corpus_folder, corpus_folders

GPTQ = corpus_folder("gptq-4bit-g32-asym-descact")
DOWN = "model.layers.1.mlp.down_proj"


def inspect(capsys, *arguments):
    status = qx("inspect", *arguments, "--json")
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["loadable"] else 1)
    return report


@pytest.mark.corpus
@pytest.mark.parametrize("folder", corpus_folders(), ids=lambda folder: folder.name)
def test_a_sound_checkpoint_has_no_problem_and_the_size_of_its_files(folder, capsys):
    report = inspect(capsys, model_path(folder))
    assert report["problems"] == []
    assert report["checked_against_architecture"]
    files = [path for path in (*folder.glob("*.safetensors"), *folder.glob("*.gguf")) if "lora-F16" not in path.name]
    assert report["memory_bytes"] == pytest.approx(sum(path.stat().st_size for path in files), rel=0.05)


def test_the_figures_of_a_known_checkpoint(capsys):
    report = inspect(capsys, GPTQ)
    assert (report["format"], report["writer"], report["parameters"]) == ("gptq", "gptqmodel 7.7.0", 1_443_072)
    # Codes, a float16 scale and a 4-bit zero for each 32, and an int32 group for each input.
    (down,) = [row for row in report["layers"] if row["kind"] == "mlp.down_proj"]
    assert (down["count"], down["bits_per_weight"]) == (2, 4 + 20 / 32 + 32 / 256)
    assert report["cache_bytes_per_token"] == 2 * 2 * 128 * 2


@pytest.mark.corpus
def test_it_never_imports_torch():
    script = "import sys, qx.cli\nfor path in sys.argv[1:]: assert qx.cli.main(['inspect', path]) == 0\n"
    script += "assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script, *map(model_path, corpus_folders())], check=True, capture_output=True)


def _drop(prefix):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


@pytest.mark.parametrize(
    ("edit", "config", "problem"),
    [
        (_drop(f"{DOWN}.scales"), {}, f"{DOWN}.scales"),
        (_drop(DOWN), {}, f"{DOWN} is missing"),
        (_drop("lm_head"), {}, "lm_head is missing"),
        (None, {"intermediate_size": 384}, "has the shape [512, 256], but the config implies [384, 256]"),
        (None, {"num_hidden_layers": 1}, "is unused: the config has 1 layers"),
        (None, {"num_hidden_layers": 1000}, "model.layers.2.input_layernorm is missing"),
        (None, {"quantization_config": {"quant_method": "gptq", "bits": 8}}, "disagree"),
    ],
)
def test_each_command_names_the_reason_that_it_would_not_load(edit, config, problem, tmp_path, capsys):
    source = edited_copy(GPTQ, tmp_path / "source", edit, **config)
    assert problem in inspect(capsys, source)["problems"][0]
    for command in ["inspect", source], ["dequantize", source, tmp_path / "out"]:
        assert qx(*command) == 1
        assert problem in error_line(capsys)


def test_verify_reads_the_values(tmp_path, capsys):
    source = edited_copy(GPTQ, tmp_path / "source", lambda tensors: tensors[f"{DOWN}.scales"].fill_(torch.inf))
    assert inspect(capsys, source)["loadable"]
    assert f"{DOWN}.scales" in inspect(capsys, source, "--verify")["problems"][0]


@pytest.mark.parametrize("kind", ["sound", "damaged"])
def test_a_checkpoints_strings_stay_plain_text(kind, tmp_path, capsys):
    text = "\x1b]0;title\x07\x9b2J\r\n[/red]:smile:\u202e"
    extra = {f"{text}.{'weight' if kind == 'sound' else 'qweight'}": torch.ones(2, 2)}
    source = edited_copy(GPTQ, tmp_path / "source", lambda tensors: tensors.update(extra), architectures=[text])
    assert qx("inspect", source) == (kind == "damaged")
    out, errors = capsys.readouterr()
    assert r"\x1b]0;title\x07\x9b2J\r [/red]:smile:\u202e" in out
    assert (out + errors).replace("\n", "").isprintable()
    assert errors.count("\n") == (kind == "damaged")
