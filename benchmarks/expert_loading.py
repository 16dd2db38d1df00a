"""What each further expert adds to `from_pretrained`, in CPU time: python -m benchmarks.expert_loading

The model has the 48 layers of Qwen3-30B-A3B, with matrices so small that reading and repacking them costs next to
nothing. The figure is the difference between loading it with 128 experts a layer and with 8, for each added expert.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, logging

from qx import QxConfig

LAYERS, FEW, MANY = 48, 8, 128
WIDTH, HEADS, VOCABULARY = 64, 2, 64
# The dense tensors of a layer: their names in GGUF and in transformers, and their shapes.
DENSE = [
    ("attn_norm", "input_layernorm", (WIDTH,)),
    ("ffn_norm", "post_attention_layernorm", (WIDTH,)),
    *((f"attn_{kind}_norm", f"self_attn.{kind}_norm", (WIDTH // HEADS,)) for kind in "qk"),
    *((f"attn_{kind}", f"self_attn.{kind[0]}_proj", (WIDTH, WIDTH)) for kind in ("q", "k", "v", "output")),
]


def write_gguf(folder: Path, experts: int) -> Path:
    writer = gguf.GGUFWriter(folder / "model.gguf", "qwen3moe")
    sizes = {"block_count": LAYERS, "context_length": 64, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    sizes |= {"attention.head_count": HEADS, "expert_count": experts, "expert_used_count": 2}
    for key, size in (sizes | {"expert_feed_forward_length": WIDTH}).items():
        writer.add_uint32(f"qwen3moe.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tensor("token_embd.weight", np.ones((VOCABULARY, WIDTH), np.float32))
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    stack = gguf.quantize(np.ones((experts, WIDTH, WIDTH), np.float32), q8_0)
    for layer in range(LAYERS):
        for name, _, shape in [*DENSE, ("ffn_gate_inp", "", (experts, WIDTH))]:
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(shape, np.float32))
        for kind in "gate", "up", "down":
            writer.add_tensor(f"blk.{layer}.ffn_{kind}_exps.weight", stack, raw_dtype=q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def write_gptq(folder: Path, experts: int) -> Path:
    packed = {
        "qweight": torch.zeros(WIDTH // 8, WIDTH, dtype=torch.int32),
        "qzeros": torch.full((WIDTH // 32, WIDTH // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.ones(WIDTH // 32, WIDTH, dtype=torch.float16),
        "g_idx": torch.arange(WIDTH, dtype=torch.int32) // 32,
    }
    tensors = {"model.embed_tokens.weight": torch.ones(VOCABULARY, WIDTH), "model.norm.weight": torch.ones(WIDTH)}
    for layer in range(LAYERS):
        for _, name, shape in [*DENSE, ("", "mlp.gate", (experts, WIDTH))]:
            tensors[f"model.layers.{layer}.{name}.weight"] = torch.ones(shape)
        for expert in range(experts):
            for kind in "gate", "up", "down":
                module = f"model.layers.{layer}.mlp.experts.{expert}.{kind}_proj"
                tensors |= {f"{module}.{suffix}": tensor.clone() for suffix, tensor in packed.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": LAYERS, "tie_word_embeddings": True}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    config |= {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": WIDTH}
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
    Qwen3MoeConfig.from_dict(config | {"quantization_config": quantization}).save_pretrained(folder)
    return folder


def cpu_seconds(path: Path) -> float:
    start = time.process_time()
    model = AutoModelForCausalLM.from_pretrained(path, quantization_config=QxConfig())
    seconds = time.process_time() - start
    del model  # only now, as freeing it is no part of loading
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the best of these counts")
    repeats = parser.parse_args().repeats
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for name, write in ("GGUF Q8_0", write_gguf), ("GPTQ 4-bit", write_gptq):
        seconds = {}
        for experts in FEW, MANY:
            with tempfile.TemporaryDirectory() as folder:
                path = write(Path(folder), experts)
                seconds[experts] = min(cpu_seconds(path) for _ in range(repeats))
        each = (seconds[MANY] - seconds[FEW]) / (LAYERS * (MANY - FEW))
        print(f"{name}: {1000 * each:.2f} ms an expert, and {seconds[MANY]:.1f} s in all for {LAYERS * MANY:,}")


if __name__ == "__main__":
    main()
