"""What the plugins decide before an engine builds anything."""

import json

import pytest

from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.errors import CheckpointError
from qx import cpu_setup
from qx.serving import models
from qx.serving.drafts import require_draft_block, stage_draft
from qx.serving.pooling import pooling_files
from qx.serving.staging import stage
from qx.serving.support import mmproj_option
from qx.vllm import _has_flag, detect_platform
from tests.corpus import corpus_folder
from tests.servers.checkpoints import GPTQ
from tests.servers.test_staging import GGUF, _own_cache  # noqa: F401


def test_vllm_gets_no_platform_without_the_flag(monkeypatch):
    monkeypatch.delenv(cpu_setup.SWITCH, raising=False)
    monkeypatch.setattr("sys.argv", ["vllm", "serve", "qx", "--quantization", "gptq"])
    assert detect_platform() is None
    assert all(_has_flag(command.split()) for command in ("a --quantization qx", "a --quantization=qx", "-q qx a"))


def test_a_gguf_family_that_was_not_compared_in_an_engine_is_refused_there(monkeypatch):
    monkeypatch.setitem(models.SERVED, "llama", models.Served((models.VLLM,)))
    stage(str(GGUF), engine=models.VLLM, with_tokenizer=False)
    models.check_served(models.SGLANG, "model", open_checkpoint(GPTQ))
    with pytest.raises(CheckpointError, match="a llama model from GGUF, which qx does not serve in SGLang"):
        stage(str(GGUF), engine=models.SGLANG)


def test_only_a_packed_draft_is_staged():
    assert stage_draft(str(corpus_folder("dense-llama")), models.VLLM) is None
    assert stage_draft(str(GPTQ), models.VLLM)


@pytest.mark.parametrize(("model", "message"), [(GPTQ, "holds no multi-token"), (GGUF, "block of a GGUF file")])
def test_a_missing_draft_block_is_named(model, message):
    with pytest.raises(CheckpointError, match=message):
        require_draft_block("model", stage(str(model), with_tokenizer=False).folder)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([{"type": "models.Pooling", "path": "pool"}], "pools by .*max_tokens"),
        ([{"type": "models.LayerNorm", "path": "pool"}], "LayerNorm module"),
        ([{"type": "models.Pooling", "path": "../pool"}], "outside the model"),
        ([{"type": "models.Pooling"}], "not a list of modules"),
    ],
)
def test_pooling_that_the_engines_would_pass_over_is_refused(modules, message, tmp_path):
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool" / "config.json").write_text('{"pooling_mode_max_tokens": true}')
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(CheckpointError, match=message):
        pooling_files(find_checkpoint(tmp_path)[0])


@pytest.mark.parametrize("extra", [{"mmproj": "a.gguf"}, {"mmproj_file": 1}])
def test_a_mistyped_option_of_the_loader_is_refused(extra):
    with pytest.raises(ValueError, match="mmproj_file"):
        mmproj_option(extra)
