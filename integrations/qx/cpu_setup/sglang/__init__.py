"""SGLang's CPU code, with torch behind the operators of `sgl_kernel`. make/servers/sgl_kernel.py stands in for it."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from qx.cpu_setup.sglang import attention, fused, recurrent, speculation
from qx.seams import engine_seams

FALLBACK = "sglang.srt.arg_groups.overrides._attention_backend_platform_fallbacks"
CONVOLUTIONS = "sglang.srt.layers.attention.mamba.causal_conv1d"
MAMBA = "sglang.srt.layers.attention.mamba.mamba"
# What SGLang has only for accelerators, or computes otherwise without one.
REPLACED: dict[str, Any] = {
    FALLBACK: lambda view: {},  # it would leave the attention backend that calls these operators
    f"{CONVOLUTIONS}.causal_conv1d_fn": recurrent.causal_conv1d_fn_cpu,
    f"{CONVOLUTIONS}.causal_conv1d_update": recurrent.causal_conv1d_update_cpu,
    f"{MAMBA}.mamba_chunk_scan_combined": recurrent.mamba_chunk_scan,
    f"{MAMBA}.selective_state_update": recurrent.selective_state_update,
    "sglang.kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add": fused.add_gated,
    "sglang.srt.layers.layernorm.Gemma4RMSNorm.forward_native": fused.gemma4_norm,
    "sglang.kernels.ops.attention.fla.fused_norm_gate.FusedRMSNormGated.forward": fused.gated_norm,
    "sglang.srt.models.minimax_m2.rms_sumsq_serial": fused.sums_of_squares,
    "sglang.srt.models.minimax_m2.rms_apply_serial": fused.norms_from_sums,
}


@cache
@engine_seams("sglang")
def install() -> None:
    import sgl_kernel  # type: ignore[import-not-found]
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    sys.modules["sgl_kernel.mamba"] = sys.modules["sgl_kernel.speculative"] = sgl_kernel
    for module in attention, fused, recurrent, speculation:
        for name in module.__all__:
            setattr(sgl_kernel, name, getattr(module, name))
            setattr(torch.ops.sgl_kernel, name, getattr(module, name))
    for target, function in REPLACED.items():
        pkgutil.resolve_name(target)  # the registry would only log that it is gone
        HookRegistry.register(target, function, HookType.REPLACE)
    mamba = pkgutil.resolve_name(MAMBA)  # which binds these names on no CPU
    mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = recurrent.causal_conv1d_fn_cpu
    mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = recurrent.causal_conv1d_update_cpu
    HookRegistry.register("sglang.srt.layers.rotary_embedding.factory.get_rope_cpu", _any_rope, HookType.AROUND)
    HookRegistry.register("sglang.srt.layers.layernorm.RMSNorm.forward_cpu", fused.rms_norm, HookType.AROUND)
    torch.cuda.synchronize = lambda device=None: None  # models call it as they take a head from another
    torch.library.impl("aten::mm.dtype", "CPU", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype))
    HookRegistry.register("sglang.srt.lora.lora_manager.LoRAManager.__init__", _without_pinning, HookType.AROUND)


def _any_rope(_: Callable[..., Any], *args: Any) -> Any:
    """SGLang's own has only DeepSeek's YaRN. The last argument is the device."""
    from sglang.srt.layers.rotary_embedding.factory import get_rope

    return get_rope(*args[:-1])


def _without_pinning(initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """SGLang's LoRA code asks for pinned memory, which torch refuses when there is no accelerator."""

    def unpinned(create: Callable[..., torch.Tensor], *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return create(*args, **kwargs)

    torch.Tensor.pin_memory = lambda tensor: tensor  # type: ignore[method-assign, assignment, misc]
    torch.tensor, torch.zeros = partial(unpinned, torch.tensor), partial(unpinned, torch.zeros)
    initialize(*args, **kwargs)
