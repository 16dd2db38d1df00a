"""One commit, each file once, nothing that is not needed, and no outage taken for a missing file."""

import json
import threading

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaForCausalLM

from quant_methods.checkpoint import open_checkpoint
from quant_methods.errors import CheckpointError
from qx import load_tokenizer
from qx.serving.staging import read_source, stage
from tests.cli.support import error_line, qx, read_tensors
from tests.gguf.files import edited, model_file
from tests.hub.files import GPTQ, LARGE, files_in, packed, sharded, sizes, split_gguf, with_values
from tests.transformers.helpers import logits


def doubled(tensors):
    tensors.update({key: 2 * tensor for key, tensor in tensors.items() if key.endswith(".scales")})


def push_during_the_first_download(hub):
    newer = with_values(sharded(doubled), "tokenizer_config.json", model_max_length=7)
    hub.before_sending = lambda name: len(hub.commits) > 1 or hub.push(newer)


@pytest.mark.parametrize("door", [AutoModelForCausalLM, LlamaForCausalLM])
def test_a_load_takes_each_file_once_from_one_commit(hub, door):
    files = sharded()
    name = hub.push(files)
    push_during_the_first_download(hub)
    model = packed(name, door, force_download=True)
    assert torch.equal(logits(model), logits(packed(GPTQ)))
    assert hub.sent(".safetensors") == sizes(files, ".safetensors")
    assert hub.sent().items() <= sizes(files, "").items()


@pytest.mark.slow
def test_an_export_takes_one_commit(hub, tmp_path):
    name = hub.push(sharded())
    push_during_the_first_download(hub)
    assert qx("dequantize", name, tmp_path / "hub") == qx("dequantize", GPTQ, tmp_path / "local") == 0
    torch.testing.assert_close(read_tensors(tmp_path / "hub"), read_tensors(tmp_path / "local"), rtol=0, atol=0)
    assert load_tokenizer(tmp_path / "hub").model_max_length != 7


def test_a_server_takes_weights_and_tokenizer_from_one_commit(hub):
    name = hub.push(sharded())
    push_during_the_first_download(hub)
    staged = stage(name)
    key = "model.layers.0.mlp.up_proj.scales"
    assert read_source(staged.folder)[0].tensors[key].read().equal(open_checkpoint(GPTQ).tensors[key].read())
    assert load_tokenizer(staged.tokenizer).model_max_length != 7


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf"])
def test_shards_are_fetched_in_parallel(hub, tmp_path, suffix):
    files = sharded() if suffix == ".safetensors" else split_gguf(tmp_path)
    both = threading.Barrier(2, timeout=30)
    hub.before_sending = lambda name: name.endswith((f"2-of-00003{suffix}", f"3-of-00003{suffix}")) and both.wait()
    open_checkpoint(hub.push(files))
    assert not both.broken
    assert len(files) >= 3
    assert hub.sent(suffix) == sizes(files, suffix)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization_config": {"quant_method": "unheard-of"}}, "unheard-of"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_is_refused_before_any_shard_is_fetched(hub, config, cause):
    files = with_values(sharded(), "config.json", **config)
    files.pop("quantize_config.json", None)
    with pytest.raises(ValueError, match=cause):
        packed(hub.push(files))
    assert not hub.sent(".safetensors")


def test_large_files_are_refused_by_their_headers(hub, tmp_path):
    stray = {"stray.qzeros": torch.zeros(LARGE // 4, dtype=torch.int32)}
    gguf = edited(tmp_path, "llama", tensors={"stray.weight": np.zeros(LARGE // 4, np.float32)})
    for files in sharded(lambda tensors: tensors.update(stray)), {"model.gguf": gguf.read_bytes()}:
        with pytest.raises(CheckpointError, match="stray"):
            packed(hub.push(files))
    assert sum(hub.sent().values()) < LARGE / 4


def test_a_large_file_that_passes_is_downloaded(hub):
    files = sharded(lambda tensors: tensors.update(large=torch.arange(LARGE // 4.0)))
    tensor = open_checkpoint(hub.push(files)).tensors["large"]
    hub.status = lambda kind, name: 503
    assert tensor.read().equal(torch.arange(LARGE // 4.0))


def test_the_first_split_is_enough_to_refuse_and_for_the_tokenizer(hub, tmp_path):
    files = split_gguf(tmp_path)
    assert load_tokenizer(hub.push(files)).get_vocab() == load_tokenizer(model_file("llama")).get_vocab()
    with pytest.raises(CheckpointError, match="unheard-of"):
        packed(hub.push(split_gguf(tmp_path, metadata={"general.architecture": "unheard-of"})))
    assert list(hub.sent()) == [min(files)]


def test_the_tokenizer_of_a_large_gguf_comes_from_its_header(hub, tmp_path):
    gguf = edited(tmp_path, "llama", tensors={"large.weight": np.zeros(LARGE // 4, np.float32)})
    assert load_tokenizer(hub.push({"model.gguf": gguf.read_bytes()})).get_vocab() == load_tokenizer(gguf).get_vocab()
    assert hub.sent()["model.gguf"] < LARGE / 100


@pytest.mark.slow
@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "quantize_config.json", "model-00002-of-00003.safetensors"]
)
def test_an_outage_is_not_a_missing_file(hub, file, status):
    files = with_values(with_values(sharded(), "generation_config.json"), "quantize_config.json")
    hub.status = lambda kind, name: name == file and status
    with pytest.raises(ConnectionError, match=f"did not serve {file}.*{status}"):
        open_checkpoint(hub.push(files))


def test_an_outage_drops_no_chat_template(hub, tmp_path, capsys):
    name = hub.push(files_in(GPTQ) | {"chat_template.jinja": b"{{ messages[0].content }}"})
    hub.status = lambda kind, name: name == "chat_template.jinja" and 503
    with pytest.raises(ConnectionError, match=r"chat_template\.jinja"):
        load_tokenizer(name)
    assert qx("dequantize", name, tmp_path / "out") == 1
    assert "did not serve chat_template.jinja" in error_line(capsys)


def test_a_failed_listing_is_not_an_empty_repository(hub):
    name = hub.push({"m-Q8_0.gguf": model_file("llama").read_bytes()})
    hub.status = lambda kind, name: kind == "tree" and 500
    for model in name, f"{name}:Q8_0":
        with pytest.raises(ConnectionError, match="list of its files"):
            open_checkpoint(model)


def test_a_load_survives_a_limit_on_the_api(hub):
    hub.status = lambda kind, name: kind != "resolve" and 429
    assert open_checkpoint(hub.push(sharded())).tensors.keys() == open_checkpoint(GPTQ).tensors.keys()


@pytest.mark.slow
@pytest.mark.parametrize("tag", ["", ":Q8_0"])
def test_what_has_loaded_loads_again_without_the_hub(hub, tag):
    name = hub.push({"m-Q8_0.gguf": model_file("llama").read_bytes()} if tag else sharded()) + tag
    wanted, vocabulary = logits(packed(name)), load_tokenizer(name).get_vocab()
    hub.status = lambda kind, name: 503
    assert load_tokenizer(name).get_vocab() == vocabulary
    for options in {}, {"local_files_only": True}:
        assert torch.equal(logits(packed(name, **options)), wanted)


def test_a_missing_repository_or_branch_is_named(hub):
    name = hub.push(sharded())
    for model, revision in ("someone/else", None), (name, "nowhere"):
        with pytest.raises(CheckpointError, match=f"{model} is neither a local folder nor a Hub repository"):
            open_checkpoint(model, revision=revision)


def inspected(model, capsys):
    assert qx("inspect", model, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    return report | {"model": None, "layers": sorted(report["layers"], key=str)}


@pytest.mark.parametrize("kind", ["shards", "gguf", "splits"])
def test_inspect_reads_only_headers(hub, tmp_path, capsys, kind):
    gguf = GPTQ.parent / "gguf-lora" / "tiny-llama-Q8_0.gguf"
    files = {"shards": sharded, "gguf": lambda: {"m.gguf": gguf.read_bytes()}, "splits": lambda: split_gguf(tmp_path)}
    files, local = files[kind](), {"shards": GPTQ, "gguf": gguf, "splits": tmp_path}[kind]
    assert inspected(hub.push(files), capsys) == inspected(local, capsys)
    assert not [
        path for path in (tmp_path / "cache").glob("*/snapshots/*/*") if path.suffix in (".gguf", ".safetensors")
    ]
    assert max(size for name, size in hub.sent().items()) < 40_000


def test_inspect_copes_with_a_mirror_that_ignores_ranges(hub, capsys):
    hub.obeys_ranges = False
    hub.handle_error = lambda *arguments: None  # the client hangs up once it has the header
    assert inspected(hub.push(sharded()), capsys) == inspected(GPTQ, capsys)


def test_inspect_fetches_the_shapes_of_many_modules_together(hub, capsys):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights}
    quantization = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}}
    tensors = {}
    for index in range(100):
        tensors[f"experts.{index}.weight_packed"] = torch.zeros(64, 8, dtype=torch.int32)
        tensors[f"experts.{index}.weight_scale"] = torch.ones(64, 2, dtype=torch.float16)
        tensors[f"experts.{index}.weight_shape"] = torch.tensor([64, 64])
    files = with_values({"model.safetensors": save(tensors)}, "config.json", quantization_config=quantization)
    assert inspected(hub.push(files), capsys)["parameters"] == 100 * 64 * 64
    assert len(hub.downloads) <= 4


def test_inspect_finds_a_truncated_upload(hub, capsys):
    files = files_in(GPTQ)
    assert qx("inspect", hub.push(files | {"model.safetensors": files["model.safetensors"][:-1]})) == 1
    assert "someone/model/model.safetensors is truncated" in error_line(capsys)


@pytest.mark.parametrize("tag", ["", ":Q8_0"])
def test_a_cache_that_others_filled_serves_a_machine_with_no_network(hub, tag, caplog):
    files = {"m-Q8_0.gguf": model_file("llama").read_bytes()} if tag else files_in(GPTQ)
    name, local = hub.push(files), model_file("llama") if tag else GPTQ
    for file in files:
        hf_hub_download(name, file)
    hub.shutdown()
    hub.server_close()
    assert torch.equal(logits(packed(name + tag)), logits(packed(local)))
    assert load_tokenizer(name + tag).get_vocab() == load_tokenizer(local).get_vocab()
    assert "only cached files of someone/model" in caplog.text


def test_no_network_is_the_cause_if_the_weights_are_not_cached(hub):
    name = hub.push(files_in(GPTQ))
    hf_hub_download(name, "config.json")
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ConnectionError, match="did not serve"):
        open_checkpoint(name)


def test_a_tag_names_a_generation_config_too(hub):
    files = with_values({"m-Q8_0.gguf": model_file("llama").read_bytes()}, "generation_config.json", eos_token_id=7)
    config = GenerationConfig.from_pretrained(f"{hub.push(files)}:Q8_0", max_new_tokens=3)
    assert (config.eos_token_id, config.max_new_tokens) == (7, 3)
