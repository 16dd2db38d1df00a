import shutil
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.corpus import corpus_folder

COMMON = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
ARCHITECTURES = {
    "llama": {**GATED, "tie_word_embeddings": True},
    "qwen2": {**GATED, "hidden_size": 128, "head_dim": 64, "num_hidden_layers": 1, "tie_word_embeddings": False},
    "gemma3_text": {**GATED, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": GATED,
    "gpt2": {},
    "bloom": {},
    "mixtral": {**GATED, "num_local_experts": 4},
    "qwen3_moe": {**GATED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": {**GATED, "num_local_experts": 4},
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a random model, some of whose channels are much louder than the rest, as in trained ones."""

    @cache
    def make(model_type, **saving):
        torch.manual_seed(0)
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        config = AutoConfig.for_model(model_type, **(COMMON | tokens | ARCHITECTURES[model_type]))
        model = AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 and not name.endswith(("q_norm.weight", "k_norm.weight")):
                parameter.data += torch.randn_like(parameter) * 0.05
                parameter.data[::16] += 0 if name.endswith("bias") else 5
        folder = tmp_path_factory.mktemp(model_type)
        model.to(torch.bfloat16).save_pretrained(folder, **saving)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(corpus_folder("dense-llama") / name, folder)
        return folder

    return make


@pytest.fixture
def rows():
    return torch.randint(512, (12, 128))  # more than one batch


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text é.txt"
    path.write_text("".join(f"Line {n} says that the café opens at {n % 12} o'clock.\n" for n in range(40)))
    return path
