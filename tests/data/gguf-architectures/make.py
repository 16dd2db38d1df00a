"""Writes this folder: a tiny GGUF of each architecture, by llama.cpp's converter, and the dense models' logits.

    PYTHONPATH=. .venv/bin/python tests/data/gguf-architectures/make.py [NAME...]

The random weights lie on the grid of the type that they are stored in, so the conversion loses nothing and the
expected logits owe nothing to any GGUF reader.
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import sentencepiece
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.pytorch_utils import Conv1D

from benchmarks import llama_cpp

HERE = Path(__file__).parent
VOCABULARY = 320
INPUT_IDS = torch.randint(VOCABULARY, (1, 24), generator=torch.Generator().manual_seed(0))
SHORT = 12  # tokens: within the context that longrope's short factors serve
TEXT = [
    "the quick brown fox jumps over the lazy dog, and the dog does not mind in the least.",
    "then the fox and the dog went into the woods together, where nothing more was seen of them.",
]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "n_ctx": 64}
GPT2 |= {"bos_token_id": 0, "eos_token_id": 0, "layer_norm_epsilon": 1e-3}


class Case(NamedTuple):
    model_type: str
    settings: dict
    type: str = "q8_0"
    flags: tuple = ()


def rope(kind, theta=10_000.0, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


def llama3_rope(context, low, high):
    band = {"original_max_position_embeddings": context, "low_freq_factor": low, "high_freq_factor": high}
    return rope("llama3", 500_000.0, factor=32.0, **band) | {"max_position_embeddings": 2**17}


def yarn(**parameters):
    return rope("yarn", 100.0, factor=4.0, original_max_position_embeddings=16, **parameters)


BIASES = {"attention_bias": True, "mlp_bias": True}
TIED = {"tie_word_embeddings": True}
QWEN3_MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
QWEN3_MOE |= {"intermediate_size": 96, "head_dim": 8, **TIED}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 24, "sliding_window": 6}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
LONGROPE = rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1.0, 1.25, 1.5, 1.75, 2.0, 2.25],
    long_factor=[1.5, 2.0, 4.0, 8.0, 16.0, 32.0],
)
CASES = {
    "llama": Case("llama", llama3_rope(8192, 1.0, 4.0)),
    "llama-fused": Case("llama", BIASES | TIED | rope("linear", factor=4.0), flags=("--fuse-qkv",)),
    "llama-dense": Case("llama", BIASES | TIED | llama3_rope(32, 0.5, 2.0), "bf16"),
    "llama-q2_0": Case("llama", {"intermediate_size": 128}, "q2_0"),
    "mistral": Case("mistral", {"head_dim": 24, "sliding_window": None, **TIED}),
    "mixtral": Case("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 2, **TIED}),
    "qwen2": Case("qwen2", TIED | yarn()),
    "qwen3": Case("qwen3", {"head_dim": 24} | TIED | yarn(attention_factor=1.5, beta_fast=2.0, beta_slow=0.25)),
    "qwen3moe": Case("qwen3_moe", QWEN3_MOE),
    "gemma2": Case("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}),
    "gemma3": Case("gemma3_text", GEMMA | {"hidden_size": 32, "num_hidden_layers": 7, "rope_parameters": GEMMA3_ROPE}),
    "phi3": Case("phi3", {"original_max_position_embeddings": 64, "sliding_window": 6, **TIED}),
    "phi3-longrope": Case("phi3", {"original_max_position_embeddings": 16} | LONGROPE | TIED),
    "gpt2": Case("gpt2", GPT2),
    "gpt2-dense": Case("gpt2", GPT2, "f16"),
}
ADAPTED = ["embed_tokens", "q_proj", "k_proj", "o_proj", "down_proj", "lm_head"]


def random_matrix(shape, type):
    """Every block of 32 inputs reaches the largest code, so a quantizer finds the scale that was used here."""
    largest, scale = (1, 2**-3) if type == "q2_0" else (127, 2**-9)
    codes = torch.randint(-largest, largest + 1, shape)
    codes[..., ::32] = largest * (2 * torch.randint(2, codes[..., ::32].shape) - 1)
    return codes * scale


@torch.no_grad()
def random_model(case):
    torch.manual_seed(0)
    settings = case.settings if case.model_type == "gpt2" else SIZES | case.settings
    config = AutoConfig.for_model(case.model_type, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 1:
                parameter += torch.randn_like(parameter) / 4
            else:
                rows_first = parameter.T if isinstance(module, Conv1D) else parameter
                rows_first.copy_(random_matrix(rows_first.shape, case.type))
    return model


def save_tokenizer(case, folder):
    if case.model_type in ("gpt2", "qwen3_moe"):
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(TEXT, VOCABULARY, 1, show_progress=False, special_tokens=["<|endoftext|>"])
        trained.save(str(folder / "tokenizer.json"))
        PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).save_pretrained(folder)
        return
    options = {"vocab_size": VOCABULARY, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXT), model_writer=file, **options)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))


def run_converter(script, *arguments):
    sys.argv = [str(llama_cpp.source() / script), *map(str, arguments)]
    runpy.run_path(sys.argv[0], run_name="__main__")


@torch.no_grad()
def save_logits(model, name):
    values = {"input_ids": INPUT_IDS, "logits": model(INPUT_IDS).logits[:, -SHORT:].clone()}
    values["short_logits"] = model(INPUT_IDS[:, :SHORT]).logits[:, -1].clone()
    save_file(values, HERE / f"{name}.safetensors")


def make(name, case, folder):
    model = random_model(case)
    model.save_pretrained(folder)
    save_tokenizer(case, folder)
    save_logits(model, name)
    out = HERE / f"{name}.gguf"
    if case.type == "q2_0":
        run_converter("convert_hf_to_gguf.py", folder, "--outfile", folder / "f16.gguf", "--outtype", "f16")
        llama_cpp.quantize(folder / "f16.gguf", out, "Q2_0", "--pure")
    else:
        run_converter("convert_hf_to_gguf.py", folder, "--outfile", out, "--outtype", case.type, *case.flags)
    if name == "llama":
        make_adapter(model, folder)


def make_adapter(model, base):
    config = LoraConfig(r=4, lora_alpha=2, target_modules=ADAPTED, rank_pattern={"k_proj": 2}, init_lora_weights=False)
    adapted = get_peft_model(model, config).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.2)
    adapted.save_pretrained(base / "adapter", save_embedding_layers=False)
    save_logits(adapted, "adapter")
    options = ("--base", base, "--outfile", HERE / "adapter.gguf", "--outtype", "f32")
    run_converter("convert_lora_to_gguf.py", base / "adapter", *options)


def main(names):
    sys.path[:0] = [str(llama_cpp.source()), str(llama_cpp.source() / "gguf-py")]
    from conversion.base import TextModel

    # The converter knows a BPE vocabulary's word splitting by a hash, and the one trained here is not on its list.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            make(name, CASES[name], Path(scratch, name))


if __name__ == "__main__":
    main(sys.argv[1:])
