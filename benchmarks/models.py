"""Models of real shapes, most of them Llama-3.2-1B's, in each format. They have random weights and a tied head."""

from __future__ import annotations

import ctypes
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks import llama_cpp
from quant_methods.formats.awq import awq_tensors
from quant_methods.formats.exl3 import exl3_tensors
from quant_methods.formats.gptq import gptq_tensors

GROUP = 128
SHAPE_1B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SHAPE_8B = SHAPE_1B | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
# A token reads as many bytes as in the 1B shape.
SHAPE_MOE = SHAPE_1B | {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "intermediate_size": 1024,
    "num_local_experts": 16,
    "num_experts_per_tok": 8,
}
SMALL_HEAD = {name: SHAPE_1B[name] for name in ("vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id")}
# Eight of Qwen3-30B-A3B's layers, with a quarter of its experts.
SHAPE_EXPERTS = SMALL_HEAD | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
# Qwen3.5-0.8B's layers.
SHAPE_HYBRID = SMALL_HEAD | {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "checkpoint_format": "gptq"}

Layer = Callable[[int, int], dict[str, torch.Tensor]]


def dense_1b() -> Path:
    return _checkpoint("dense", SHAPE_1B, None, lambda rows, columns: {"weight": _gaussian(rows, columns)})


def gptq_1b(act_order: bool = False) -> Path:
    name = "gptq-act-order" if act_order else "gptq"
    return _checkpoint(name, SHAPE_1B, GPTQ | {"desc_act": act_order}, lambda *shape: _gptq(*shape, act_order))


def gptq_8b() -> Path:
    return _checkpoint("gptq-8b", SHAPE_8B, GPTQ | {"desc_act": False}, _gptq)


def gptq_moe() -> Path:
    return _checkpoint("gptq-moe", SHAPE_MOE, GPTQ | {"desc_act": False}, _gptq)


def awq_1b() -> Path:
    def layer(rows: int, columns: int) -> dict[str, torch.Tensor]:
        codes, scales, zeros = _affine(rows, columns)
        return awq_tensors(codes, scales, zeros.random_(7, 10))

    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    return _checkpoint("awq", SHAPE_1B, settings, layer)


def exl3_1b(codebook: str) -> Path:
    def layer(rows: int, columns: int) -> dict[str, torch.Tensor]:
        tiles = torch.randint(-(1 << 15), 1 << 15, (rows // 16, columns // 16, 64), dtype=torch.int16)
        return exl3_tensors(tiles, torch.randn(columns).sign() * 0.02, torch.randn(rows).sign(), codebook)

    return _checkpoint(f"exl3-{codebook}", SHAPE_1B, {"quant_method": "exl3", "bits": 4, "codebook": codebook}, layer)


def gguf_1b(type: str) -> Path:
    """Q4_0, Q4_K_M and Q8_0 are llama-quantize's mixtures. In any other type, all layers have just that type."""
    name = f"models/1b-{type}.gguf"
    if type == "BF16":
        return llama_cpp.cached(name, lambda out: llama_cpp.convert(dense_1b(), out, "bf16"))
    if type in ("Q4_0", "Q4_K_M", "Q8_0"):
        return llama_cpp.cached(name, lambda out: llama_cpp.quantize(gguf_1b("BF16"), out, type))
    return llama_cpp.cached(name, lambda out: _retype(gguf_1b("Q4_0"), out, type))


def gguf_experts() -> Path:
    return _gguf_of("experts", SHAPE_EXPERTS, "Q4_K_M")


def gguf_hybrid() -> Path:
    return _gguf_of("hybrid", SHAPE_HYBRID, "Q4_0", "--no-mtp")


def _gguf_of(name: str, shape: dict, type: str, *converter_flags: str) -> Path:
    def write(out: Path) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        dense = out.parent / name
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16).save_pretrained(dense)
        _add_tokenizer(dense)
        llama_cpp.quantize(llama_cpp.convert(dense, out.parent / "dense.gguf", "bf16", *converter_flags), out, type)

    return llama_cpp.cached(f"models/{name}-{type}.gguf", write)


def _add_tokenizer(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    for file in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(hf_hub_download(llama_cpp.SMOLLM2, file), folder / file)


def ggml_blocks(type: str, rows: int, columns: int) -> np.ndarray:
    """Gaussian weights, quantized by ggml. A sample is repeated, as the IQ types would take many minutes."""
    import gguf

    kind = gguf.GGMLQuantizationType[type]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    ggml = ctypes.CDLL(str(next(llama_cpp.tool("llama-quantize").parent.glob("libggml-base.*"))))
    values, importance = _gaussian(16, 2048).float().numpy(), np.ones(2048, np.float32)
    sample = np.empty(values.size // block * size, np.uint8)
    extent = map(ctypes.c_int64, (0, *values.shape))
    ggml.ggml_quantize_chunk(int(kind), values.ctypes, sample.ctypes, *extent, importance.ctypes)
    return np.resize(sample, (rows, columns // block * size))


def _retype(source: Path, out: Path, type: str) -> None:
    import gguf

    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(out, "llama")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2:
            blocks = ggml_blocks(type, int(tensor.shape[1]), int(tensor.shape[0]))
            writer.add_tensor(tensor.name, blocks, raw_dtype=gguf.GGMLQuantizationType[type])
        else:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _gaussian(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns).mul_(0.02).bfloat16()


def _affine(rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    groups = (rows, columns // GROUP)
    codes = torch.from_numpy(np.random.default_rng(rows).integers(1, 16, (rows, columns), np.uint8))
    return codes, (torch.rand(groups) * 0.002 + 0.004).half(), torch.full(groups, 8, dtype=torch.uint8)


def _gptq(rows: int, columns: int, act_order: bool = False) -> dict[str, torch.Tensor]:
    order = torch.randperm(columns) if act_order else torch.arange(columns)
    return gptq_tensors(*_affine(rows, columns), (order // GROUP).int(), 4)


def _linears(config: dict) -> Iterator[tuple[str, int, int]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shared = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    for name, rows in ("q", hidden), ("k", shared), ("v", shared), ("o", hidden):
        yield f"self_attn.{name}_proj", rows, hidden
    experts = [f"mlp.experts.{index}" for index in range(config.get("num_local_experts", 0))]
    for mlp in experts or ["mlp"]:
        yield from ((f"{mlp}.gate_proj", inner, hidden), (f"{mlp}.up_proj", inner, hidden))
        yield f"{mlp}.down_proj", hidden, inner


def _checkpoint(name: str, config: dict, quantization: dict | None, layer: Layer) -> Path:
    def write(out: Path) -> None:
        torch.manual_seed(0)
        hidden = config["hidden_size"]
        norms = ["model.norm"]
        tensors = {"model.embed_tokens.weight": _gaussian(config["vocab_size"], hidden)}
        samples = {module: layer(rows, columns) for module, rows, columns in _linears(config)}
        for prefix in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
            norms += [f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm"]
            for module, sample in samples.items():
                tensors |= {f"{prefix}.{module}.{suffix}": tensor.clone() for suffix, tensor in sample.items()}
            if "num_local_experts" in config:
                tensors[f"{prefix}.mlp.gate.weight"] = _gaussian(config["num_local_experts"], hidden)
        tensors |= {f"{norm}.weight": torch.ones(hidden, dtype=torch.bfloat16) for norm in norms}
        out.mkdir()
        save_file(tensors, out / "model.safetensors", {"format": "pt"})
        settings = {"quantization_config": quantization} if quantization else {}
        (out / "config.json").write_text(json.dumps(config | settings, indent=2))
        _add_tokenizer(out)

    return llama_cpp.cached(f"models/{name}", write)
