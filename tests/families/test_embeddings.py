"""Embedding models from GGUF, through sentence-transformers."""

import shutil

import gguf
import pytest
import torch
from huggingface_hub import hf_hub_download

from benchmarks import llama_cpp
from qx import QxConfig, load_tokenizer
from tests.families import checks
from tests.families.cases import CASES
from tests.families.conftest import SMALL_SET
from tests.families.converting import sample_folder

pytestmark = pytest.mark.slow  # importing sentence-transformers takes ten seconds

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocab.txt")
PADDING = {"pad_token": "<pad>"}  # which the converted samples do not name
SENTENCES = ["A man is eating bread.", "Someone has a meal.", "The train left the station an hour late."]


def encoder(path, tokenizer=None, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(path), device="cpu", model_kwargs=options, processor_kwargs=tokenizer)


@pytest.mark.parametrize(
    ("pooling", "pool"), [("MEAN", lambda states: states.mean(0)), ("CLS", lambda states: states[0])]
)
@torch.no_grad()
def test_the_files_own_pooling_is_used(pooling, pool, tmp_path):
    sample = checks.Sample(SMALL_SET / "gguf-bert")
    file = shutil.copyfile(sample.file, tmp_path / "model.gguf")
    field = gguf.GGUFReader(file, "r+").fields["bert.pooling_type"]
    field.parts[field.data[0]][0] = gguf.PoolingType[pooling]
    states = sample.load()(**load_tokenizer(file)("the end", return_tensors="pt")).last_hidden_state[0]
    found = encoder(tmp_path, quantization_config=QxConfig(), dtype=torch.float32).encode(
        ["the end", "it's well known"]
    )
    torch.testing.assert_close(torch.from_numpy(found[0]), pool(states), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_embedding_gemmas_dense_layers_follow_its_pooling(tmp_path):
    shapes = {"dense_2.weight": (96, 64), "dense_3.weight": (64, 96)}
    sizes = {"dense_2_feat_in": 64, "dense_2_feat_out": 96, "dense_3_feat_in": 96, "dense_3_feat_out": 64}
    case = CASES["gemma-embedding"].but(extra=shapes, keys=sizes | {"pooling_type": 1})
    sample = checks.Sample(sample_folder("gemma-embedding", case))
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(sample.file).tensors}
    wanted = sample.load()(**load_tokenizer(sample.file)("the end", return_tensors="pt")).last_hidden_state[0].mean(0)
    for name in shapes:
        wanted = torch.from_numpy(gguf.dequantize(stored[name].data, stored[name].tensor_type)) @ wanted
    for file in sample.file, checks.written_back(sample, tmp_path):
        found = encoder(file, PADDING, quantization_config=QxConfig(), dtype=torch.float32).encode(["the end"])
        torch.testing.assert_close(torch.from_numpy(found[0]), wanted, rtol=1e-4, atol=1e-4)
    assert encoder(sample.file, PADDING, quantization_config=QxConfig()).encode(["the end"]).shape == (1, 64)


def test_minilm_embeds_like_the_dense_model(tmp_path):
    dense, packed = tmp_path / "dense", tmp_path / "packed"
    dense.mkdir()
    packed.mkdir()
    for name in MINILM_FILES:
        shutil.copy(hf_hub_download(MINILM, name), dense / name)
    llama_cpp.convert(dense, packed / "minilm.gguf", "q8_0")
    wanted = encoder(dense).encode(SENTENCES, convert_to_tensor=True)
    found = encoder(packed, quantization_config=QxConfig()).encode(SENTENCES, convert_to_tensor=True)
    assert torch.cosine_similarity(found.float(), wanted).min() > 0.998
