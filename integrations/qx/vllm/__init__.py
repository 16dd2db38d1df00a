"""The vLLM plugin: `vllm serve PATH --quantization qx`. Both functions are entry points that vLLM calls."""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

from qx.serving.support import NAME, engine_seams

__all__ = ["detect_platform", "register"]


@cache
def register() -> None:
    """vLLM runs this in every process, whether or not qx was asked for, and only logs what it raises."""
    from vllm.engine.arg_utils import EngineArgs

    def redirecting(method: Any) -> Any:
        @wraps(method)
        def redirected(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self.quantization == NAME:
                with engine_seams("vllm"):
                    from qx.vllm.arguments import redirect
                redirect(self)
            return method(self, *args, **kwargs)

        return redirected

    EngineArgs.create_engine_config = redirecting(EngineArgs.create_engine_config)
    EngineArgs.create_model_config = redirecting(EngineArgs.create_model_config)
    with engine_seams("vllm"):
        import qx.vllm.loader  # noqa: F401


def detect_platform() -> str | None:
    """Offer the plain-torch CPU platform when neither vLLM nor another plugin has one for this machine."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    others = [*builtin_platform_plugins.values(), *load_plugins_by_group(PLATFORM_PLUGINS_GROUP).values()]
    for detect in others:
        try:
            if detect is not detect_platform and detect() is not None:
                return None
        except Exception:  # as vLLM reads it: that platform is absent
            continue
    return "qx.vllm.cpu.platform.TorchCpuPlatform"
