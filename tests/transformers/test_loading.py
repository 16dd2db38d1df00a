"""The ways into a load, and what a loaded model does."""

import copy
import io
import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    LlamaForCausalLM,
    pipeline,
)

from qx import QxConfig
from tests.corpus import about, corpus_folder, relative_error
from tests.transformers.helpers import (
    ARCHITECTURES,
    GGUF,
    GPTQ,
    IDS,
    MOE,
    assert_same_bits,
    dense_twin,
    edited,
    load,
    logits,
    packed_names,
    saved_tensors,
)

GGUF_FILE = corpus_folder(GGUF) / about(corpus_folder(GGUF))["gguf_file"]


@pytest.mark.parametrize("source", [GPTQ, MOE, GGUF])
def test_generating_a_padded_batch_gives_the_dense_models_tokens(source):
    model = load(source)
    ids = torch.tensor([[0, 0, 5, 9, 4], [7, 3, 8, 21, 6]])
    options = {"attention_mask": (ids > 0).long(), "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(model.generate(ids, **options), dense_twin(model).generate(ids, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("source", [GPTQ, GGUF])
def test_sixteen_bit_models_are_as_close_as_dense_ones(source, dtype):
    exact = logits(load(source))
    model = load(source, dtype, QxConfig(exact=True))
    assert logits(model).dtype == model.dtype == dtype
    assert all(model.get_submodule(name).exact for name in packed_names(model))
    assert relative_error(logits(model), exact) < 2 * relative_error(logits(dense_twin(model)), exact)


def test_the_default_dtype_is_the_checkpoints_and_bfloat16_for_gguf(tmp_path):
    assert load(GPTQ, None).dtype == load(edited(GPTQ, tmp_path, dtype=None), "auto").dtype == torch.float16
    assert load(GGUF, None).dtype == torch.bfloat16


def test_a_cast_changes_no_packed_byte():
    model = load(GGUF)
    before = {key: value.clone() for key, value in model.state_dict().items() if key.endswith("packed")}
    assert logits(model.to(torch.bfloat16)).dtype == torch.bfloat16
    assert_same_bits({key: model.state_dict()[key] for key in before}, before)


def test_every_way_to_name_a_checkpoint(tmp_path):
    shutil.copytree(corpus_folder(GPTQ), tmp_path / "dé jà" / "inner")
    shutil.copy(GGUF_FILE, tmp_path)
    gptq, gguf = corpus_folder(GPTQ), GGUF_FILE
    ways = {
        GPTQ: [
            (LlamaForCausalLM, gptq, {}),
            (AutoModelForCausalLM, gptq, {"quantization_config": {"quant_method": "qx"}}),
            (AutoModelForCausalLM, gptq, {"config": AutoConfig.from_pretrained(gptq)}),
            (AutoModelForCausalLM, tmp_path / "dé jà", {"subfolder": "inner"}),
        ],
        GGUF: [
            (LlamaForCausalLM, gguf, {}),
            (LlamaForCausalLM, gguf.parent, {"gguf_file": gguf.name}),
            (AutoModelForCausalLM, gguf, {}),
            (AutoModelForCausalLM, tmp_path, {}),
        ],
    }
    for source, calls in ways.items():
        wanted = logits(load(source))
        for cls, path, options in calls:
            model = cls.from_pretrained(str(path), **{"quantization_config": QxConfig(), "dtype": "float32"} | options)
            assert torch.equal(logits(model), wanted), (cls, path, options)


@pytest.mark.parametrize("cls", [AutoModelForCausalLM, LlamaForCausalLM])
def test_arguments_reach_the_config_and_the_model(cls):
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "output_loading_info": True}
    model, report = cls.from_pretrained(GGUF_FILE, quantization_config=QxConfig(), **options)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    assert not any(report.values())
    assert model.name_or_path == str(GGUF_FILE)


def test_the_generation_config_is_read(tmp_path):
    (edited(GPTQ, tmp_path) / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    assert load(tmp_path).generate(IDS).shape[1] == IDS.shape[1] + 3


def test_one_config_serves_many_loads():
    settings = QxConfig()
    load(GPTQ, settings=settings), load(GGUF, settings=settings)
    assert settings.to_dict() == QxConfig().to_dict()


def test_a_saved_gguf_model_asks_for_qx_itself(tmp_path):
    model = load(GGUF)
    model.save_pretrained(tmp_path)
    for cls in AutoModelForCausalLM, LlamaForCausalLM:
        assert torch.equal(logits(cls.from_pretrained(tmp_path, dtype=torch.float32)), logits(model))


def test_the_base_model_loads_without_its_packed_head():
    base = AutoModel.from_pretrained(GGUF_FILE, quantization_config=QxConfig(), dtype=torch.float32)
    assert torch.equal(base(IDS).last_hidden_state, load(GGUF).model(IDS).last_hidden_state)


@pytest.mark.parametrize("source", [GPTQ, GGUF])
def test_pipeline(source):
    folder, options = corpus_folder(source), {"quantization_config": QxConfig()}
    options |= {"gguf_file": GGUF_FILE.name} if source == GGUF else {}
    direct = pipeline("text-generation", str(folder), dtype=torch.float32, model_kwargs=options)
    dense = pipeline("text-generation", dense_twin(load(source)), tokenizer=direct.tokenizer)
    assert packed_names(direct.model)
    assert direct("a b", max_new_tokens=4, do_sample=False) == dense("a b", max_new_tokens=4, do_sample=False)


def test_a_hub_id_loads_from_the_cache_by_revision(tmp_path):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, source in ("main", "a" * 40, GPTQ), ("gguf", "b" * 40, GGUF):
        (repository / "refs" / branch).write_text(commit)
        shutil.copytree(corpus_folder(source), repository / "snapshots" / commit)
    for source, options in (GPTQ, {}), (GGUF, {"revision": "gguf", "gguf_file": GGUF_FILE.name}):
        options |= {"cache_dir": tmp_path, "local_files_only": True, "dtype": torch.float32}
        options |= {"adapter_kwargs": {"local_files_only": True}}  # transformers does not pass it on itself
        model = AutoModelForCausalLM.from_pretrained("someone/tiny", quantization_config=QxConfig(), **options)
        assert torch.equal(logits(model), logits(load(source)))
        assert model.name_or_path == ("someone/tiny" if source == GPTQ else f"someone/tiny:{GGUF_FILE.name}")


def test_one_line_is_logged():
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("transformers").addHandler(handler)
    try:
        load(GPTQ)
    finally:
        logging.getLogger("transformers").removeHandler(handler)
    (line,) = [record.getMessage() for record in records]
    assert line.startswith("qx: GPTQ 4-bit, 4.") and " MB, " in line and line.endswith(" kernels")


@pytest.mark.parametrize("source", [MOE, ARCHITECTURES / "gemma3.gguf"], ids=["experts", "scaled embedding"])
def test_a_model_copies_and_pickles(source):
    model, buffer = load(source), io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    for other in copy.deepcopy(model), torch.load(buffer, weights_only=False):
        assert torch.equal(logits(other), logits(model))
        assert other.get_memory_footprint() == model.get_memory_footprint()


def test_a_tied_head_shares_the_packed_embedding_through_retying_and_resizing(tmp_path):
    model = load(ARCHITECTURES / "gemma3.gguf")
    before = logits(model)
    model.tie_weights()
    assert model.lm_head.packed is model.model.embed_tokens.packed
    model.resize_token_embeddings(before.shape[-1] + 8, mean_resizing=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert relative_error(logits(model)[..., :-8], before) < 1e-5
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_saving_keeps_changes_and_needs_no_source(tmp_path):
    model = load(edited(GPTQ, tmp_path / "source"))
    wanted = saved_tensors(tmp_path / "source")
    model.model.norm.weight.data += 1e-5
    wanted["model.norm.weight"] = model.model.norm.weight.detach()
    model.save_pretrained(tmp_path / "source")
    assert_same_bits(saved_tensors(tmp_path / "source"), wanted)
    shutil.rmtree(tmp_path / "source")
    model.save_pretrained(tmp_path / "shards", max_shard_size="200KB")
    assert_same_bits(saved_tensors(tmp_path / "shards"), wanted)
    assert torch.equal(logits(load(tmp_path / "shards")), logits(model))


STOCK_AND_QX = """
import sys, torch
from transformers import AutoModelForCausalLM

def outcomes():
    dense, quantized = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(dense)
    yield repr(model), model.config.to_json_string(), model.num_parameters()
    yield model(torch.tensor([[1, 2, 3]])).logits.tolist()
    try:
        yield repr(AutoModelForCausalLM.from_pretrained(quantized))
    except Exception as error:  # transformers wants gptqmodel
        yield str(error)

before = list(outcomes())
from qx import QxConfig
assert list(outcomes()) == before
assert "peft" not in sys.modules
AutoModelForCausalLM.from_pretrained(sys.argv[2], quantization_config=QxConfig())
from peft import PeftModel
assert hasattr(PeftModel.load_adapter, "__wrapped__"), "PEFT, imported after a load, was not wrapped"
"""


@pytest.mark.slow
def test_without_a_qx_config_transformers_is_unchanged():
    subprocess.run([sys.executable, "-c", STOCK_AND_QX, corpus_folder("dense-llama"), corpus_folder(GPTQ)], check=True)
