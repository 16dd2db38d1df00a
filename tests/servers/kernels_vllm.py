"""Runs in vLLM's environment: `in_process_vllm`, with plain-torch kernels among those that vLLM chooses from."""

import gc
import json
import logging
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from unittest import mock

import in_process_vllm
import marlin
import torch
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.experts import marlin_moe
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.parameter import permute_param_layout_
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.scalar_type import ScalarType

from quant_methods.kernels import ops
from qx.vllm import executors, loader, register

ASK_FOR_CUDA = (
    "kernels.linear.mixed_precision.marlin",
    "kernels.linear.scaled_mm.marlin",
    "layers.quantization.utils.marlin_utils",
    "layers.quantization.utils.marlin_utils_fp4",
    "layers.quantization.utils.marlin_utils_fp8",
    "layers.quantization.compressed_tensors.compressed_tensors",
    "layers.quantization.auto_awq",
    "layers.fused_moe.experts.marlin_moe",
)


class Ampere:
    """What the modules that choose Marlin are told of the platform."""

    def __getattr__(self, name):
        return getattr(current_platform, name)

    def is_cuda(self):
        return True

    def is_cpu(self):
        return False

    def get_device_capability(self, *_):
        return DeviceCapability(8, 0)

    def has_device_capability(self, *_):
        return True


class TorchKernel(linear.MPLinearKernel):
    """For the widths that Marlin lacks, where a GPU has Humming."""

    @classmethod
    def get_min_capability(cls):
        return 0

    @classmethod
    def can_implement(cls, config):
        return config.weight_type.size_bits != 2, "2 bits stand for a form that no kernel takes"

    def process_weights_after_loading(self, layer):
        for name in self.w_q_name, self.w_s_name, self.w_zp_name if self.config.zero_points else None:
            self._transform_param(layer, name, lambda tensor: permute_param_layout_(tensor, input_dim=1, output_dim=0))

    def apply_weights(self, layer, x, bias=None):
        words, scales, zeros = self._get_weight_params(layer)
        bits, points = self.config.weight_type.size_bits, self.config.weight_type.bias
        marlin.note(words, scales, zeros)
        if self.config.zero_points:
            points = marlin.unpacked(zeros.T, bits).T[..., None]
        weight = (marlin.unpacked(words, bits).unflatten(1, (scales.shape[1], -1)) - points) * scales[..., None].float()
        return torch.nn.functional.linear(x, weight.flatten(1).to(x.dtype), bias)


class TorchInt8Kernel(linear.Int8ScaledMMLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        marlin.note(layer.weight, layer.weight_scale)

    def apply_weights(self, layer, x, bias=None):
        steps = x.float().abs().amax(-1, keepdim=True) / 127
        return (((x / steps).round() * steps) @ (layer.weight * layer.weight_scale).T).to(x.dtype)


def marlin_gemm(a, c, b_q_weight, b_bias, b_scales, global_scale, b_zeros, workspace, b_q_type_id, *_):
    kind = marlin.kind_of(ScalarType.from_id(b_q_type_id))
    y = marlin.gemm(a, b_q_weight, b_scales, b_zeros, global_scale, kind)
    return y if b_bias is None else y + marlin.undo(b_bias, marlin.SINGLE)


def fused_marlin_moe(*, hidden_states, topk_ids, topk_weights, expert_map, output, quant_type_id, **given):
    stacks = ([given[name] for name in (f"w{n}", f"w{n}_scale", f"w{n}_zeros", f"global_scale{n}")] for n in (1, 2))
    ids, kind = topk_ids if expert_map is None else expert_map[topk_ids], ScalarType.from_id(quant_type_id)
    biases = given["bias1"], given["bias2"]
    output.copy_(marlin.mixture(hidden_states, ids, topk_weights, *stacks, marlin.kind_of(kind), biases))


def install():
    for name in ASK_FOR_CUDA:
        import_module(f"vllm.model_executor.{name}").current_platform = Ampere()
    torch.ops._C.gptq_marlin_repack, torch.ops._C.marlin_gemm = marlin.repack, marlin_gemm
    torch.ops._C.awq_marlin_repack = marlin.repack_awq
    marlin_utils.get_marlin_workspace = lambda device: None
    marlin_moe.fused_marlin_moe = fused_marlin_moe
    int_wna16._get_priority_backends = lambda: [int_wna16.WNA16MoEBackend.MARLIN]
    # vLLM's own kernels for CPUs need the extension that its wheel lacks.
    for kernels in linear._POSSIBLE_KERNELS, linear._POSSIBLE_INT8_KERNELS:
        kernels[PlatformEnum.CPU].clear()
    linear._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU][:] = [linear.ChannelWiseTorchFP8ScaledMMLinearKernel]
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU].clear()
    linear._POSSIBLE_WFP8A16_KERNELS[PlatformEnum.CPU].append(linear.MarlinFP8ScaledMMLinearKernel)
    for kernel, kind in (
        (linear.MarlinLinearKernel, "mp"),
        (TorchKernel, "mp"),
        (TorchInt8Kernel, "int8"),
        (linear.MarlinMxFp4LinearKernel, "mxfp4"),
        (linear.EmulationNvFp4LinearKernel, "nvfp4"),
    ):
        linear.register_linear_kernel(kernel, PlatformEnum.CPU, kind)


def outcome(environment=None, exact=False, **case):
    lines, keys = [], []
    marlin.seen.clear()

    def key_compile_cache(config, kernels):
        executors.key_compile_cache(config, kernels)
        keys.append(config.compile_factors()["additional"])

    with (
        mock.patch.dict(os.environ, environment or {}),
        mock.patch.object(ops, "ALWAYS_EXACT", exact),
        mock.patch.object(logging.getLogger("vllm.qx"), "handle", lambda record: lines.append(record.getMessage())),
        mock.patch.object(loader, "key_compile_cache", key_compile_cache),
    ):
        try:
            scores = in_process_vllm.TASKS[case.pop("task", "score")](**case)
        except Exception as error:
            traceback.print_exc()
            scores = f"{type(error).__name__}: {error}"
    return {"scores": scores, "log": "\n".join(lines), "weights": sorted(marlin.seen), "cache": keys}


install()  # in the workers too, which import this file

if __name__ == "__main__":
    gc.collect = lambda *_: 0
    in_process_vllm.registry._run_in_subprocess = lambda inspect: inspect()
    in_process_vllm.registry._run_in_subprocess = lambda inspect: inspect()
    register()
    results = {}
    for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
        results[name] = outcome(**case)
        cleanup_dist_env_and_memory()
    Path(sys.argv[2]).write_text(json.dumps(results))
