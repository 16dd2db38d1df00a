"""Files that transformers cannot follow are refused, by the name of the key or tensor."""

import shutil
import struct
from pathlib import Path

import pytest

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.gguf import read_header
from quant_methods.errors import CheckpointError
from qx.transformers import releases
from tests.families.cases import CASES
from tests.families.checks import Sample
from tests.families.converting import sample_folder

pytestmark = pytest.mark.slow

REFUSED = [
    ("deci", "attention.head_count_kv", [2, 1], "the same in every layer"),
    ("mpt", "attention.max_alibi_bias", 16.0, "must be 8"),
    ("bloom", "feed_forward_length", 96, "must be 256"),
    ("olmo", "attention.layer_norm_epsilon", 1e-3, "must be 1e-05"),
    ("falcon", "tensor_data_layout", "reference", "only jploski"),
    ("phimoe", "expert_used_count", 3, "must be 2"),
    ("afmoe", "expert_weights_norm", False, "must be True"),
    ("modern-bert", "hidden_activation", "mish", "qx knows only"),
    ("gemma-embedding", "dense_2_feat_in", 64, "does not apply"),
    ("gemma3n", "attention.shared_kv_layers", 3, "some keys to share"),
    ("glm-dsa", "attention.indexer.types", [False, True, True], "an indexer of its own"),
    ("granitehybrid-bamba", "rope.dimension_count", 4, "half of each head"),
    ("mimo2", "attention.head_count_kv", [2, 2, 2], "twice as large"),
    ("deepseek4", "attention.compress_ratios", [0, 4, 64], "qx knows only 0, 4, 128"),
    ("deepseek4", "swiglu_clamp_shexp", [1.5, 1.5, 2.0], "one limit"),
]


def file_with(name, keys):
    return sample_folder(name, CASES[name].but(keys=keys)) / "tiny.gguf"


@pytest.mark.parametrize(("name", "key", "value", "cause"), REFUSED)
def test_a_setting_that_transformers_lacks_is_refused(name, key, value, cause):
    with pytest.raises(CheckpointError, match=f"{key} is .*{cause}"):
        open_checkpoint(file_with(name, {key: value}))


def test_jamba_with_attention_at_uneven_steps_is_refused():
    with pytest.raises(CheckpointError, match=r"attn layers are \[0, 1, 3\]"):
        open_checkpoint(file_with("jamba", {"attention.head_count_kv": [2, 2, 0, 2]}))


def test_the_first_gemma3n_files_count_their_sharing_layers_with_a_float():
    config = open_checkpoint(file_with("gemma3n", {"attention.shared_kv_layers": 2.0})).config
    assert config["num_kv_shared_layers"] == 2


def test_a_token_that_is_routed_to_no_expert_is_refused(tmp_path):
    file = Path(shutil.copy(file_with("deepseek4", {}), tmp_path))
    with file.open("r+b") as stream:
        stream.seek(read_header(file).tensors["blk.0.ffn_gate_tid2eid.weight"].offset)
        stream.write((4).to_bytes(4, "little"))
    with pytest.raises(CheckpointError, match=r"tid2eid\.weight holds an index outside 0 to 3"):
        open_checkpoint(file).tensors["model.layers.0.mlp.gate.tid2eid"].read()


def test_integers_in_place_of_weights_are_refused(tmp_path):
    source = file_with("mimo2", {}).read_bytes()
    entry = b"output_norm.weight" + struct.pack("<IQ", 1, 64)  # its rank and its length. Its type follows.
    (tmp_path / "tiny.gguf").write_bytes(source.replace(entry + struct.pack("<I", 0), entry + struct.pack("<I", 26)))
    with pytest.raises(CheckpointError, match=r"output_norm\.weight is int32, but this tensor must hold floats"):
        open_checkpoint(tmp_path / "tiny.gguf")


@pytest.mark.parametrize(("name", "release"), [("mamba2", "5.23"), ("granitehybrid", "5.23"), ("t5-umt5", "5.24")])
def test_a_release_of_transformers_that_computes_it_wrongly_is_refused(name, release, monkeypatch):
    sample = Sample(sample_folder(name, CASES[name]))
    monkeypatch.setattr(releases.transformers, "__version__", f"{release}.0")
    sample.load()
    monkeypatch.setattr(releases.transformers, "__version__", "5.22.2")
    with pytest.raises(CheckpointError, match=rf"tiny\.gguf needs transformers {release} or later\. 5\.22\.2 is"):
        sample.load()
