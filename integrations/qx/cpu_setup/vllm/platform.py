"""vLLM's CPU platform, without its compiled extension."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

if TYPE_CHECKING:  # the config module looks for the platform while it is imported
    from vllm.config import VllmConfig

logger = init_logger("vllm.qx")
STEP_TOKENS = 512  # a longer step is no faster on a CPU, and every prompt in it waits for the others


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER  # selects the runner that needs no Triton, and no kernel for an instruction set

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        logger.warning_once("vLLM has no platform for this machine, so it runs on qx's plain-torch CPU platform")
        if vllm_config.cache_config.cache_dtype.startswith("fp8"):
            raise ValueError("qx's CPU set-up has no FP8 key-value cache")
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "qx.cpu_setup.vllm.worker.TorchCpuWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        super().check_and_update_config(vllm_config)
        scheduler = vllm_config.scheduler_config
        splits_any_prompt = scheduler.enable_chunked_prefill and not scheduler.disable_chunked_mm_input
        generates = vllm_config.model_config is not None and vllm_config.model_config.runner_type == "generate"
        if generates and splits_any_prompt and scheduler.max_num_scheduled_tokens is None:
            scheduler.max_num_scheduled_tokens = min(scheduler.max_num_batched_tokens, STEP_TOKENS)
