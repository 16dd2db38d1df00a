"""Checks an installed qx on its own platform, without pytest or transformers: python tests/packaging/smoke.py

The release workflow runs it on each wheel, and `make test-platforms` on the Windows build, under Wine.
"""

import json
import tempfile
from pathlib import Path

import torch

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.shards import read_header
from quant_methods.checkpoint.writing.writer import CheckpointWriter
from quant_methods.formats import find_weights
from quant_methods.kernels import cpu, ops
from quant_methods.kernels.cpu import _native
from quant_methods.quantize import trellis
from quant_methods.quantize.ggml import encoding

CORPUS = Path(__file__).parents[1] / "data" / "corpus"
TOLERANCES = {"gguf-lora": 1e-6, "gptq-4bit-g32-asym-descact": 1e-6, "exl3-qwen2-bias-3bpw-mul1": 2e-3}


def error(actual, wanted):
    return ((actual.float() - wanted.float()).norm() / wanted.float().norm()).item()


def check_products(name, tolerance):
    """Weights against the rows that the format's own tool dequantized, and products against those weights."""
    about = json.loads((CORPUS / name / "about.json").read_bytes())
    weights = find_weights(open_checkpoint(CORPUS / name, about.get("gguf_file")))
    expected = read_header(CORPUS / name / "expected" / "values.safetensors")
    modules = [module for module in weights if f"{module}.weight" in expected]
    assert modules
    for module in modules:
        weight = weights[module].load()
        dense = ops.dequantize(weight.data, weight.layout, torch.float32)
        rows = expected[f"{module}.weight"].read()
        assert error(dense[: rows.shape[0], : rows.shape[1]], rows) < tolerance, module
        for count in 1, 70:
            for dtype, limit in (torch.float32, 1e-5), (torch.bfloat16, 1e-2):
                x = torch.randn(count, dense.shape[1]).to(dtype)
                assert error(ops.linear(x, weight.data, weight.layout), x.float() @ dense.T) < limit, module


def check_quantizers():
    weight = torch.randn(16, 256)
    assert error(encoding.decode(encoding.encode(weight, "q4_k"), "q4_k"), weight) < 0.08
    symbols = trellis.nearest_symbols(weight, 4, "mul1")
    assert error(trellis.symbol_values(symbols, 4, "mul1"), weight) < 0.08


def check_writing(out):
    """A new checkpoint, and then one in its place."""
    for value in 1.0, 2.0:
        with CheckpointWriter(out, sources=[], job={}, nbytes=0, force=True) as writer:
            writer.add({"weight": torch.full((4,), value)})
            writer.commit({})
        assert open_checkpoint(out).tensors["weight"].read().tolist() == [value] * 4
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors"]


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(2)
    assert _native.count_workers(2) == 2, "the kernels have one thread"
    for index, isa in enumerate(cpu.ISAS):
        cpu.isa = index
        assert ops.backend_name("cpu") == isa
        for name, tolerance in TOLERANCES.items():
            check_products(name, tolerance)
    check_quantizers()
    with tempfile.TemporaryDirectory() as folder:
        check_writing(Path(folder, "out"))
    print(f"qx works on 2 threads with {', '.join(cpu.ISAS)}")
