"""vLLM's CPU worker, with plain torch behind the operators of its missing extension."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl, CPUAttentionMetadataBuilder
from vllm.v1.worker.cpu_worker import CPUWorker

from qx.cpu_setup.vllm import attention, batches, collectives, recurrent, sampling
from qx.seams import engine_seams, wrap

# Constructors look these up, but with `custom_ops` at "none" nothing calls them.
UNUSED_OPS = ("gelu_new", "gelu_fast", "gelu_quick", "gelu_and_mul", "gelu_tanh_and_mul")


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _install()
        super().__init__(*args, **kwargs)


@cache
@engine_seams("vllm")
def _install() -> None:
    for module in attention, batches, recurrent, sampling:
        for name in module.__all__:
            _replace(_cpu_ops, name, getattr(module, name))
    _replace(gdn_attention, "cpu_gdn_attention_core", recurrent.cpu_gdn_attention_core)
    for name in "all_gatherv", "reduce_scatterv":
        _replace(CpuCommunicator, name, getattr(collectives, name))
    wrap(CPUAttentionMetadataBuilder, "build", attention.note_image_spans)
    wrap(CPUAttentionBackendImpl, "forward", attention.pass_image_spans)
    wrap(FusedMoEConfig, "__post_init__", _allow_ungated_experts)
    wrap(CPURouter, "__init__", _route_with_bias)
    operators = {
        **dict.fromkeys(UNUSED_OPS),
        "init_cpu_memory_env": lambda nodes: None,
        "causal_conv1d_update_cpu_vec": recurrent.causal_conv1d_update_cpu_vec,  # some modules have imported its caller
        "compute_slot_mapping_kernel_impl": attention.compute_slot_mapping,
    }
    for name, operator in operators.items():
        setattr(torch.ops._C, name, operator)
    torch.cpu._is_amx_tile_supported = lambda: False  # or vLLM would choose its C++ matrix products


def _allow_ungated_experts(check: Callable[[Any], None], config: Any) -> None:
    """vLLM's last check refuses them for want of a CPU kernel, which qx brings."""
    try:
        check(config)
    except NotImplementedError as error:
        if "is_act_and_mul=False" not in str(error):
            raise


def _route_with_bias(initialize: Callable[..., None], router: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM's CPU router drops the bias of a softmax, as in ERNIE, unless the experts are in groups."""
    initialize(router, *args, **kwargs)
    is_plain = router.scoring_func == "softmax" and not (router.use_grouped_topk or router.custom_routing_function)
    if is_plain and router.e_score_correction_bias is not None:
        router.use_grouped_topk, router.num_expert_group, router.topk_group = True, 1, 1


def _replace(owner: object, name: str, function: object) -> None:
    getattr(owner, name)  # raises if this release has moved it
    setattr(owner, name, function)
