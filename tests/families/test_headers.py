"""What a sample's header leads to, without running the model."""

import pytest
import torch

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.gguf import read_header, views
from quant_methods.checkpoint.gguf.config import GgufFile, read_config
from quant_methods.checkpoint.gguf.header import Header
from quant_methods.checkpoint.gguf.metadata import Metadata
from quant_methods.checkpoint.gguf.reading import read_tensors
from quant_methods.checkpoint.tensors import DerivedTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.transforms import ByGroup
from quant_methods.inspection.summary import Summary, describe_config
from qx.serving.staging import stage
from tests.families.cases import CASES
from tests.families.converting import sample_folder


def cache_bytes(checkpoint):
    summary = Summary("")
    describe_config(summary, checkpoint)
    return summary.cache_bytes_per_token


@pytest.mark.families
def test_an_absent_or_absurd_key_is_taken_or_refused_by_name(sample):
    header = read_header(sample.file)
    architecture = header.metadata["general.architecture"]
    for key in (key for key in header.metadata if key.startswith(f"{architecture}.")):
        others = {name: value for name, value in header.metadata.items() if name != key}
        for values in others, *(others | {key: value} for value in (0, 1, 2**31 - 2)):
            try:
                file = GgufFile(Header(header.path, Metadata(header.path, values), header.tensors), architecture)
                family, config = read_config(file)
                read_tensors(file, family.tensors(config), family.unused, family.model_class)
            except CheckpointError as error:
                assert sample.file.name in str(error)
            else:
                assert config.get("decoder_start_token_id", 0) < config["vocab_size"]


@pytest.mark.families
def test_the_reported_cache_is_what_transformers_holds(sample):
    checkpoint = open_checkpoint(sample.file)
    if not checkpoint.config["architectures"][0].endswith("CausalLM") or "kv_lora_rank" in checkpoint.config:
        return
    cache = sample.load()(torch.tensor([[3]]), use_cache=True).past_key_values
    keys = [layer.keys for layer in cache.layers if getattr(layer, "keys", None) is not None]
    assert cache_bytes(checkpoint) == 2 * 2 * sum(tensor.numel() for tensor in keys)


@pytest.mark.parametrize(
    ("placing", "attending"),
    [
        ({}, 8),
        ({"layer_types": ["linear_attention", "sliding_attention", "conv", "full_attention"] * 2}, 4),
        ({"full_attention_interval": 4}, 2),
        ({"hybrid_override_pattern": "M*-ME*M*"}, 3),
        ({"attn_layer_period": 4, "attn_layer_offset": 1}, 2),
        ({"attn_layer_indices": [5]}, 1),
        ({"num_kv_shared_layers": 3, "per_layer_config": {"02": {"head_dim": 32}}}, 6),
    ],
)
def test_only_layers_that_keep_keys_count_for_the_cache(placing, attending):
    config = {"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    assert cache_bytes(Checkpoint(config | placing, {}, {}, {})) == attending * 2 * 32 * 2


def test_alternating_rows_are_taken_in_one_read():
    values, reads = torch.arange(2000)[:, None], []
    stored = DerivedTensor("gate_up", "int64", (2000, 1), lambda rows: reads.append(rows) or values[rows])
    apart = views.moved_rows(stored, ByGroup(1000, (1, 1)), to_gguf=True)
    assert torch.equal(apart.read(slice(1000, 2000)), values[1::2])
    assert len(reads) == 1


@pytest.mark.slow
def test_a_server_refuses_a_gguf_encoder_that_it_was_not_compared_on():
    with pytest.raises(CheckpointError, match="is a nomic_bert model from GGUF, which qx does not serve in vLLM"):
        stage(str(sample_folder("nomic-bert", CASES["nomic-bert"]) / "tiny.gguf"), engine="vLLM")


@pytest.mark.parametrize("unusual", [{"v_head_dim": 8}, {"compress_ratios": [0, 4]}])
def test_no_size_is_reported_for_a_cache_of_another_kind(unusual):
    config = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    assert cache_bytes(Checkpoint(config | unusual, {}, {}, {})) is None
