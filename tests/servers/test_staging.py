import json
import os
from pathlib import Path

import huggingface_hub.constants
import pytest
from transformers import AutoTokenizer

from quant_methods.errors import CheckpointError
from qx.serving.staging import read_source, stage
from tests.corpus import corpus_folder
from tests.servers.checkpoints import GPTQ, MOE
from tests.transformers.helpers import edited

GGUF = corpus_folder("gguf-lora") / "tiny-llama-Q8_0.gguf"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", tmp_path / "assets")


def test_the_engine_sees_a_dense_model():
    staged = stage(str(GPTQ))
    assert "quantization_config" not in json.loads(Path(staged.folder, "config.json").read_text())
    assert staged.tokenizer == str(GPTQ)
    assert "model.layers.0.mlp.up_proj.qweight" in read_source(staged.folder)[0].tensors


def test_a_bare_gguf_gets_a_tokenizer_however_it_is_named():
    staged = stage(str(GGUF))
    tokenizer = AutoTokenizer.from_pretrained(staged.tokenizer)
    assert tokenizer.decode(tokenizer.encode("the sea", add_special_tokens=False)) == "the sea"
    assert stage(f"{GGUF.parent}:{GGUF.name}") == staged


def test_the_path_that_keys_the_compile_cache_follows_the_weights(tmp_path):
    model = edited(GPTQ, tmp_path / "model")
    first = stage(str(model))
    assert stage(str(model)) == first and first.folder != str(model)
    os.utime(model / "model.safetensors", ns=(1, 1))
    assert stage(str(model)).folder != first.folder


@pytest.mark.parametrize(
    ("source", "change", "message"),
    [
        (GPTQ, {"intermediate_size": 256}, r"mlp\.\w+ is \[\d+, \d+\], but the config makes it \[256, 256\]"),
        (MOE, {"moe_intermediate_size": 64}, r"experts\.\d\.\w+ is .*, but the config makes it"),
    ],
)
def test_refusals_before_the_engine_starts(source, change, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        stage(str(edited(source, tmp_path / "model", **change)))


def test_only_a_staged_folder_can_name_the_weights(tmp_path):
    (tmp_path / "qx_source.json").write_text(json.dumps({"path": str(GPTQ), "shapes": {}}))
    with pytest.raises(CheckpointError, match="--quantization qx"):
        read_source(str(tmp_path))
