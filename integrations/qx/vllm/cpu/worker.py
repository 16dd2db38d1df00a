"""vLLM's CPU worker, with plain torch behind the operators of its missing extension."""

from __future__ import annotations

from typing import Any

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from qx.seams import engine_seams
from qx.vllm.cpu import attention, batches, sampling

# Constructors look these up, but with `custom_ops` at "none" nothing calls them.
UNUSED_OPS = ("gelu_new", "gelu_fast", "gelu_quick", "gelu_and_mul", "gelu_tanh_and_mul")


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with engine_seams("vllm"):
            for module in attention, batches, sampling:
                for name in module.__all__:
                    getattr(_cpu_ops, name)
                    setattr(_cpu_ops, name, getattr(module, name))
        for name in UNUSED_OPS:
            setattr(torch.ops._C, name, None)
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]
        torch.cpu._is_amx_tile_supported = lambda: False  # or vLLM would choose its C++ matrix products
        super().__init__(*args, **kwargs)
