"""Every key of a quantization config is read, known to be harmless, refused by name, or warned of."""

import json
import warnings

import pytest
import transformers

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.settings import Settings
from quant_methods.errors import CheckpointError
from quant_methods.formats import check_quantization, find_weights
from quant_methods.formats.keys import KEYS
from quant_methods.formats.methods import METHODS
from tests.corpus import CORPUS
from tests.formats.helpers import LAYERS, copy_of, edit_json, sample

HADAMARD = {"algorithm": "hadamard", "block_size": 32, "allow_online_rotation": False}
FOLDED = {"algorithm": "spinquant", "r1": True, "r2": True, "r3": False, "r4": False, "online_r1_rotation": False}


def test_each_method_has_its_keys():
    assert KEYS.keys() == METHODS.keys()


def test_peers_checkpoints_have_no_unknown_key():
    configs = [sample(path.stem).quantization for path in LAYERS.iterdir()]
    configs += [open_checkpoint(path.parent).quantization for path in CORPUS.glob("*/config.json")]
    assert len({Settings(config).method for config in configs}) > 10
    assert [key for config in configs for key in check_quantization(config)] == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GPTQConfig", {"bits": 4, "dataset": "c4", "model_seqlen": 8, "pad_token_id": 0, "max_input_length": 8}),
        ("AwqConfig", {"modules_to_not_convert": ["gate"]}),
        ("AutoRoundConfig", {}),
        ("BitsAndBytesConfig", {"load_in_4bit": True}),
        ("FineGrainedFP8Config", {"modules_to_convert": ["embed"]}),
        ("FbgemmFp8Config", {}),
        ("Mxfp4Config", {}),
    ],
)
def test_transformers_writes_no_unknown_key(name, arguments):
    written = json.loads(json.dumps(getattr(transformers, name)(**arguments).to_dict()))
    assert check_quantization({key: "set" if value is None else value for key, value in written.items()}) == []


@pytest.mark.parametrize("method", METHODS)
def test_autorounds_rotations_are_refused_under_every_method(method):
    for key, value in [
        ("rotation_config", HADAMARD),
        ("Rotation-Config", "default"),
        ("rotation_configs", [HADAMARD]),
        ("spinquant_config", FOLDED | {"r4": True}),
        ("spinquant_config", FOLDED | {"online_r1_rotation": True}),
    ]:
        with pytest.raises(CheckpointError, match=f"{key}.* is not supported"):
            check_quantization({"quant_method": method, key: value})
    unset = {"rotation_config": None, "rotation_configs": [], "spinquant_config": FOLDED}
    assert check_quantization({"quant_method": method} | unset) == []


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("auto-round", {"extra_config": {"lm_head": {"rotation_config": HADAMARD}}}, "lm_head.*rotation_config"),
        ("auto-round", {"data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ("auto-round", {"packing_format": "auto_round:llm_compressor"}, "packing_format"),
        ("auto-round", {"transform_config": {"transform_type": "hadamard"}}, "transform_config"),
        *[(method, {"rotation": "hadamard"}, "rotation") for method in ("awq", "fp8", "exl3", "paroquant")],
        ("gptq", {"format": "qqq"}, "format 'qqq'"),
        ("fp8", {"weight_scale_semantics": "direct"}, "weight_scale_semantics"),
        ("fp8", {"dynamic": {".*": {"weight_scale_method": "column"}}}, "weight_scale_method"),
        ("fp8", {"expert_dtype": "int4"}, "expert_dtype"),
        ("compressed-tensors", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("compressed-tensors", {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config.*novice"),
        ("compressed-tensors", {"config_groups": {"a": {"weights": {"type": "codebook"}}}}, "codebook"),
        ("compressed-tensors", {"config_groups": {"a": {"weights": {"sub_block_structure": [1, 32]}}}}, "sub_block"),
        ("modelopt", {"quantized_layers": {"up": {"quant_algo": "W4A16_AWQ"}}}, "w4a16_awq"),
        ("modelopt", {"has_zero_point": True}, "has_zero_point"),
        ("mlx", {"model.up": {"bits": 4, "global_scale": True}}, "global_scale"),
        ("qx", {"format_version": 2}, "format_version"),
    ],
)
def test_the_config_alone_is_enough_to_refuse(method, settings, message):
    with pytest.raises(CheckpointError, match=message):
        check_quantization({"quant_method": method} | settings)


@pytest.mark.parametrize(
    ("method", "settings", "unknown"),
    [
        ("gptq", {"Twist": 1, "unset": None, "meta": {"note": 1}}, ["Twist"]),
        ("fp8", {"dynamic": True}, ["dynamic"]),
        ("gptq", {"weight_scale_semantics": "inverse"}, ["weight_scale_semantics"]),
        ("gptq", {"dynamic": {"a": {"twist": 1}, "b": {"twist": 2, "bits": 8}}}, ["dynamic.*.twist"]),
        ("auto-round", {"extra_config": {"a": {"twist": 1, "act_bits": 8}}}, ["extra_config.*.twist"]),
        ("compressed-tensors", {"config_groups": {"a": {"weights": {"twist": 1}}}}, ["config_groups.*.weights.twist"]),
        ("mlx", {"model.up": {"twist": 1}, "model.down": False, "turn": True}, ["model.up.twist", "turn"]),
    ],
)
def test_unknown_keys_are_found_at_any_depth(method, settings, unknown):
    assert check_quantization({"quant_method": method} | settings) == unknown


def test_a_checkpoint_with_unknown_keys_loads_with_one_warning_each_time(tmp_path):
    folder = copy_of("gptq-4bit-g32-asym-descact", tmp_path)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update({"twist\x1b": 1}))
    edit_json(folder / "quantize_config.json", lambda config: config.update(turn=True))
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            checkpoint = open_checkpoint(folder)
            assert find_weights(checkpoint).keys() == find_weights(checkpoint).keys() != set()
        assert len(caught) == 1
        assert r"twist\x1b, turn" in str(caught[0].message)


def test_a_key_that_only_a_side_file_has_is_refused_too(tmp_path):
    folder = copy_of("gptq-4bit-g32-asym-descact", tmp_path)
    edit_json(folder / "quantize_config.json", lambda config: config.update(rotation_config=HADAMARD))
    with pytest.raises(CheckpointError, match="rotation_config"):
        find_weights(open_checkpoint(folder))


def test_modelopts_settings_may_be_nested_in_config_json(tmp_path):
    folder = copy_of("gptq-4bit-g32-asym-descact", tmp_path)
    (folder / "quantize_config.json").unlink()
    nested = {"quant_method": "modelopt", "quantization": {"quant_algo": "W4A8_AWQ"}}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=nested))
    with pytest.raises(CheckpointError, match="quant_algo 'w4a8_awq'"):
        find_weights(open_checkpoint(folder))
