"""The vLLM plugin: `vllm serve PATH --quantization qx`. Both functions are entry points that vLLM calls."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

from qx import cpu_setup
from qx.seams import engine_seams, wrap
from qx.serving.support import NAME

__all__ = ["detect_platform", "register"]


@cache
def register() -> None:
    """vLLM runs this in every process, whether or not qx was asked for, and only logs what it raises."""
    with engine_seams("vllm"):
        from vllm.engine.arg_utils import EngineArgs

        wrap(EngineArgs, "create_engine_config", _redirect_if_asked)
        wrap(EngineArgs, "create_model_config", _redirect_if_asked)
        import qx.vllm.loader  # noqa: F401  (it only adds qx's names to vLLM's registries)


def _redirect_if_asked(create: Callable[..., Any], arguments: Any, *args: Any, **kwargs: Any) -> Any:
    if arguments.quantization == NAME:
        with engine_seams("vllm"):
            from qx.vllm.arguments import redirect

            redirect(arguments)
    return create(arguments, *args, **kwargs)


def detect_platform() -> str | None:
    """Offer the CPU set-up if qx was asked for, and neither vLLM nor another plugin has a platform for this machine."""
    if not (cpu_setup.is_switched_on() or _has_flag(sys.argv)):
        return None

    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    others = [*builtin_platform_plugins.values(), *load_plugins_by_group(PLATFORM_PLUGINS_GROUP).values()]
    for detect in others:
        try:
            if detect is not detect_platform and detect() is not None:
                return None
        except Exception:  # as vLLM reads it: that platform is absent
            continue
    os.environ[cpu_setup.SWITCH] = "1"  # for the workers
    return "qx.cpu_setup.vllm.platform.TorchCpuPlatform"


def _has_flag(command: list[str]) -> bool:
    """vLLM chooses its platform before it parses its arguments."""
    words = [word for argument in command for word in argument.split("=", 1)]
    return any(flag in ("--quantization", "-q") and value == NAME for flag, value in pairwise(words))
