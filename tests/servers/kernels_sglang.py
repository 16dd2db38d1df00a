"""Runs in SGLang's environment: `in_process_sglang`, with Marlin's CUDA operators in plain torch."""

import json
import logging
import multiprocessing
import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import in_process_sglang
import marlin
import torch
from sglang.srt.layers.moe.fused_moe_triton import fused_marlin_moe as marlin_moe
from sglang.srt.layers.moe.fused_moe_triton import layer as moe_layer
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w8a16_fp8,
    compressed_tensors_wNa16,
)

from quant_methods.kernels import ops

CALL_MARLIN = (
    "layers.quantization.marlin_utils",
    "layers.quantization.marlin_utils_fp4",
    "layers.quantization.marlin_utils_fp8",
    "layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16",
    "layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16_moe",
    "hardware_backend.gpu.quantization.gptq_kernels",
)


def repack(b_q_weight, perm, size_k, size_n, num_bits):
    assert not perm.numel()
    return marlin.repack(b_q_weight, size_k, size_n, num_bits)


def gemm(a, c, b_q_weight, b_scales, global_scale, b_zeros, g_idx, perm, workspace, b_q_type, **_):
    return marlin.gemm(a, b_q_weight, b_scales, b_zeros, global_scale, marlin.kind_of(b_q_type))


def fused_marlin_moe(hidden_states, w1, w2, w1_scale, w2_scale, gating_output, topk_weights, topk_ids, **given):
    assert len(gating_output) == len(hidden_states)
    gate_up = w1, w1_scale, given.get("w1_zeros"), given.get("w1_global_scale")
    down = w2, w2_scale, given.get("w2_zeros"), given.get("w2_global_scale")
    kind = "e2m1" if w1_scale.itemsize == 1 else "uint"
    return marlin.mixture(hidden_states, topk_ids, topk_weights, gate_up, down, kind)


def install():
    for module in (import_module(f"sglang.srt.{name}") for name in CALL_MARLIN):
        module.gptq_marlin_repack, module.gptq_marlin_gemm = repack, gemm
        module.marlin_make_workspace = lambda *_, **__: torch.zeros(1)
    marlin_moe.fused_marlin_moe = fused_marlin_moe
    for name in "apply_fp4_marlin_linear", "apply_fp8_marlin_linear":  # Python, though registered for CUDA alone
        run_as_on_cuda = partial(getattr(torch.ops.sglang, name).default._op_dk, torch._C.DispatchKey.CUDA)
        torch.library.impl(f"sglang::{name}", "CPU", run_as_on_cuda)
    # The real types come with SGLang's CUDA package.
    for types in (
        compressed_tensors_wNa16.WNA16_SUPPORTED_TYPES_MAP,
        compressed_tensors_wNa16.WNA16_ZP_SUPPORTED_TYPES_MAP,
    ):
        types.update({bits: SimpleNamespace(size_bits=bits) for bits in types})
    compressed_tensors_w8a16_fp8._is_cpu = False
    # The stock loader, which qx's weights are compared with, refuses these schemes on a CPU.
    sys.modules[CompressedTensorsConfig.__module__]._is_cpu = False
    CompressedTensorsConfig._check_scheme_supported = lambda self, capability, error=True: capability <= 80
    moe_layer._is_cpu = False  # experts are then sliced as on a GPU


def outcome(case):
    lines, handler, logger = [], logging.Handler(), logging.getLogger("qx")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    os.environ.update(case.pop("environment", {}))
    ops.ALWAYS_EXACT = case.pop("exact", False)
    scores = in_process_sglang.outcome(case)
    return {"scores": scores, "log": "\n".join(lines), "weights": sorted(marlin.seen)}


if __name__ == "__main__":
    in_process_sglang.prepare()
    install()
    cases = json.loads(Path(sys.argv[1]).read_text())
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        results = dict(zip(cases, pool.map(outcome, cases.values(), chunksize=1), strict=True))
    Path(sys.argv[2]).write_text(json.dumps(results))
