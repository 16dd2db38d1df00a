"""Files that transformers cannot follow are refused, by the name of the key or tensor."""

import pytest

from quant_methods.checkpoint import open_checkpoint
from quant_methods.errors import CheckpointError
from tests.families.cases import CASES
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
